"""Fake kernels of the collectives."""

from typing import Any

from torch import Tensor

from opsmith._ops.library import returns_nothing, without_gradient

returns_nothing(
    "_all_reduce",
    "_reduce_scatter",
    "_all_gather",
    "_broadcast",
    "_exchange",
    "_all_to_all",
    "_barrier",
    "_matmul_all_reduce",
    "_compress_partial",
    "_sum_compressed",
    "_expand_sum",
)


@without_gradient("_layer_all_reduce")
def _summed(handle: Tensor, x: Tensor, packed: Tensor, out_features: int, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=rest[-1] or x.dtype)
