"""Makes an evicted row start afresh in FBGEMM's training module, as TorchRec expects it to."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import ops


@contextlib.contextmanager
def patched(module_class: Any) -> Iterator[Callable[[], None]]:
    """Gives a function that also mends TorchRec, if that has been imported, which is slow."""
    with contextlib.ExitStack() as undo:

        def wrap(owner: Any, name: str, replacement: Callable[..., None]) -> None:
            stock = getattr(owner, name)
            if getattr(stock, "replacement", None) is replacement:
                return

            @functools.wraps(stock)
            def method(self: Any, *arguments: Any, **keywords: Any) -> None:
                replacement(self, stock, *arguments, **keywords)

            vars(method)["replacement"] = replacement
            setattr(owner, name, method)
            undo.callback(setattr, owner, name, stock)

        def mend_torchrec() -> None:
            if sharded := sys.modules.get("torchrec.distributed.mc_embedding_modules"):
                wrap(sharded.BaseShardedManagedCollisionEmbeddingCollection, "_evict", _evict)

        wrap(module_class, "reset_embedding_weight_momentum", _reset_rows)
        mend_torchrec()
        yield mend_torchrec


def _reset_rows(
    module: Any,
    stock: Callable[..., None],
    pruned_indices: Tensor,
    pruned_indices_offsets: Tensor,
    logical_table_ids: Tensor,
    buffer_ids: Tensor,
) -> None:
    """The module's own method gives the operator only its device buffers, which are empty here.
    It also leaves every optimizer but row-wise Adagrad with the evicted id's state."""
    lists = (pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids)
    if not module.use_cpu or module.optimizer.name == "NONE":
        stock(module, *lists)
        return
    states = module.split_optimizer_states()
    if module.optimizer.name == "EXACT_ROWWISE_ADAGRAD":
        weights, sums = (
            [getattr(module, f"{name}_{part}") for part in ("host", "uvm", "placements", "offsets")]
            for name in ("weights", "momentum1")
        )
        cache = module.lxu_cache_weights
        with torch.no_grad():
            ops.reset_weight_momentum(
                *weights[:2], cache, *weights[2:], *sums, module.D_offsets, *lists, cache, cache, 0
            )
        states = [others for _, *others in states]
    bounds = pruned_indices_offsets.tolist()
    for feature, number in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
        rows = pruned_indices[bounds[number] : bounds[number + 1]].long()
        for state in states[module.feature_table_map[feature]] if states else ():
            state.index_fill_(0, rows, 0)


def _evict(collection: Any, stock: Callable[..., None], evictions: dict[str, Any]) -> None:
    """TorchRec names a table by its number, where FBGEMM reads a feature's. After a table with two
    features, the rows of the wrong table would be cleared."""
    if all(rows is None for rows in evictions.values()):
        return
    by_number = collection._table_to_tbe_and_index
    collection._table_to_tbe_and_index = {
        table.name: (
            group._emb_module,
            by_number[table.name][1].new_tensor(
                [group._emb_module.feature_table_map.index(number)]
            ),
        )
        for lookup in collection._embedding_module._lookups
        for group in lookup._emb_modules
        for number, table in enumerate(group._config.embedding_tables)
    }
    try:
        stock(collection, evictions)
    finally:
        collection._table_to_tbe_and_index = by_number
