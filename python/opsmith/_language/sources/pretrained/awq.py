"""Reads AWQ's GEMM layout, in which a 32-bit word holds one input's codes for eight outputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opsmith._language.sources.pretrained.groups import GroupedLayer
from opsmith._language.sources.stored import Stored, row_chunks
from opsmith._language.weights import Weight

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Where each of a word's eight outputs is: the even ones come first."""


def reader(options: dict[str, Any]) -> Callable[[str, Mapping[str, Stored]], Weight | None]:
    for name in ("version", "format", "checkpoint_format"):
        if (layout := str(options.get(name) or "gemm").lower()) != "gemm":
            raise ValueError(f"its AWQ layout is {layout}, and only gemm is supported")
    if options.get("backend") == "llm-awq":
        raise ValueError("its AWQ layout is that of llm-awq, and only gemm is supported")
    if (bits := options.get("bits", 4)) != 4:
        raise ValueError(f"AWQ is supported with 4 bits, got {bits}")
    return functools.partial(_read, options.get("group_size", 128))


def _read(group_size: int, key: str, tensors: Mapping[str, Stored]) -> Weight | None:
    if (layer := GroupedLayer.find(key, tensors)) is None:
        return None
    # For some architectures AWQ also divides an activation's results, by a module of its own.
    block = key.rsplit(".", 2)[0]
    for name in (f"{block}.{module}.scales" for module in ("act", "gelu_impl")):
        if name in tensors:
            raise ValueError(f"{name} scales an activation, which is not supported")
    inputs = layer.codes.shape[0]
    layer.codes.require((torch.int32,), (inputs + inputs % 2, -(-layer.outputs // 8)))
    codes = functools.partial(_codes, layer.codes)
    return layer.weight(inputs, 4, layer.group_size(inputs, group_size), codes, _unpacked, False)


def _unpacked(words: Tensor) -> Tensor:
    return torch.stack([(words >> shift).to(torch.uint8) & 15 for shift in _SHIFTS], -1).flatten(1)


def _codes(stored: Stored) -> Tensor:
    pairs, outputs = stored.shape[0] // 2, stored.shape[1] * 8
    transposed = torch.empty(pairs, outputs, dtype=torch.uint8, device="cpu")
    for chunk in row_chunks(pairs, outputs):
        each = _unpacked(stored.read_rows(slice(2 * chunk.start, 2 * chunk.stop)))
        transposed[chunk] = each[::2] | each[1::2] << 4
    return transposed.T.contiguous()
