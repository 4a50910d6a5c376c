"""Rearranges GGUF's blocks of weights into arrays of codes and scales. No value changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from opsmith._language.sources.bits import Bytes, byte_columns, pack, unpack_planes
from opsmith._language.sources.gguf.header import Entry
from opsmith._language.sources.stored import Stored, row_chunks
from opsmith._language.weights import Coding, Weight

# Each of these functions takes a row of bytes for each block, and gives a row of each of the arrays
# that `Coding.arrays` lists.


def _signed(codes: Bytes, bits: int) -> Bytes:
    """Packs `codes - 2 ** (bits - 1)`, which in two's complement only flips the top bit."""
    return pack(codes ^ np.uint8(2 ** (bits - 1)), bits)


def _nibbles(blocks: Bytes, start: int, stop: int, run: int) -> Bytes:
    return unpack_planes(byte_columns(blocks, start, stop), 4, run)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    """The codes of a block that has 32 top bits at `start`, followed by the other four bits."""
    top = np.unpackbits(byte_columns(blocks, start, start + 4), bitorder="little").reshape(-1, 32)
    return _signed(_nibbles(blocks, start + 4, start + 20, 16) | top * np.uint8(16), 5)


def _half(blocks: Bytes, start: int) -> Bytes:
    return byte_columns(blocks, start, start + 2)


def _k_scales(blocks: Bytes) -> list[Bytes]:
    """The scales, offsets and factors of Q4_K and Q5_K, whose first 16 bytes are alike.

    After the factors come eight scales and eight minimums of 6 bits. The first four of each have a
    byte to themselves, whose spare bits are the top bits of the last four.
    """
    factors, scales, minimums, rest = byte_columns(blocks, 0, 16).view(np.uint32).T

    def eight(first: np.ndarray, low_bits: np.ndarray) -> Bytes:
        last = low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.uint8)

    return [eight(scales, rest), -eight(minimums, rest >> 4), factors.copy().view(np.uint8)]


def _q8_0(blocks: Bytes) -> list[Bytes]:
    return [byte_columns(blocks, 2, 34), _half(blocks, 0)]


def _q4_0(blocks: Bytes) -> list[Bytes]:
    return [_signed(_nibbles(blocks, 2, 18, 16), 4), _half(blocks, 0)]


def _q4_1(blocks: Bytes) -> list[Bytes]:
    return [pack(_nibbles(blocks, 4, 20, 16), 4), _half(blocks, 0), _half(blocks, 2)]


def _q5_0(blocks: Bytes) -> list[Bytes]:
    return [_five_bits(blocks, 2), _half(blocks, 0)]


def _q5_1(blocks: Bytes) -> list[Bytes]:
    return [_five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2)]


def _q4_k(blocks: Bytes) -> list[Bytes]:
    return [pack(_nibbles(blocks, 16, 144, 32), 4), *_k_scales(blocks)]


def _q5_k(blocks: Bytes) -> list[Bytes]:
    top = unpack_planes(byte_columns(blocks, 16, 48), 1, 32, shift=4)
    return [_signed(_nibbles(blocks, 48, 176, 32) | top, 5), *_k_scales(blocks)]


def _q6_k(blocks: Bytes) -> list[Bytes]:
    top = unpack_planes(byte_columns(blocks, 128, 192), 2, 32, shift=4)
    codes = _signed(_nibbles(blocks, 0, 128, 64) | top, 6)
    return [codes, byte_columns(blocks, 192, 208), _half(blocks, 208)]


@dataclass(frozen=True)
class _BlockType:
    bytes: int
    coding: Coding
    split: Callable[[Bytes], list[Bytes]]

    @property
    def weights(self) -> int:
        return self.coding.factor_columns or self.coding.block_columns


_UINT4 = Coding("uint4", block_columns=32, offsets=True, adds_offsets=True)
_UINT5 = replace(_UINT4, format="int5", zero_point=-16)


def _with_factors(coding: Coding) -> Coding:
    return replace(coding, scale_dtype=torch.int8, factor_columns=256)


_TYPES: dict[str, torch.dtype | _BlockType] = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "Q8_0": _BlockType(34, Coding("int8", block_columns=32), _q8_0),
    "Q4_0": _BlockType(18, Coding("int4", block_columns=32), _q4_0),
    "Q4_1": _BlockType(20, _UINT4, _q4_1),
    "Q5_0": _BlockType(22, Coding("int5", block_columns=32), _q5_0),
    "Q5_1": _BlockType(24, _UINT5, _q5_1),
    "Q4_K": _BlockType(144, _with_factors(_UINT4), _q4_k),
    "Q5_K": _BlockType(176, _with_factors(_UINT5), _q5_k),
    "Q6_K": _BlockType(210, _with_factors(Coding("int6", block_columns=16)), _q6_k),
}

# fmt: off
_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}
# fmt: on


def matrices_of(entry: Entry, count: int = 1) -> list[Weight]:
    """The tensor's rows, as so many matrices of one size."""
    name = _TYPE_NAMES.get(entry.type, f"number {entry.type}")
    if (kind := _TYPES.get(name)) is None:
        raise ValueError(
            f"{entry.name} has the type {name}, and the supported types are {', '.join(_TYPES)}"
        )
    rows, columns = entry.rows // count, entry.shape[-1]
    if isinstance(kind, torch.dtype):
        dtype, width = kind, columns
    elif columns % kind.weights:
        raise ValueError(
            f"{entry.name} has {columns} columns, which is not a whole number of {name} blocks"
        )
    else:
        dtype, width = torch.uint8, columns // kind.weights * kind.bytes
    offsets = (entry.offset + number * rows * width * dtype.itemsize for number in range(count))
    parts = [Stored.at(entry.path, at, entry.name, dtype, (rows, width)) for at in offsets]
    return [x.as_weight() if isinstance(kind, torch.dtype) else _coded(x, kind) for x in parts]


def floats_of(entry: Entry) -> Tensor:
    """Reads a tensor that must not be quantized, as a float32 vector."""
    (weight,) = matrices_of(entry)
    if isinstance(weight.held_as, Coding):
        raise ValueError(f"{entry.name} must hold floats, got {_TYPE_NAMES[entry.type]}")
    return weight.read()[0].float().flatten()


def _coded(stored: Stored, kind: _BlockType) -> Weight:
    rows, columns = stored.shape[0], stored.shape[1] // kind.bytes * kind.weights

    def read() -> list[Tensor]:
        arrays = kind.coding.empty(rows, columns)
        outputs = [array.view(torch.uint8).numpy() for array in arrays]
        for chunk in row_chunks(rows, columns):
            blocks = stored.read_rows(chunk).numpy().reshape(-1, kind.bytes)
            for output, part in zip(outputs, kind.split(blocks), strict=True):
                output[chunk] = part.reshape(-1, output.shape[1])
        return arrays

    return Weight((rows, columns), kind.coding, read)
