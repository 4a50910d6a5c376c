"""Lets torch.distributed.checkpoint load Adam's step counts under any sharding.

TorchRec saves `iter` once for each shard of a table, and `row_counter` once for each block of its
columns, with the copies end to end. Their sizes therefore depend on the sharding, and PyTorch loads
only into a tensor of the saved size. The copies are equal, so every shard can read the first one.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from opsmith._torch_private import tree_leaves

_plan_of_equal_sizes = default_planner.create_default_local_load_plan


@contextlib.contextmanager
def patched() -> Iterator[None]:
    planner = default_planner  # At exit, the module's own names may be gone before this ends.
    planner.create_default_local_load_plan = _plan
    try:
        yield
    finally:
        planner.create_default_local_load_plan = _plan_of_equal_sizes


def _plan(state_dict: dict[str, Any], metadata: Metadata, strict: bool = True) -> LoadPlan:
    """Plans as if the checkpoint had as many copies as the model, and then reads the first."""
    # A rank without tables has an empty optimizer state, which PyTorch would look for by name.
    state_dict = {
        key: wanted
        for key, wanted in state_dict.items()
        if key in metadata.state_dict_metadata or not _is_empty_optimizer_state(wanted)
    }
    entries, lengths = dict(metadata.state_dict_metadata), {}
    for key, wanted in state_dict.items():
        saved, length = entries.get(key), _length_of_one_copy(key, state_dict)
        if length and isinstance(saved, TensorStorageMetadata):
            copies, rest = divmod(wanted.size(0), length)
            if saved.size != wanted.size() and rest == 0 and saved.size.numel() % length == 0:
                entries[key], lengths[key] = _with_copies(saved, length, copies), length

    def from_first_copy(item: ReadItem) -> ReadItem:
        key, offset = item.storage_index.fqn, item.storage_index.offset
        if key not in lengths or offset is None:
            return item
        return dataclasses.replace(
            item, storage_index=MetadataIndex(key, [offset[0] % lengths[key]])
        )

    plan = _plan_of_equal_sizes(
        state_dict, dataclasses.replace(metadata, state_dict_metadata=entries), strict
    )
    return dataclasses.replace(plan, items=[from_first_copy(item) for item in plan.items])


def _is_empty_optimizer_state(value: Any) -> bool:
    return isinstance(value, dict) and "state" in value and not tree_leaves(value)


def _length_of_one_copy(key: str, state_dict: dict[str, Any]) -> int:
    """Zero unless the key names a step count in one of TorchRec's fused optimizers."""
    table, _, name = key.rpartition(".")
    first_moment = state_dict.get(f"{table}.momentum1")
    if not isinstance(first_moment, torch.Tensor) or name not in ("iter", "row_counter"):
        return 0
    return 1 if name == "iter" else first_moment.size(0)


def _with_copies(saved: TensorStorageMetadata, length: int, copies: int) -> TensorStorageMetadata:
    chunks = [
        ChunkStorageMetadata(
            torch.Size([copy * length + chunk.offsets[0]]),
            torch.Size([min(chunk.sizes[0], length - chunk.offsets[0])]),
        )
        for copy in range(copies)
        for chunk in saved.chunks
        if chunk.offsets[0] < length
    ]
    return dataclasses.replace(saved, size=torch.Size([copies * length]), chunks=chunks)
