"""Reads FP8 weights with a scale for each block, as DeepSeek and Qwen publish them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opsmith._language.sources.stacking import stack
from opsmith._language.sources.stored import Stored
from opsmith._language.weights import Coding, Weight

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def reader(options: dict[str, Any]) -> Callable[[str, Mapping[str, Stored]], Weight | None]:
    block = options.get("weight_block_size") or (0, 0)
    if len(block) != 2 or not all(type(size) is int and size >= 0 for size in block):
        raise ValueError(f"weight_block_size must be two sizes, got {block}")
    return functools.partial(_read, Coding("fp8_e4m3", block[0], block[1], torch.float32))


def _read(coding: Coding, key: str, tensors: Mapping[str, Stored]) -> Weight | None:
    codes = tensors.get(key)
    if codes is None or codes.dtype.itemsize > 1 or len(codes.shape) not in (2, 3):
        return None
    # Despite its name, this is what the codes are multiplied by.
    if (scales := tensors.get(f"{key}_scale_inv")) is None:
        raise ValueError(f"the tensor {key}_scale_inv is missing")
    *experts, rows, columns = codes.shape
    codes.require((torch.float8_e4m3fn,), codes.shape)
    _, (_, blocks) = coding.arrays(rows, columns)
    # A matrix's only scale need not have two axes.
    is_single = blocks == (1, 1) and scales.shape in (tuple(experts), (*experts, 1))
    scales.require(_SCALE_DTYPES, scales.shape if is_single else (*experts, *blocks))

    def read(part: slice) -> list[Tensor]:
        matrix = codes.read_rows(part).view(torch.uint8).reshape(rows, columns)
        return [matrix, scales.read_rows(part).float().reshape(blocks)]

    def weight(part: slice) -> Weight:
        return Weight((rows, columns), coding, functools.partial(read, part))

    if experts:
        return stack(key, [weight(slice(number, number + 1)) for number in range(experts[0])])
    return weight(slice(None))
