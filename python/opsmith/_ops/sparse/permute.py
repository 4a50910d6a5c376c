"""Fake kernels and derivatives of the operators that reorder or select data."""

import math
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
        with_rows(lengths, permute.numel()),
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
    _, new_values, new_weights = _permute(permute, lengths, values, *rest)
    return lengths.new_empty(permute.numel() * stride), new_values, new_weights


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
    return _select_rows_backward(inputs, indices, [selected.numel() for selected in indices])


@fake("group_index_select_dim0_backward")
def _select_rows_backward(
    gradients: Sequence[Tensor], indices: Sequence[Tensor], rows: Sequence[int]
) -> list[Tensor]:
    return [with_rows(gradient, count) for gradient, count in zip(gradients, rows, strict=True)]


def _shapes_by_position(inputs: Sequence[Any], *positions: int) -> dict[int, torch.Size]:
    """The shape of the values, and of the weights if there are any."""
    return {p: inputs[p].shape for p in positions if inputs[p] is not None}


def _move_segments_back(
    ctx: Any, permute: Tensor, lengths: Tensor, gradients: Sequence[Tensor | None]
) -> dict[int, Any]:
    found: dict[int, Any] = dict.fromkeys(ctx.shapes)
    for (position, shape), gradient in zip(ctx.shapes.items(), gradients, strict=False):
        if gradient is not None and ctx.needed[position]:
            # Data that was moved element by element has a flat gradient.
            size = shape[0] if gradient.dim() == len(shape) else math.prod(shape)
            moved = ops.permute_sparse_data_backward(gradient, permute, lengths, size)
            found[position] = moved.view(shape)
    return found


def _keep_segments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    permute, lengths, _, *rest = inputs
    if len(rest) == 3:  # Flat lengths, and their stride.
        permute, lengths = (
            (permute, lengths.reshape(-1, rest[0])) if rest[0] else (permute[:0], lengths)
        )
    elif output[0].dim() == 1:
        lengths = lengths.flatten()
    ctx.save_for_backward(permute, lengths)
    ctx.shapes = _shapes_by_position(inputs, 2, len(inputs) - 2)


@differentiate(
    _keep_segments,
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
)
def _move_back(ctx: Any, _: Tensor, values: Tensor, weights: Tensor | None) -> dict[int, Any]:
    permute, lengths = ctx.saved_tensors
    return _move_segments_back(ctx, permute, lengths, (values, weights))


def _keep_samples(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.shapes, ctx.samples = _shapes_by_position(inputs, 0, 5), inputs[4]
    # An input whose output the loss does not use then gets no gradient, instead of zeros.
    ctx.set_materialize_grads(False)


@differentiate(_keep_samples, "keyed_jagged_index_select_dim1")
def _unselect_samples(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    lengths, offsets, indices = ctx.saved_tensors
    permute = ops.select_dim1_to_permute(lengths, offsets, indices, ctx.samples)
    return _move_segments_back(ctx, permute, lengths, gradients[::2])


def _keep_blocks(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


@differentiate(_keep_blocks, "permute_pooled_embs")
def _unpermute_pooled(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    if gradient.numel() == 0:
        return {0: gradient}
    # The caller's inverse lists are not trusted: nothing in the forward pass has checked them.
    offsets, permute = (saved.flatten() for saved in ctx.saved_tensors)
    bounds = torch.nn.functional.pad(offsets[:-1], (0, 1), value=gradient.size(1))
    new_offsets = ops.asynchronous_complete_cumsum(bounds.diff()[permute])
    inverse = ops.invert_permute(permute)
    return {0: ops.permute_pooled_embs(gradient, new_offsets, inverse, offsets, permute)}


def _keep_rows(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.rows = [tensor.size(0) for tensor in inputs[0]]


@differentiate(_keep_rows, "group_index_select_dim0")
def _unselect_rows(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    wanted = [i for i, needed in enumerate(ctx.needed[0]) if needed]
    lists = ([each[i] for i in wanted] for each in (gradients, ctx.saved_tensors, ctx.rows))
    sums = dict(zip(wanted, ops.group_index_select_dim0_backward(*lists), strict=True))
    return {0: [sums.get(i) for i in range(len(gradients))]}
