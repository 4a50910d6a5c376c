"""Makes llama.cpp's files from a Llama checkpoint."""

import ctypes
import os
from pathlib import Path
from typing import Any

import gguf
import llama_cpp  # type: ignore[import-not-found, unused-ignore]
import torch
import transformers
from safetensors.torch import load_file


def write_floats(checkpoint: Path, path: Path) -> None:
    """Writes a GGUF file with bfloat16 matrices, which is how these checkpoints hold them."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    _add_tokenizer(writer, checkpoint, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(checkpoint.glob("*.safetensors")):
        for key, weight in load_file(file).items():
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
                weight = halves.transpose(1, 2).flatten(0, 2)
            name = names.get_name(key, [".weight"])
            if weight.dim() == 1:
                writer.add_tensor(name, weight.float().numpy())
            else:
                data = weight.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, checkpoint: Path, size: int) -> None:
    if not (checkpoint / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(size)))
    added, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_token_types([kinds.CONTROL if n in added else kinds.NORMAL for n in range(size)])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def quantize(floats: Path, kind: str, path: Path) -> None:
    """`kind` is llama.cpp's name for a file's mixture of types, such as "Q4_K_M"."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.nthread = torch.get_num_threads()
    paths = os.fsencode(floats), os.fsencode(path)
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not quantize {floats} to {kind}")
