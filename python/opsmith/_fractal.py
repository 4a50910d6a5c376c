"""Ascend's tiled layout of a matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

_TILE_ROWS, _TILE_ROW_BYTES = 16, 32


@dataclass(frozen=True, eq=False)
class FractalNZ:
    """A matrix padded to tiles of 16 rows by 32 bytes, which run down each strip of columns.

    Attributes:
        storage: `[strips, rows / 16, 16, tile columns]`, or `[1, strips, rows, tile columns]`.
        shape: Of the stored matrix, in elements of `storage`. The padding hides it.
        transposed: Whether it stands for the stored matrix's transpose.
    """

    storage: Tensor
    shape: tuple[int, int]
    transposed: bool = False

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> "FractalNZ":
        if matrix.dim() != 2:
            raise ValueError(f"expected a matrix, got shape {list(matrix.shape)}")
        rows, columns = matrix.shape
        strips, tiles, _, width = _storage_shape(rows, columns, matrix.dtype)
        padded = matrix.new_zeros((tiles * _TILE_ROWS, strips * width))
        padded[:rows, :columns] = matrix
        storage = padded.view(tiles, _TILE_ROWS, strips, width).permute(2, 0, 1, 3)
        return cls(storage.contiguous(), (rows, columns))

    def t(self) -> "FractalNZ":
        return FractalNZ(self.storage, self.shape, not self.transposed)

    def to_matrix(self) -> Tensor:
        rows, columns = self.shape
        strips, tiles, _, width = expected = _storage_shape(rows, columns, self.storage.dtype)
        height = tiles * _TILE_ROWS
        if self.storage.shape not in (expected, (1, strips, height, width)):
            raise ValueError(
                f"a {self.storage.dtype} matrix of {rows} x {columns} is stored as "
                f"{list(expected)}, got {list(self.storage.shape)}"
            )
        padded = self.storage.reshape(strips, height, width).transpose(0, 1).flatten(1)
        return padded[:rows, :columns].T if self.transposed else padded[:rows, :columns]


def _storage_shape(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    width = _TILE_ROW_BYTES // dtype.itemsize
    return -(-columns // width), -(-rows // _TILE_ROWS), _TILE_ROWS, width
