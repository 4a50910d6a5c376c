"""Fake kernels and derivatives of the conversions between jagged and padded tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opsmith._ops.library import (
    apply_to_tangents,
    differentiate,
    fake,
    known_or_dynamic,
    ops,
    push_forward,
)


@fake("jagged_to_padded_dense")
def _to_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding: float = 0.0
) -> Tensor:
    return values.new_empty((offsets[0].size(0) - 1, *max_lengths, *values.shape[1:]))


@fake("dense_to_jagged", "jagged_to_padded_dense_backward")
def _to_jagged(dense: Tensor, offsets: Sequence[Tensor], size: int | None = None) -> Tensor:
    return dense.new_empty((known_or_dynamic(size), *dense.shape[len(offsets) + 1 :]))


def _keep_offsets(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.shape = inputs[0].shape


@differentiate(_keep_offsets, "jagged_to_padded_dense")
def _unpad(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return {0: ops.jagged_to_padded_dense_backward(gradient, ctx.saved_tensors, ctx.shape[0])}


@differentiate(_keep_offsets, "dense_to_jagged", "jagged_to_padded_dense_backward")
def _pad(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    offsets = ctx.saved_tensors
    return {0: ops.jagged_to_padded_dense(gradient, offsets, ctx.shape[1 : len(offsets) + 1])}


push_forward("dense_to_jagged", "jagged_to_padded_dense_backward")(apply_to_tangents)


@push_forward("jagged_to_padded_dense")
def _padded_tangent(operator: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    # The padding is a constant, so its tangent is zero.
    return operator(*tangents[:3])
