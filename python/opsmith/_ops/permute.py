"""Fake kernels and derivatives of the operators that reorder or select data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    apply_to_tangents,
    differentiate,
    fake,
    gives_integers,
    known_or_dynamic,
    ops,
    push_forward,
    with_rows,
)

Permuted = tuple[Tensor, Tensor, Tensor | None]

gives_integers("select_dim1_to_permute")
push_forward(
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_sparse_data_backward",
    "keyed_jagged_index_select_dim1",
    "permute_pooled_embs",
    "group_index_select_dim0",
    "group_index_select_dim0_backward",
)(apply_to_tangents)


@fake("permute_2D_sparse_data")
def _permute(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    size: int | None = None,
) -> Permuted:
    rows = known_or_dynamic(size)
    return (
        with_rows(lengths, permute.size(0)),
        with_rows(values, rows),
        None if weights is None else with_rows(weights, rows),
    )


@fake("permute_1D_sparse_data")
def _permute_entries(permute: Tensor, lengths: Tensor, *rest: Any) -> Permuted:
    return _permute(permute, lengths.flatten(), *rest)


@fake("permute_2D_sparse_data_input1D")
def _permute_flat(
    permute: Tensor, lengths: Tensor, values: Tensor, stride: int, *rest: Any
) -> Permuted:
    return with_rows(lengths, permute.size(0) * stride), *_permute(permute, lengths, values, *rest)[
        1:
    ]


@fake("permute_sparse_data_backward")
def _permute_backward(gradient: Tensor, permute: Tensor, lengths: Tensor, size: int) -> Tensor:
    return with_rows(gradient, size)


@fake("select_dim1_to_permute")
def _samples_to_permute(lengths: Tensor, offsets: Tensor, indices: Tensor, samples: int) -> Tensor:
    keys = lengths.size(0) // samples if samples > 0 else 0
    return indices.new_empty(keys * indices.size(0), dtype=torch.int64)


@fake("keyed_jagged_index_select_dim1")
def _select_from_keys(
    values: Tensor, lengths: Tensor, offsets: Tensor, indices: Tensor, samples: int, *rest: Any
) -> list[Tensor]:
    permute = _samples_to_permute(lengths, offsets, indices, samples)
    new_lengths, new_values, new_weights = _permute(permute, lengths, values, *rest)
    return [new_values, new_lengths, *([] if new_weights is None else [new_weights])]


@fake("permute_pooled_embs")
def _permute_pooled(pooled: Tensor, *_: Tensor) -> Tensor:
    return pooled.new_empty(pooled.shape)


@fake("group_index_select_dim0")
def _select_rows(inputs: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Tensor]:
    return _select_rows_backward(inputs, indices, [selected.size(0) for selected in indices])


@fake("group_index_select_dim0_backward")
def _select_rows_backward(
    gradients: Sequence[Tensor], indices: Sequence[Tensor], rows: Sequence[int]
) -> list[Tensor]:
    return [with_rows(gradient, count) for gradient, count in zip(gradients, rows, strict=True)]


def _keep_segments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    permute, lengths, values, *rest = inputs
    if len(rest) == 3:  # Flat lengths, and their stride.
        permute, lengths = (
            (permute, lengths.view(-1, rest[0])) if rest[0] else (permute[:0], lengths)
        )
    elif output[0].dim() == 1:
        lengths = lengths.flatten()
    ctx.save_for_backward(permute, lengths)
    ctx.size, ctx.weights_position = values.size(0), len(inputs) - 2


@differentiate(
    _keep_segments,
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
)
def _move_back(ctx: Any, _: Tensor, values: Tensor, weights: Tensor | None) -> dict[int, Any]:
    return {
        position: ops.permute_sparse_data_backward(gradient, *ctx.saved_tensors, ctx.size)
        for position, gradient in ((2, values), (ctx.weights_position, weights))
        if gradient is not None and ctx.needed[position]
    }


def _keep_samples(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.size, ctx.samples = inputs[0].size(0), inputs[4]


@differentiate(_keep_samples, "keyed_jagged_index_select_dim1")
def _unselect_samples(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    lengths, offsets, indices = ctx.saved_tensors
    permute = ops.select_dim1_to_permute(lengths, offsets, indices, ctx.samples)
    # The values and the weights, by their places among the inputs and among the results.
    return {
        position: ops.permute_sparse_data_backward(gradients[result], permute, lengths, ctx.size)
        for position, result in ((0, 0), (5, 2))
        if ctx.needed[position]
    }


def _keep_blocks(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


@differentiate(_keep_blocks, "permute_pooled_embs")
def _unpermute_pooled(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    lists = ctx.saved_tensors
    return {0: ops.permute_pooled_embs(gradient, *lists[2:], *lists[:2])}


def _keep_rows(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.rows = [tensor.size(0) for tensor in inputs[0]]


@differentiate(_keep_rows, "group_index_select_dim0")
def _unselect_rows(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    wanted = [i for i, needed in enumerate(ctx.needed[0]) if needed]
    lists = ([each[i] for i in wanted] for each in (gradients, ctx.saved_tensors, ctx.rows))
    sums = dict(zip(wanted, ops.group_index_select_dim0_backward(*lists), strict=True))
    return {0: [sums.get(i) for i in range(len(gradients))]}
