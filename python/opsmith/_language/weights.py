"""A checkpoint's weights, each described now and read only when it is needed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith._number_formats import FORMATS


@dataclass(frozen=True)
class Coding:
    """How a matrix is held as codes, in the terms of the core's `ScaledMatrix`.

    A value is `(code - zero_point + offset) * scale`, with the offset and the scale of its block.
    """

    format: str
    """Codes of fewer than 8 bits are packed from the low bits of a row's first byte upward."""
    block_rows: int = 1
    block_columns: int = 0
    """For both, zero means all."""
    scale_dtype: torch.dtype = torch.float16
    offsets: bool = False
    zero_point: int = 0
    adds_offsets: bool = False
    """Then a value is `(code - zero_point) * scale + offset`."""
    factor_columns: int = 0
    """Unless this is zero, scales and offsets are int8. Each stretch of so many columns of a row
    has a float16 factor for its scales, followed by one for its offsets if there are any."""

    def arrays(self, rows: int, columns: int) -> list[tuple[torch.dtype, tuple[int, int]]]:
        """The types and shapes of the codes, the scales, the offsets and the factors, as far as
        there are any."""

        def blocks(count: int, block: int) -> int:
            return -(-count // block) if block else 1

        codes = torch.uint8, (rows, blocks(columns * FORMATS[self.format].bits, 8))
        scales = blocks(rows, self.block_rows), blocks(columns, self.block_columns)
        arrays = [codes, *[(self.scale_dtype, scales)] * (1 + self.offsets)]
        if self.factor_columns:
            count = blocks(columns, self.factor_columns) * (1 + self.offsets)
            arrays.append((torch.float16, (rows, count)))
        return arrays

    def empty(self, rows: int, columns: int) -> list[Tensor]:
        shapes = self.arrays(rows, columns)
        return [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in shapes]


@dataclass(frozen=True)
class Weight:
    """One of a model's parameters or buffers.

    A layer's or an embedding's weights are a matrix with a row for each output or token, and
    stacked experts are one matrix with each expert's rows in turn. Anything else has the shape that
    the model gives it.
    """

    shape: tuple[int, ...]
    held_as: torch.dtype | Coding
    read: Callable[[], list[Tensor]]
    """Gives the one plain tensor, or the arrays that `Coding.arrays` lists, with any strides. It
    keeps nothing, so that a model never has to fit in memory twice."""
    column_order: Tensor | None = None
    """If the codes' columns are in another order than the layer's inputs, this has the input that
    each column multiplies."""
