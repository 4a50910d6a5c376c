"""Fake kernels and derivatives of the operators that regroup a batch's features, rows or ads."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    apply_to_tangents,
    differentiate,
    direct,
    fake,
    known_or_dynamic,
    library,
    ops,
    push_forward,
    with_rows,
)

_REGROUPING = ("permute_multi_embedding", "permute_multi_embedding_function")
_SELECTING = ("batch_index_select_dim0", "batch_index_select_dim0_backward")

push_forward(
    *_REGROUPING,
    *_SELECTING,
    "jagged_index_select",
    "reorder_batched_ad_lengths",
    "reorder_batched_ad_indices",
)(apply_to_tangents)


@fake(*_REGROUPING)
def _regrouped(pooled: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [pooled[0].new_empty((pooled[0].size(0), width)) for width in rest[3]]


def _keep_moves(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.widths = [pooled.size(1) for pooled in inputs[0]]
    ctx.reverse = len(inputs) > 5 and inputs[5]


@differentiate(_keep_moves, *_REGROUPING)
def _move_back(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    moves, before, after = ctx.saved_tensors
    move = ops.permute_multi_embedding_function
    return {0: move(gradients, moves, after, before, ctx.widths, not ctx.reverse)}


@fake("_table_of_moves")
def _moves(numbers: Sequence[int]) -> Tensor:
    return torch.empty(len(numbers) // 6, 6, dtype=torch.int64, device="cpu")


_regroup = direct(ops.permute_multi_embedding.default)


def regroup_by_keys(
    pooled: Sequence[Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[Tensor]:
    """The stable ABI has no lists of lists, so the names are resolved here."""
    if len(keys) != len(pooled) or list(map(len, keys)) != list(map(len, lengths)):
        raise RuntimeError(
            "regroup_keyed_tensor: each of pooled_embs needs a list of keys, and a length for each"
        )
    places: dict[str, tuple[int, int, int]] = {}
    for source, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        starts = itertools.accumulate(widths, initial=0)
        for name, start, width in zip(names, starts, widths, strict=False):
            places.setdefault(name, (source, start, width))
    moves: list[int] = []
    totals = [0] * len(groups)
    for target, names in enumerate(groups):
        for name in names:
            if name not in places:
                raise RuntimeError(f"regroup_keyed_tensor: no tensor has the key {name!r}")
            source, start, width = places[name]
            moves += (source, target, start, totals[target], width, 0)
            totals[target] += width
    table = ops._table_of_moves.default(moves)
    if pooled and not pooled[0].is_cpu:
        table = table.to(pooled[0].device)
    regrouped: list[Tensor] = _regroup(pooled, table, table, table, totals)
    return regrouped


library.define(
    "regroup_keyed_tensor(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) "
    "-> Tensor[]"
)
# The tracer cannot record lists of lists either, so it records the operator inside.
for _key in ("CompositeImplicitAutograd", "Tracer"):
    library.impl("regroup_keyed_tensor", regroup_by_keys, _key)


@fake("batch_index_select_dim0")
def _selected(inputs: Tensor, indices: Tensor, counts: Any, rows: Any, *rest: Any) -> Tensor:
    return inputs.new_empty(sum(map(operator.mul, counts, rest[0])))


@fake("batch_index_select_dim0_backward")
def _unselected(gradient: Tensor, indices: Tensor, counts: Any, rows: Any, *rest: Any) -> Tensor:
    return _selected(gradient, indices, rows, counts, *rest)


def _keep_selection(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rest = inputs[2:]


@differentiate(_keep_selection, "batch_index_select_dim0")
def _unselect(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return {0: ops.batch_index_select_dim0_backward(gradient, *ctx.saved_tensors, *ctx.rest)}


@differentiate(_keep_selection, "batch_index_select_dim0_backward")
def _select(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return {0: ops.batch_index_select_dim0(gradient, *ctx.saved_tensors, *ctx.rest)}


@fake("jagged_index_select")
def _selected_segments(
    values: Tensor, lengths: Tensor, indices: Tensor, size: int | None = None
) -> list[Tensor]:
    return [with_rows(values, known_or_dynamic(size)), lengths.new_empty(indices.shape)]


def _keep_segments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    values, lengths, indices, _ = inputs
    ctx.save_for_backward(indices, lengths)
    ctx.rows = values.size(0)


@differentiate(_keep_segments, "jagged_index_select")
def _unselect_segments(ctx: Any, gradients: Sequence[Tensor]) -> dict[int, Any]:
    return {0: ops.permute_sparse_data_backward(gradients[0], *ctx.saved_tensors, ctx.rows)}


@fake("reorder_batched_ad_lengths")
def _reordered_lengths(
    lengths: Tensor, requests: Tensor, ads: int, broadcast: bool = False, room: int = 0
) -> Tensor:
    if not broadcast and room <= 0:
        return lengths.new_empty(lengths.shape)
    bags = requests.numel() - 1 if broadcast else ads
    return lengths.new_empty(lengths.numel() // bags * (room if room > 0 else ads) if bags else 0)


@fake("reorder_batched_ad_indices")
def _reordered_ids(offsets: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    is_broadcast = len(rest) > 4 and rest[3]
    return ids.new_empty(rest[4] if is_broadcast else ids.shape)
