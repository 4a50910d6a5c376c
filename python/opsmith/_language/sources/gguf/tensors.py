"""Finds each of a model's weights in a GGUF file, and undoes what llama.cpp's converter did."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from opsmith._language.sources.gguf.blocks import floats_of, matrices_of
from opsmith._language.sources.gguf.config import ROTARY_TENSORS
from opsmith._language.sources.gguf.header import Entry, Header
from opsmith._language.sources.skeleton import check_shape, tied_names
from opsmith._language.sources.stacking import stack
from opsmith._language.weights import Coding, Weight

_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    # The rest are within a layer.
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_GEMMA_MODULES = _MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_EXPERTS = {
    "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "mlp.experts.down_proj": ("ffn_down_exps",),
}


def weights_of(header: Header, model: Any) -> dict[str, Weight]:
    state = model.state_dict()
    weights: dict[str, Weight] = {}
    unused = header.tensors.keys() - ROTARY_TENSORS
    for names in tied_names(model):
        entries = [header.tensor(name) for name in _names_in_file(names[0], header.architecture)]
        unused -= {entry.name for entry in entries}
        shape = tuple(state[names[0]].shape)
        if len(shape) == 3:
            weight = _experts(names[0], entries, shape)
        else:
            weight = _unconverted(entries[0], shape, header.architecture, model.config)
        weights |= dict.fromkeys(names, weight)
    # Such a tensor means a variant of the architecture, whose results would be wrong without it.
    if unused:
        raise ValueError(
            f"the tensor {min(unused)} has no place in its {header.architecture} model"
        )
    return weights


def _names_in_file(name: str, architecture: str) -> list[str]:
    prefix = ""
    if match := re.fullmatch(r"(?:model\.layers|transformer\.h)\.(\d+)\.(.*)", name):
        prefix, name = f"blk.{match[1]}.", match[2]
    if name in _EXPERTS:
        return [f"{prefix}{part}.weight" for part in _EXPERTS[name]]
    module, _, attribute = name.rpartition(".")
    modules = _GEMMA_MODULES if architecture == "gemma3" else _MODULES
    return [f"{prefix}{modules[module]}.{attribute}"]


def _experts(name: str, entries: list[Entry], shape: tuple[int, ...]) -> Weight:
    count, rows, columns = shape
    for entry in entries:
        check_shape(entry.name, entry.shape, (count, rows // len(entries), columns))
    by_expert = zip(*(matrices_of(entry, count) for entry in entries), strict=True)
    return stack(name, [part for parts in by_expert for part in parts])


def _unconverted(entry: Entry, shape: tuple[int, ...], architecture: str, config: Any) -> Weight:
    # The converter writes a matrix of one row as a vector.
    if (1, *entry.shape) != shape:
        check_shape(entry.name, entry.shape, shape)
    (weight,) = matrices_of(entry)
    if len(shape) == 1:
        weight = _vector(entry, weight)
    if architecture == "llama" and re.search(r"\.attn_[qk]\.", entry.name):
        return _with_halves_apart(weight, config.head_dim)
    if architecture == "gemma3" and entry.name.endswith("norm.weight"):
        # Gemma's norms multiply by one plus their weight, and the file has that sum.
        return Weight(shape, torch.float32, lambda: [floats_of(entry) - 1])
    return weight


def _vector(entry: Entry, row: Weight) -> Weight:
    if isinstance(row.held_as, Coding):
        raise ValueError(f"{entry.name} is quantized, which is supported only for matrices")
    return Weight(entry.shape, row.held_as, lambda: [row.read()[0].flatten()])


def _with_halves_apart(weight: Weight, head_width: int) -> Weight:
    """llama.cpp rotates neighbouring values of a head, and `transformers` one from each half."""

    def reordered(array: Tensor) -> Tensor:
        return torch.unflatten(array, 0, (-1, head_width // 2, 2)).transpose(1, 2).flatten(0, 2)

    return dataclasses.replace(weight, read=lambda: [reordered(x) for x in weight.read()])
