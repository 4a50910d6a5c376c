"""One embedding table in a format for serving."""

import math
from typing import Any

import torch
from torch import Tensor

from opsmith import _memory
from opsmith._ops.library import ops
from opsmith._ops.serving import bytes_per_row


class QuantizedTable(torch.nn.Module):
    """Rows in FBGEMM's byte layout, used without copying.

    Args:
        weight: uint8 `[rows, bytes]`. Rows may end in padding, as those of FBGEMM's module do.
        width: The number of values in a row.
        row_type: "float32", "float16", "int8", "int4", "int2" or "fp8". "fp8" has 4 exponent
            bits and a bias of 7; others are written like "fp8_e5b15".
        remapping: For a pruned table, the row of each id, or -1.
    """

    weight: Tensor
    remapping: Tensor | None

    def __init__(
        self, weight: Tensor, width: int, row_type: str, remapping: Tensor | None = None
    ) -> None:
        super().__init__()
        # Encoding no rows checks the type's name.
        ops.quantize_rows(torch.empty(0, 1, device="cpu"), row_type)
        needed = bytes_per_row(row_type, width)
        if width < 1 or weight.dtype != torch.uint8 or weight.dim() != 2 or weight.size(1) < needed:
            raise ValueError(
                f"{width} {row_type} values a row need a uint8 weight of shape [rows, at least "
                f"{needed}], got {weight.dtype} {list(weight.shape)}"
            )
        self.width = width
        self.row_type = row_type
        self.register_buffer("weight", weight)
        self.register_buffer("remapping", remapping)

    @classmethod
    def from_float(
        cls, weight: Tensor, row_type: str, keep: float | Tensor | None = None
    ) -> "QuantizedTable":
        """Quantizes `weight`. `keep` prunes: it is a boolean per row, or the fraction of rows to
        keep, which are those of the largest norm. It does that on the CPU, and puts the result on
        the device of `weight`."""
        if weight.is_cuda:
            keep = keep.cpu() if isinstance(keep, Tensor) else keep
            return cls.from_float(weight.cpu(), row_type, keep).to(weight.device)
        weight = weight.detach()
        rows = ops.quantize_rows(weight, row_type)
        if keep is None:
            return cls(rows, weight.size(1), row_type)
        kept = _kept_rows(weight, keep)
        dtype = torch.int32 if len(kept) < 2**31 else torch.int64
        remapping = _memory.empty((len(weight),), dtype).fill_(-1)
        remapping[kept] = torch.arange(len(kept), dtype=dtype)
        return cls(_memory.use_huge_pages(rows[kept]), weight.size(1), row_type, remapping)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The value of each id. Pruned ones are zero."""
        values: Tensor = ops.dequantize_rows(self.weight.cpu(), self.row_type, self.width, dtype)
        values = values.to(self.weight.device)
        if self.remapping is None:
            return values
        return torch.cat([values, values.new_zeros(1, self.width)])[self.remapping]

    def extra_repr(self) -> str:
        pruned = "" if self.remapping is None else f", pruned from {len(self.remapping)}"
        return f"{len(self.weight)}, {self.width}, {self.row_type}{pruned}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for tensor in self.buffers():
            _memory.use_huge_pages(tensor)


def _kept_rows(weight: Tensor, keep: float | Tensor) -> Tensor:
    if isinstance(keep, Tensor):
        if keep.dtype != torch.bool or keep.shape != weight.shape[:1]:
            raise ValueError(
                f"keep must be a boolean for each of the {len(weight)} rows, "
                f"got {keep.dtype} {list(keep.shape)}"
            )
        return keep.nonzero().squeeze(1)
    if not 0 <= keep <= 1:
        raise ValueError(f"the fraction of rows to keep must be from 0 to 1, got {keep}")
    norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    largest: Tensor = norms.argsort(descending=True, stable=True)
    # Rounded first, or 0.07 of 100 rows would be 8.
    return largest[: math.ceil(round(keep * len(weight), 6))].sort().values
