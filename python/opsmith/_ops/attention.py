"""Fake kernels of the paged cache's operators."""

from typing import Any

from torch import Tensor

from opsmith._ops.library import (
    fake,
    returns_nothing,
)

returns_nothing("copy_blocks", "block_copy", "write_kv_cache")


@fake("paged_attention")
def _attended(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.size(3)))
