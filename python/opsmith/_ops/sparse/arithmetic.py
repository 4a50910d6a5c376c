"""Fake kernels and derivatives of the arithmetic on jagged tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import apply_to_tangents, differentiate, fake, ops, push_forward

_SUMS = (
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_dense_elementwise_add_jagged_output",
)


def _promoted(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


@fake(*_SUMS, "jagged_dense_elementwise_mul")
def _elementwise(values: Tensor, offsets: Sequence[Tensor], *dense: Tensor) -> Tensor:
    return values.new_empty(values.shape, dtype=_promoted(values, *dense))


@fake("jagged_dense_elementwise_mul_backward")
def _product_backward(
    gradient: Tensor, offsets: Sequence[Tensor], dense: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    of_values = _elementwise(gradient, offsets, dense, values)
    return of_values, of_values.new_empty((*dense.shape[: len(offsets) + 1], *values.shape[1:]))


@fake("batched_dense_vec_jagged_2d_mul")
def _weighted_sums(weights: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    segments = offsets.size(0) - 1
    heads = weights.size(0) // segments if segments > 0 else 1
    return values.new_empty((weights.size(0), values.size(1) // heads))


@fake("batched_dense_vec_jagged_2d_mul_backward")
def _weighted_sums_backward(
    gradient: Tensor, weights: Tensor, values: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    return weights.new_empty(weights.shape), values.new_empty(values.shape)


@fake("jagged_dense_bmm")
def _times_dense(values: Tensor, offsets: Tensor, dense: Tensor, longest: int) -> Tensor:
    return values.new_empty((values.size(0), dense.size(2)))


@fake("jagged_jagged_bmm")
def _times_jagged(left: Tensor, right: Tensor, offsets: Tensor, longest: int) -> Tensor:
    return left.new_empty((offsets.size(0) - 1, left.size(1), right.size(1)))


@fake("jagged_softmax", "jagged_softmax_backward")
def _softmax(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _keep_extents(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.extents = inputs[2].shape[1 : len(inputs[1]) + 1]


@differentiate(_keep_extents, *_SUMS)
def _share_out(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    padded = None
    if any(ctx.needed[2:]):
        padded = ops.jagged_to_padded_dense(gradient, ctx.saved_tensors, ctx.extents)
    return {0: gradient, 2: padded, 3: padded}


def _keep_factors(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    values, offsets, dense = inputs
    ctx.save_for_backward(values, dense, *offsets)


@differentiate(_keep_factors, "jagged_dense_elementwise_mul")
def _product_gradients(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    values, dense, *offsets = ctx.saved_tensors
    if not ctx.needed[2]:
        return {0: ops.jagged_dense_elementwise_mul(gradient, offsets, dense)}
    of_values, of_dense = ops.jagged_dense_elementwise_mul_backward(
        gradient, offsets, dense, values
    )
    return {0: of_values, 2: of_dense}


def _keep_operands(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.longest = inputs[3] if len(inputs) > 3 else None


@differentiate(_keep_operands, "batched_dense_vec_jagged_2d_mul")
def _weighted_sums_gradients(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    found = ops.batched_dense_vec_jagged_2d_mul_backward(gradient, *ctx.saved_tensors)
    return dict(enumerate(found))


def _wanted(ctx: Any, formulas: dict[int, Any]) -> dict[int, Any]:
    return {position: formula() for position, formula in formulas.items() if ctx.needed[position]}


@differentiate(_keep_operands, "jagged_dense_bmm")
def _times_dense_gradients(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    values, offsets, dense = ctx.saved_tensors
    formulas = {
        0: lambda: ops.jagged_dense_bmm(gradient, offsets, dense.mT, ctx.longest),
        2: lambda: ops.jagged_jagged_bmm(values, gradient, offsets, ctx.longest),
    }
    return _wanted(ctx, formulas)


@differentiate(_keep_operands, "jagged_jagged_bmm")
def _times_jagged_gradients(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    left, right, offsets = ctx.saved_tensors
    formulas = {
        0: lambda: ops.jagged_dense_bmm(right, offsets, gradient.mT, ctx.longest),
        1: lambda: ops.jagged_dense_bmm(left, offsets, gradient, ctx.longest),
    }
    return _wanted(ctx, formulas)


def _keep_output(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])
    ctx.longest = inputs[2]


@differentiate(_keep_output, "jagged_softmax")
def _softmax_gradient(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return {0: ops.jagged_softmax_backward(gradient, *ctx.saved_tensors, ctx.longest)}


push_forward(*_SUMS)(apply_to_tangents)


@push_forward(
    "jagged_dense_elementwise_mul",
    "batched_dense_vec_jagged_2d_mul",
    "jagged_dense_bmm",
    "jagged_jagged_bmm",
)
def _product_rule(operator: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    terms = [
        operator(*inputs[:position], tangent, *inputs[position + 1 :])
        for position, tangent in enumerate(tangents)
        if isinstance(tangent, Tensor) and tangent.is_floating_point()
    ]
    return functools.reduce(torch.add, terms)


@push_forward("jagged_softmax")
def _softmax_tangent(operator: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    # The Jacobian of a softmax is symmetric.
    return ops.jagged_softmax_backward(tangents[0], operator(*inputs), *inputs[1:])
