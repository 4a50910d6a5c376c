"""Joins the matrices of a mixture's experts into one, without decoding them."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith._language.weights import Coding, Weight


def stack(name: str, parts: Sequence[Weight]) -> Weight:
    """One matrix with the rows of each part in turn."""
    first = parts[0]
    for part in parts:
        if len(part.shape) != 2 or (part.shape, part.held_as) != (first.shape, first.held_as):
            raise ValueError(
                f"the experts of {name} must be matrices of one shape and format, got "
                f"{list(first.shape)} as {first.held_as} and {list(part.shape)} as {part.held_as}"
            )
        if not _same_order(first.column_order, part.column_order):
            raise ValueError(
                f"the experts of {name} each have their own order of columns (desc_act), "
                "which is not supported"
            )
    parts = [_in_whole_blocks(part) for part in parts]

    def read() -> list[Tensor]:
        stacks: list[Tensor] = []
        for number, part in enumerate(parts):
            arrays = part.read()
            stacks = stacks or [array.new_empty(len(parts), *array.shape) for array in arrays]
            for whole, array in zip(stacks, arrays, strict=True):
                whole[number] = array
        return [whole.flatten(0, 1) for whole in stacks]

    rows, columns = first.shape
    return Weight((len(parts) * rows, columns), parts[0].held_as, read, first.column_order)


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _in_whole_blocks(part: Weight) -> Weight:
    """The same matrix in blocks whose height divides its own, so that none spans two experts."""
    coding, rows = part.held_as, part.shape[0]
    if not isinstance(coding, Coding) or (coding.block_rows and rows % coding.block_rows == 0):
        return part
    height = math.gcd(rows, coding.block_rows)
    repeats = (coding.block_rows or rows) // height

    def read() -> list[Tensor]:
        codes, *blocks = part.read()
        return [codes, *(x.repeat_interleave(repeats, 0)[: rows // height] for x in blocks)]

    shorter = dataclasses.replace(coding, block_rows=height)
    return dataclasses.replace(part, held_as=shorter, read=read)
