"""Fake kernels and derivatives of the scans, the index operators, bucketing and deduplication."""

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
    ops,
    push_forward,
)

gives_integers(
    "offsets_range",
    "invert_permute",
    "expand_into_jagged_permute",
    "get_unique_indices",
    "get_unique_indices_with_inverse",
    "pruned_array_lookup",
    "pruned_array_lookup_from_row_idx",
    "pruned_hashmap_lookup",
    "linearize_cache_indices",
    "linearize_cache_indices_from_row_idx",
)
push_forward(
    "asynchronous_complete_cumsum",
    "asynchronous_inclusive_cumsum",
    "asynchronous_exclusive_cumsum",
    "segment_sum_csr",
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
)(apply_to_tangents)


@fake("asynchronous_inclusive_cumsum", "asynchronous_exclusive_cumsum", "invert_permute")
def _same_shape(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@fake("asynchronous_complete_cumsum")
def _complete_cumsum(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], values.size(-1) + 1))


@fake("segment_sum_csr")
def _segment_sum(batch_size: int, segments: Tensor, values: Tensor) -> Tensor:
    return values.new_empty(segments.numel() - 1)


@fake("offsets_range")
def _offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    return offsets.new_empty(range_size)


@fake("expand_into_jagged_permute")
def _expand(permute: Tensor, input_offset: Tensor, output_offset: Tensor, size: int) -> Tensor:
    return input_offset.new_empty(size)


@fake("block_bucketize_sparse_features")
def _bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    return (
        lengths.new_empty(my_size * lengths.numel()),
        _same_shape(indices),
        None if weights is None else _same_shape(weights),
        _same_shape(indices) if bucketize_pos else None,
        indices.new_empty(indices.numel()) if sequence else None,
    )


@fake("block_bucketize_sparse_features_inference")
def _bucketize_for_inference(*arguments: Any) -> tuple[Tensor | None, ...]:
    return_bucket_mapping = len(arguments) > 10 and arguments[10]
    ranks = _same_shape(arguments[1].flatten()) if return_bucket_mapping else None
    return (*_bucketize(*arguments), ranks)


@fake("get_unique_indices_with_inverse")
def _unique_with_inverse(
    ids: Tensor, max_indices: int, compute_count: bool, compute_inverse: bool = False
) -> tuple[Tensor | None, ...]:
    counts, order = (
        ids.new_empty(ids.shape, dtype=torch.int32) if wanted else None
        for wanted in (compute_count, compute_inverse)
    )
    return _same_shape(ids), ids.new_empty(1, dtype=torch.int32), counts, order


@fake("get_unique_indices")
def _unique(ids: Tensor, max_indices: int, compute_count: bool) -> tuple[Tensor | None, ...]:
    return _unique_with_inverse(ids, max_indices, compute_count)[:3]


def _keep_bounds(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.batch_size, segments, values = inputs
    ctx.save_for_backward(segments)
    ctx.shape = values.shape


@differentiate(_keep_bounds, "segment_sum_csr")
def _spread(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    bounds = ctx.saved_tensors[0].flatten().long() * ctx.batch_size
    positions = torch.arange(math.prod(ctx.shape), device=bounds.device)
    # The zeros are for the values before the first segment and after the last.
    padded = torch.nn.functional.pad(gradient, (1, 1))
    return {2: padded[torch.searchsorted(bounds, positions, right=True)].view(ctx.shape)}


def _keep_destinations(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
    destinations = output[4]
    if destinations is None:
        lengths, indices, _, _, block_sizes, my_size, _, *rest = inputs
        # Only the inference form has a sixth result, and takes one more argument.
        bucketize = (
            ops.block_bucketize_sparse_features_inference
            if len(output) == 6
            else ops.block_bucketize_sparse_features
        )
        destinations = bucketize(lengths, indices, False, True, block_sizes, my_size, None, *rest)[
            4
        ]
    ctx.save_for_backward(destinations)


@differentiate(
    _keep_destinations,
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
)
def _unbucketize(ctx: Any, *gradients: Tensor) -> dict[int, Any]:
    (destinations,), gradient = ctx.saved_tensors, gradients[2]
    rows = gradient.flatten() if gradient.numel() == destinations.numel() else gradient
    return {6: rows.index_select(0, destinations).view(gradient.shape)}
