"""Floats and 8-bit codes, which the same functions take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from opsmith._epilogue import Clamp
from opsmith._ops.library import direct, ops

_CONVERT = direct(ops.convert.default)

Quantization = tuple[float, int]
"""A scale and a zero point."""
Output = Quantization | None
Pair = int | Sequence[int]


@dataclass(slots=True)
class Quantized:
    """int8 or uint8 codes that stand for `(codes - zero_point) * scale`."""

    codes: Tensor
    scale: float
    zero_point: int

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values: Tensor = _CONVERT(self.codes, dtype, (self.scale, self.zero_point, 1, 0))
        return values


Real = TypeVar("Real", bound=Tensor | Quantized)


def quantize(
    x: Tensor | Quantized, scale: float, zero_point: int, dtype: torch.dtype = torch.int8
) -> Quantized:
    """The nearest codes, with ties to even, saturating. Codes are quantized anew."""
    given = (x.codes, x.scale, x.zero_point) if isinstance(x, Quantized) else (x, 1, 0)
    return Quantized(_CONVERT(given[0], dtype, (*given[1:], scale, zero_point)), scale, zero_point)


def quantization_for(low: float, high: float, dtype: torch.dtype = torch.int8) -> Quantization:
    """The quantization whose codes cover this range, widened to hold an exact zero."""
    if not -torch.inf < low <= high < torch.inf:
        raise ValueError(f"no 8-bit codes cover the range from {low} to {high}")
    low, high = min(low, 0), max(high, 0)
    scale = float(
        torch.tensor(max((high - low) / 255, 1e-30) if high > low else 1.0, dtype=torch.float32)
    )
    return scale, torch.iinfo(dtype).min + round(-low / scale)


def codes_of(clamp: Clamp, quantization: Quantization) -> tuple[int, int]:
    """A clamp's bounds as codes. They may lie past the range of either type."""
    (low, high), (scale, zero_point) = clamp, quantization
    return (
        -128 if low is None else round(max(low / scale, -512)) + zero_point,
        255 if high is None else round(min(high / scale, 512)) + zero_point,
    )


def apply(operator: Callable[..., Any], x: Real, output: Output, *arguments: Any) -> Real:
    """Calls an operator of one operand, whose last argument is its quantizations."""
    if isinstance(x, Quantized):
        scale, zero_point = output or (x.scale, x.zero_point)
        codes = operator(x.codes, *arguments, (x.scale, x.zero_point, scale, zero_point))
        return Quantized(codes, scale, zero_point)  # type: ignore[return-value]
    if output is not None:
        raise ValueError("output is a quantization, so the input must be Quantized")
    result: Real = operator(floats(x), *arguments)
    return result


def floats(x: Tensor) -> Tensor:
    # The operators would take bare integers as codes, and saturate where PyTorch wraps.
    if not x.dtype.is_floating_point:
        raise TypeError(f"expected floats or Quantized codes, got a tensor of {x.dtype}")
    return x


def move(x: Real, function: Callable[[Tensor], Tensor]) -> Real:
    """Applies a function that only rearranges elements."""
    moved = (
        Quantized(function(x.codes), x.scale, x.zero_point)
        if isinstance(x, Quantized)
        else function(x)
    )
    return cast(Real, moved)


def shape_of(x: Tensor | Quantized) -> torch.Size:
    return (x.codes if isinstance(x, Quantized) else x).shape


def pair(name: str, value: Pair) -> tuple[int, int]:
    values = [value] if isinstance(value, int) else value
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one integer or two, got {value}")
    return values[0], values[-1]
