"""Fake kernels of the operators that TorchRec's managed collisions and deduplication call."""

from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import fake, gives_integers, known_or_dynamic, returns_nothing

gives_integers("jagged_unique_indices")
returns_nothing("reset_weight_momentum")


@fake("jagged_unique_indices")
def _unique_bags(
    starts: Tensor, groups: Tensor, offsets: Tensor, ids: Tensor
) -> tuple[Tensor, ...]:
    return (
        offsets.new_empty(offsets.size(0) - 1),
        offsets.new_empty(offsets.shape),
        ids.new_empty(known_or_dynamic(None)),
        ids.new_empty(ids.shape, dtype=torch.int64),
    )


@fake("zero_collision_hash")
def _slots(ids: Tensor, identities: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    evicts = len(rest) > 6 and rest[6] is not None and not rest[3]
    sizes = ids.numel(), known_or_dynamic(None if evicts else 0)
    return ids.new_empty(sizes[0], dtype=torch.int64), ids.new_empty(sizes[1], dtype=torch.int64)
