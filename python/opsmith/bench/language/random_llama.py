"""Checkpoints with a Llama's shape and seeded random weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

LLAMA_1B = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}


def write(shape: Mapping[str, Any], folder: Path) -> None:
    """Writes a bfloat16 file for each tensor, so that only one is in memory at a time."""
    config = transformers.LlamaConfig(
        **shape, tie_word_embeddings=True, dtype="bfloat16", architectures=["LlamaForCausalLM"]
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    generator, files = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        weight = torch.ones(parameter.shape, dtype=torch.bfloat16)
        if weight.dim() == 2:
            # With this spread a product's outputs, the logits included, are as large as its inputs.
            weight.normal_(std=weight.size(1) ** -0.5, generator=generator)
        files[name] = f"{name}.safetensors"
        save_file({name: weight}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
