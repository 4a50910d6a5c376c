"""Fake kernels of attention, and of the paged cache's operators."""

from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    fake,
    returns_nothing,
)

returns_nothing("copy_blocks", "block_copy", "write_kv_cache")


@fake("paged_attention")
def _attended(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.size(3)))


@fake("attention")
def _attended_to_sequences(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    shape = (*query.shape[:3], value.size(3))
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)


@fake("rotary_embedding")
def _rotated(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)
