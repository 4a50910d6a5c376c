"""Reads GPTQ's layers, in which each output's codes run down a column of 32-bit words."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opsmith._language.sources.bits import pack, unpack
from opsmith._language.sources.pretrained.groups import GroupedLayer
from opsmith._language.sources.stored import Stored, row_chunks
from opsmith._language.weights import Weight

_BITS = (2, 3, 4, 8)


def reader(options: dict[str, Any]) -> Callable[[str, Mapping[str, Stored]], Weight | None]:
    layout = options.get("checkpoint_format") or options.get("format") or "gptq"
    if options.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"its GPTQ format is {layout}, and only gptq and gptq_v2 are supported")
    if options.get("bits") not in _BITS:
        raise ValueError(f"GPTQ is supported with 2, 3, 4 or 8 bits, got {options.get('bits')}")
    if extra := next((name for name in ("adapter", "rotation") if options.get(name)), None):
        raise ValueError(f"GPTQ with the option {extra!r} is not supported")
    return functools.partial(_read, options, layout == "gptq")


def _read(
    options: dict[str, Any], is_v1: bool, key: str, tensors: Mapping[str, Stored]
) -> Weight | None:
    if (layer := GroupedLayer.find(key, tensors)) is None:
        return None
    # The option `dynamic` gives single layers other widths, so the shapes decide.
    bits = layer.zeros.shape[1] * 32 // layer.outputs
    words = layer.codes.shape[0]
    if bits not in _BITS or words * 32 % (8 * bits):
        raise ValueError(
            f"{layer.codes.name} of shape {list(layer.codes.shape)} and {layer.zeros.name} of "
            f"shape {list(layer.zeros.shape)} do not fit {layer.outputs} outputs"
        )
    layer.codes.require((torch.int32,), (words, layer.outputs))
    inputs = words * 32 // bits
    group_size = layer.group_size(inputs, options.get("group_size", -1))
    order = _column_order(
        tensors, key.removesuffix("weight") + "g_idx", inputs, group_size, options
    )
    codes = functools.partial(_codes, layer.codes, bits, order)
    zeros = functools.partial(_zeros, bits, is_v1)
    return layer.weight(inputs, bits, group_size, codes, zeros, options.get("sym", True), order)


def _column_order(
    tensors: Mapping[str, Stored], name: str, inputs: int, group_size: int, options: dict[str, Any]
) -> Tensor | None:
    """The order that brings each group's inputs together, unless they are so already."""
    if name not in tensors:
        if options.get("desc_act") and group_size < inputs:
            raise ValueError(f"the tensor {name} is missing")
        return None
    tensors[name].require((torch.int32, torch.int64), (inputs,))
    groups = tensors[name].read().long()
    in_turn = torch.arange(inputs, device="cpu") // group_size
    if torch.equal(groups, in_turn):
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, in_turn):
        raise ValueError(f"{name} must put {group_size} inputs in each group")
    return order


def _codes(stored: Stored, bits: int, order: Tensor | None) -> Tensor:
    packed = stored.read().T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    held_bits = 8 if bits == 8 else 4
    if bits == held_bits and order is None:
        return packed
    rows, columns = len(packed), packed.size(1) * 8 // bits
    codes = packed if bits == held_bits else packed.new_empty(rows, columns // 2)
    for chunk in row_chunks(rows, columns):
        each = unpack(packed[chunk].numpy(), bits)
        each = each if order is None else each.take(order.numpy(), axis=1)
        codes[chunk] = torch.from_numpy(pack(each, held_bits))
    return codes


def _zeros(bits: int, is_v1: bool, words: Tensor) -> Tensor:
    zeros = torch.from_numpy(unpack(words.contiguous().view(torch.uint8).numpy(), bits))
    # Version 1 stores each zero less one, and 0 wraps around to the highest code.
    return (zeros + 1) & (2**bits - 1) if is_v1 else zeros
