"""Reductions and softmax."""

from collections.abc import Sequence

from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith.functional._operands import Output, Quantized, Real, apply, floats, shape_of

_REDUCE = direct(ops.reduce.default)
_REDUCE_RANGE = direct(ops.reduce_range.default)
_SOFTMAX = direct(ops.softmax.default)

Axes = int | Sequence[int] | None


def _axes(x: Tensor | Quantized, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or list(range(len(shape_of(x))))


def sum(x: Real, dim: Axes = None, keepdim: bool = False, *, output: Output = None) -> Real:
    return apply(_REDUCE, x, output, "sum", _axes(x, dim), keepdim)


def mean(x: Real, dim: Axes = None, keepdim: bool = False, *, output: Output = None) -> Real:
    return apply(_REDUCE, x, output, "mean", _axes(x, dim), keepdim)


def amin(x: Real, dim: Axes = None, keepdim: bool = False, *, output: Output = None) -> Real:
    return apply(_REDUCE, x, output, "min", _axes(x, dim), keepdim)


def amax(x: Real, dim: Axes = None, keepdim: bool = False, *, output: Output = None) -> Real:
    return apply(_REDUCE, x, output, "max", _axes(x, dim), keepdim)


def aminmax(x: Tensor, dim: Axes = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    both: tuple[Tensor, Tensor] = _REDUCE_RANGE(floats(x), _axes(x, dim), keepdim)
    return both


def softmax(x: Real, dim: int = -1, *, output: Output = None) -> Real:
    """By default, codes come out in steps of 1/256 from zero."""
    if isinstance(x, Quantized):
        output = output or (1 / 256, -128 if x.codes.is_signed() else 0)
    return apply(_SOFTMAX, x, output, dim)
