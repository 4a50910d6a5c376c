"""Matrices of low-precision codes with scales. docs/gemm.md describes each format."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._fractal import FractalNZ
from opsmith._number_formats import FORMATS, MX_FORMATS
from opsmith._ops.library import direct, ops

__all__ = [
    "FractalNZ",
    "ScaledMatrix",
    "convert_qs16_to_qs8",
    "quantize",
    "quantize_rows_dynamically",
]

Block = tuple[int | None, int | None]
"""The rows and columns that share a scale. None is all of them."""

_MX_BLOCK = (1, 32)

_dequantize, _quantize_into = direct(ops.dequantize.default), direct(ops.quantize_into.default)
_quantize_rows = direct(ops.quantize_rows_dynamically.default)


@dataclass(frozen=True, eq=False)
class ScaledMatrix:
    """A value is `(code - zero_point + offset) * scale`, with its block's offset and scale.

    Attributes:
        codes: `[rows, columns]`. Narrower codes than bytes are packed from the low bits upward.
        format: One of those in docs/gemm.md, such as "bfloat16", "int8", "int4" or "fp8_e4m3".
        scales: One per block: float32, float16, bfloat16, or e8m0, which may be held as uint8.
        offsets: Like `scales`, for integers.
        columns: Needed only if a row's last byte has room for another code.
    """

    codes: Tensor
    format: str
    scales: Tensor | None = None
    offsets: Tensor | None = None
    block: Block = (1, None)
    zero_point: int = 0
    columns: int | None = None

    @classmethod
    def empty(
        cls,
        shape: tuple[int, int],
        format: str,
        *,
        block: Block | None = (1, None),
        scale_dtype: torch.dtype = torch.float32,
        offsets: bool = False,
        zero_point: int = 0,
        device: Any = "cpu",
    ) -> "ScaledMatrix":
        """Uninitialised arrays, with the arguments of `quantize`."""
        if format in MX_FORMATS:
            if block not in ((1, None), _MX_BLOCK):
                raise ValueError(
                    f"{format} has a scale for each 32 columns, got a block of {block}"
                )
            format, block, scale_dtype = MX_FORMATS[format].name, _MX_BLOCK, torch.uint8
        if format not in FORMATS:
            raise ValueError(f"format must be one of {[*FORMATS, *MX_FORMATS]}, got {format!r}")
        dtype, (rows, columns) = FORMATS[format].dtype, shape
        if dtype.itemsize > 1:
            if block not in ((1, None), None):
                raise ValueError(f"{format} has no scales, so it takes no block or group size")
            block = None
        if offsets and (block is None or FORMATS[format].kind != "integer"):
            raise ValueError(f"only integers with scales can have offsets, got {format}")
        stored = FORMATS[format].stored_columns(columns)
        codes = torch.empty(rows, stored, dtype=dtype, device=device)
        if block is None:
            return cls(codes, format, zero_point=zero_point, columns=columns)
        if any(size is not None and size < 1 for size in block):
            raise ValueError(f"a block's sizes must be positive or None, got {block}")
        blocks = [
            1 if size is None else -(-n // size) for n, size in zip(shape, block, strict=True)
        ]
        scales = torch.empty(blocks, dtype=scale_dtype, device=device)
        shifts = torch.empty_like(scales) if offsets else None
        return cls(codes, format, scales, shifts, block, zero_point, columns)

    @property
    def shape(self) -> tuple[int, int]:
        if self.codes.dim() != 2:
            raise ValueError(f"codes must be a matrix, got shape {list(self.codes.shape)}")
        stored = self.codes.size(1)
        room = FORMATS[self.format].columns_in(stored) if self.format in FORMATS else stored
        return self.codes.size(0), room if self.columns is None else self.columns

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values: Tensor = _dequantize(*self._arguments(), dtype)
        return values

    def _arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None, str, list[int]]:
        """As the operators take a matrix."""
        scales = self.scales
        if scales is not None and scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        own = FORMATS[self.format].own_dtype if self.format in FORMATS else None
        if self.codes.dtype.is_floating_point and self.codes.dtype != own:
            raise ValueError(f"{self.codes.dtype} codes cannot be read as {self.format!r}")
        layout = [self.shape[1], self.block[0] or 0, self.block[1] or 0, self.zero_point]
        return self.codes, scales, self.offsets, self.format, layout

    def _arrays(self) -> dict[str, Any]:
        arrays = {"codes": self.codes, "scales": self.scales, "offsets": self.offsets}
        return {name: array for name, array in arrays.items() if array is not None}


def quantize(
    values: Tensor,
    format: str,
    *,
    block: Block | None = (1, None),
    scale_dtype: torch.dtype = torch.float32,
    offsets: bool = False,
    zero_point: int = 0,
    saturate: bool = True,
) -> ScaledMatrix:
    """Chooses a scale for each block of a matrix, and rounds to the nearest code.

    Args:
        format: One of `ScaledMatrix`'s, "mxfp8" or "mxfp4".
        block: `(1, None)` is a scale per row, `(None, None)` one for all, `(1, 128)` and
            `(128, 128)` are groups and squares. None only rounds, and takes NaN and infinity.
        scale_dtype: uint8 gives e8m0 scales, by the rule of OCP MX.
        offsets: Spread each block's range over all the codes of an integer format.
        saturate: Without scales, whether to overflow to the largest finite value.
    """
    if values.dim() != 2:
        raise ValueError(f"values must be a matrix, got shape {list(values.shape)}")
    matrix = ScaledMatrix.empty(
        (values.size(0), values.size(1)),
        format,
        block=block,
        scale_dtype=scale_dtype,
        offsets=offsets,
        zero_point=zero_point,
        device=values.device,
    )
    _quantize_into(values, *matrix._arguments(), saturate)
    return matrix


def quantize_rows_dynamically(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `activations="int8"` does to its input: codes, and each row's scale and zero point."""
    result: tuple[Tensor, Tensor, Tensor] = _quantize_rows(values)
    return result


def convert_qs16_to_qs8(
    values: Tensor, input_scale: float, output_scale: float, output_zero_point: int = 0
) -> Tensor:
    """int16 with a zero point of 0 to int8. The ratio of the scales is from 2^-16 to 2^8."""
    result: Tensor = ops.convert_qs16_to_qs8(values, input_scale, output_scale, output_zero_point)
    return result
