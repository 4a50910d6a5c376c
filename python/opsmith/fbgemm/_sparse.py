"""FBGEMM's sparse operators whose arguments or results are packed otherwise than ours."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith._torch_private import schema_of

_select_rows = direct(ops.group_index_select_dim0.default)
_unselect_rows = direct(ops.group_index_select_dim0_backward.default)
_add_dense = direct(ops.jagged_dense_elementwise_add_jagged_output.default)
_hash = direct(ops.zero_collision_hash.default)
_select_from_batch = direct(ops.batch_index_select_dim0.default)


SCHEMAS = {
    "group_index_select_dim0_gpu_impl": "(Tensor[] inputs, int group_size) -> Tensor[]",
    "group_index_select_dim0_gpu_backward": (
        "(Tensor[] inputs, SymInt[] output_shape_group) -> Tensor[]"
    ),
    "jagged_dense_elementwise_add_jagged_output": (
        "(Tensor x_values, Tensor[] x_offsets, Tensor y) -> (Tensor, Tensor[])"
    ),
    "batch_index_select_dim0_tensor": (
        "(Tensor inputs, Tensor indices, Tensor input_num_indices, Tensor input_rows, "
        "Tensor input_columns, bool permute_output_dim_0_1=False) -> Tensor"
    ),
    "regroup_keyed_tensor": str(schema_of(ops.regroup_keyed_tensor.default)),
    "zero_collision_hash": str(schema_of(ops.zero_collision_hash.default)),
}


def add_dense(
    values: Tensor, offsets: Sequence[Tensor], dense: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    if values.dtype == dense.dtype and values.shape[1:] == dense.shape[len(offsets) + 1 :]:
        return _add_dense(values, offsets, dense), offsets
    # FBGEMM's sum is PyTorch's, which promotes types and broadcasts.
    return values + ops.dense_to_jagged(dense, offsets), offsets


def batch_index_select(
    inputs: Tensor,
    indices: Tensor,
    counts: Tensor,
    rows: Tensor,
    columns: Tensor,
    interleaved: bool = False,
) -> Tensor:
    sizes = (each.tolist() for each in (counts, rows, columns))
    selected: Tensor = _select_from_batch(inputs, indices, *sizes, interleaved)
    return selected


def hash_into_slots(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """Although its schema does not say so, FBGEMM gives None where nothing can be evicted."""
    slots, evicted = _hash(*arguments)
    evicts = len(arguments) > 8 and arguments[8] is not None and not arguments[5]
    return slots, evicted if evicts else None


def group_index_select(tensors: Sequence[Tensor], groups: int) -> list[Tensor]:
    """[indices..., inputs...] to [outputs..., two tensors that only the GPU build fills]."""
    indices, inputs = tensors[:groups], tensors[groups:]
    try:
        outputs = _select_rows(inputs, indices)
    except RuntimeError as error:
        # FBGEMM calls index_select, so its callers catch what that raises.
        for rows, source in zip(indices, inputs, strict=False):
            if rows.dim() > 1:
                raise IndexError(*error.args) from None
            if (
                source.dim() > 0
                and len(source) > 0
                and ((rows < 0) | (rows >= source.size(0))).any()
            ):
                raise IndexError(f"{error}: index out of range in self") from None
        raise
    return [*outputs, *(torch.empty(0, dtype=torch.int64) for _ in range(2))]


def group_index_select_backward(tensors: Sequence[Tensor], shapes: Sequence[int]) -> list[Tensor]:
    """[gradients..., indices..., three more] and the inputs' shapes, end to end, to
    [a placeholder per index tensor..., the inputs' gradients...]."""
    groups = (len(tensors) - 3) // 2
    gradients, indices = tensors[:groups], tensors[groups : 2 * groups]
    starts = itertools.accumulate((gradient.dim() for gradient in gradients[:-1]), initial=0)
    sums = _unselect_rows(gradients, indices, [shapes[i] for i in starts])
    return [*[torch.empty(0, dtype=torch.int64)] * groups, *sums]
