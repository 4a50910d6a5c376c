"""Writes GGUF files as llama.cpp's converter would, with the `gguf` package's names and types."""

import copy
import math

import gguf
import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

GGUF_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}


def save_gguf(model, path, type_name="F32", *, edit=None, **writer_options):
    """Returns a copy of the model with the weights that the file holds. It has no tokenizer.

    Vectors, routers and positions stay in float32. The `gguf` package cannot quantize to the K
    types, so those get random codes whose values have about the spread of the model's.

    Args:
        type_name: A type, or a function that gives one for a tensor's name in the file.
        edit: Is given the `GGUFWriter` last of all.
    """
    oracle, config = copy.deepcopy(model), model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _describe(writer, oracle, architecture)
    random = np.random.default_rng(0)
    for name, view in _tensors(oracle, architecture):
        values = view.flatten(0, 2) if _is_permuted(name, architecture) else view
        values = values.numpy() + (architecture == "gemma3" and name.endswith("norm.weight"))
        kind = type_name(name) if callable(type_name) else type_name
        if values.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name:
            writer.add_tensor(name, np.ascontiguousarray(values.squeeze()))
            continue
        kind = gguf.GGMLQuantizationType[kind]
        data = _encoded(np.ascontiguousarray(values), kind, random)
        writer.add_tensor(name, data, raw_dtype=kind)
        view.copy_(torch.from_numpy(gguf.quants.dequantize(data, kind)).view(view.shape))
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return oracle


def _is_permuted(name, architecture):
    return architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")


def _tensors(model, architecture):
    """Each tensor's name in the file, and a view of the parameter in the file's order."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        view, (owner, _, attribute) = parameter.detach(), key.rpartition(".")
        if attribute == "gate_up_proj":
            for part, half in zip(("gate_proj", "up_proj"), view.chunk(2, 1), strict=True):
                yield f"{names.get_name(f'{owner}.{part}')}.weight", half
        elif attribute == "down_proj":
            yield f"{names.get_name(key)}.weight", view
        else:
            name = f"{names.get_name(owner)}.{attribute}"
            if isinstance(model.get_submodule(owner), Conv1D):
                view = view.t()
            if _is_permuted(name, architecture):
                view = view.unflatten(0, (-1, 2, _head_width(model.config) // 2)).transpose(1, 2)
            yield name, view


def _encoded(values, kind, random):
    if not kind.name.endswith("_K"):
        return gguf.quants.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    assert values.shape[-1] % weights == 0, f"{kind.name} needs a width of {weights}"
    blocks = random.integers(0, 256, (values.size // weights, size), dtype=np.uint8)
    # These are the spread of the values for a factor of one, and the code that is their middle.
    spread, middle = {"Q4_K": (260, 7.5), "Q5_K": (530, 15.5), "Q6_K": (1360, None)}[kind.name]
    factors = random.uniform(0.5, 1.5, (len(blocks), 1)) * values.std() / spread
    if middle is None:
        blocks[:, -2:] = factors.astype(np.float16).view(np.uint8)
    else:
        blocks[:, :4] = (factors * [1, middle]).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def _head_width(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe(writer, model, architecture):
    config = model.config
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if architecture == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "head_dim", None):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    # For Mistral the converter leaves this out, and llama.cpp ignores it.
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if architecture == "gemma3":
        windows = [kind == "sliding_attention" for kind in config.layer_types]
        if windows != [(layer + 1) % 6 != 0 for layer in range(len(windows))]:
            writer.add_sliding_window_pattern(windows)
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(len(model.model.layers[0].mlp.experts.down_proj))
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    _describe_rotation(writer, model)


def _describe_rotation(writer, model):
    config = model.config
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, width = (
        rotary["rope_type"],
        int(_head_width(config) * rotary.get("partial_rotary_factor", 1)),
    )
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_rope_dimension_count(width)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rotary["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
    if kind == "llama3":
        plain = rotary["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if kind == "longrope":
        original = rotary["original_max_position_embeddings"]
        growth = math.log(config.max_position_embeddings / original) / math.log(original)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + growth))
        for length in ("long", "short"):
            factors = np.array(rotary[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)
