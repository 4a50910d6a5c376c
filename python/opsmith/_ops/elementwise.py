"""Fake kernels of the elementwise operators, reductions and moves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import fake, returns_nothing

returns_nothing("copy_into")


def _laid_out_like(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def _result(*inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    shape = torch.broadcast_shapes(*(x.shape for x in inputs))
    for x in inputs:
        if x.shape == shape and 0 not in x.stride():
            return _laid_out_like(x, shape, dtype or inputs[0].dtype)
    return inputs[0].new_empty(shape, dtype=dtype)


@fake("unary", "unary_plain", "binary_with_number", "softmax")
def _mapped(x: Tensor, *_: Any) -> Tensor:
    return _result(x)


@fake("binary", "binary_plain", "complex_multiply")
def _combined(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return _result(a, b, dtype=b.dtype if a.dim() == 0 < b.dim() else a.dtype)


@fake("multiply_add")
def _scaled(x: Tensor, scale: Tensor, bias: Tensor, *_: Any) -> Tensor:
    return _result(x, scale, bias)


@fake("convert")
def _converted(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return _result(x, dtype=dtype)


@fake("look_up")
def _looked_up(x: Tensor, table: Tensor) -> Tensor:
    return _result(x, dtype=table.dtype)


@fake("reduce")
def _reduced(x: Tensor, kind: str, axes: Sequence[int], keep_axes: bool = False, *_: Any) -> Tensor:
    gone = {axis % x.dim() for axis in axes}
    sizes = [(axis in gone, size) for axis, size in enumerate(x.shape)]
    return x.new_empty([1 if reduced else n for reduced, n in sizes if keep_axes or not reduced])


@fake("reduce_range")
def _range(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _reduced(x, "min", *rest), _reduced(x, "max", *rest)


@fake("normalize")
def _normalized(
    x: Tensor, _: str, __: Any, ___: Any, residual: Any, *____: Any
) -> tuple[Tensor, Tensor]:
    return _result(x), x.new_empty(0) if residual is None else _result(x)


@fake("gather")
def _gathered(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    others = [1 if i == axis % x.dim() else size for i, size in enumerate(x.shape)]
    return x.new_empty(torch.broadcast_shapes(others, indices.shape))


@fake("pad")
def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: Tensor) -> Tensor:
    return _laid_out_like(x, [sum(n) for n in zip(x.shape, before, after, strict=True)], x.dtype)


def image_like(
    x: Tensor, channels: int, size: Sequence[int], channels_last: bool = False
) -> Tensor:
    channels_last = channels_last or (x.stride(1) == 1 and not x.is_contiguous())
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    return torch.empty_permuted((x.size(0), channels, *size), order, dtype=x.dtype, device=x.device)


@fake("shuffle")
def _shuffled(x: Tensor, kind: str, factor: int) -> Tensor:
    up, down = (factor if kind == name else 1 for name in ("depth_to_space", "space_to_depth"))
    return image_like(x, x.size(1) * down**2 // up**2, [n * up // down for n in x.shape[2:]])
