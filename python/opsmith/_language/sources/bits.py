"""Packs and unpacks narrow codes a machine word at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def _in_each(lane_bits: int, value: int) -> int:
    """A word that has the value in each of its lanes."""
    return sum(value << shift for shift in range(0, 64, lane_bits))


def byte_columns(data: Bytes, start: int, stop: int) -> Bytes:
    """A contiguous copy of `data[:, start:stop]`."""
    # NumPy copies one wide element several times faster than it does a short row of bytes.
    return data[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def pack(codes: Bytes, bits: int) -> Bytes:
    """Packs contiguous rows of one code to a byte from the low bits upward. A row's length must be
    a multiple of 8."""
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.view(np.uint16)
        return (pairs | pairs >> 4).astype(np.uint8)
    words: NDArray[Any] = codes.view(np.uint64)
    # Each step closes the gap between the two halves of a lane, and the next has wider lanes.
    for count in (1, 2, 4):
        low = words & np.uint64(_in_each(16 * count, 2 ** (8 * count) - 1))
        words = low | (words ^ low) >> np.uint64((8 - bits) * count)
    return byte_columns(words.view(np.uint8).reshape(-1, 8), 0, bits).reshape(len(codes), -1)


def unpack(packed: Bytes, bits: int) -> Bytes:
    """The reverse of `pack`."""
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    padded = np.zeros((packed.size // bits, 8), np.uint8)
    padded[:, :bits] = packed.reshape(-1, bits)
    words: NDArray[Any] = padded.view(np.uint64)
    for count in (4, 2, 1):
        low = words & np.uint64(_in_each(16 * count, 2 ** (bits * count) - 1))
        words = low | (words ^ low) << np.uint64((8 - bits) * count)
    return words.view(np.uint8).reshape(len(packed), -1)


def unpack_planes(packed: Bytes, bits: int, run: int, shift: int = 0) -> Bytes:
    """Unpacks rows in which each run of bytes holds its first codes in the lowest bits of every
    byte, the next in the bits above those, and so on. Each code is moved up by `shift` bits."""
    words, mask = packed.view(np.uint64).reshape(-1), np.uint64(_in_each(8, 2**bits - 1))
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for plane in range(8 // bits):
        codes = words >> np.uint64(plane * bits) & mask
        runs[:, plane] = (codes << np.uint64(shift) if shift else codes).view(runs.dtype)
    return runs.view(np.uint8).reshape(len(packed), -1)
