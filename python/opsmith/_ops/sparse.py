"""Fake kernels of the scans, the index operators, bucketing and deduplication."""

from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import apply_to_tangents, fake, gives_integers, push_forward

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
)(apply_to_tangents)


@fake("asynchronous_inclusive_cumsum", "asynchronous_exclusive_cumsum", "invert_permute")
def _same_shape(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@fake("asynchronous_complete_cumsum")
def _complete_cumsum(values: Tensor) -> Tensor:
    return values.new_empty((*values.shape[:-1], values.size(-1) + 1))


@fake("segment_sum_csr")
def _segment_sum(batch_size: int, segments: Tensor, values: Tensor) -> Tensor:
    return values.new_empty(segments.size(0) - 1)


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
        _same_shape(indices) if sequence else None,
    )


@fake("block_bucketize_sparse_features_inference")
def _bucketize_for_inference(*arguments: Any) -> tuple[Tensor | None, ...]:
    return_bucket_mapping = len(arguments) > 10 and arguments[10]
    return (*_bucketize(*arguments), _same_shape(arguments[1]) if return_bucket_mapping else None)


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
