"""What each of opsmith's modules of tables looks up."""

import functools
import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from opsmith import _fused
from opsmith._ops.library import ops
from opsmith._tables.source import (
    Feature,
    Ids,
    Lookups,
    Shard,
    Source,
    as_rows,
    float_type_of,
    tensor_of,
)
from opsmith.nn import (
    DiskEmbedding,
    DynamicEmbedding,
    QuantizedTable,
    QuantizedTableBatchedEmbedding,
    TableBatchedEmbedding,
)


def lookups_of(module: nn.Module, *, as_inherited: bool = False) -> Lookups | None:
    """None for any other module. That includes a subclass with a `forward` of its own, unless it is
    to be taken `as_inherited`."""
    describers: dict[type, Any] = _DESCRIBERS
    if "torchrec" in sys.modules:
        describers = describers | import_module("opsmith._tables.torchrec").DESCRIBERS
    kind: Any = next((kind for kind in type(module).__mro__ if kind in describers), None)
    if kind is None or not (as_inherited or type(module).forward is kind.forward):
        return None
    found: Lookups | None = describers[kind](module)
    return found


def _batched(module: Any, tables: dict[str, Source], **more: Any) -> Lookups:
    features = [Feature(tables[name], module.pooling) for name in module.features]
    return Lookups(
        "batched", features, list(tables.values()), output_dtype=module.output_dtype, **more
    )


def trained_sources(module: TableBatchedEmbedding) -> dict[str, Source]:
    tables = {name: Source.of_weight(name, weight) for name, weight in module.weights.items()}
    if module.optimizer is None or module.optimizer._global_decay_bound() is None:
        return tables

    def decayed(name: str) -> Source:
        def read(ids: Ids) -> Tensor:
            return module._rows_as_read(name, tensor_of(ids)).cpu()

        stored = tables[name]
        shard = Shard(range(stored.id_count or 0), stored.width, read)
        return Source(name, stored.width, stored.id_count, "float32", lambda: [shard])

    return {name: decayed(name) for name in tables}


def _trained(module: Any) -> Lookups:
    mode, tables = module._options.bounds_check, trained_sources(module)
    lookups = _batched(
        module, tables, bounds_check=mode, has_pruned_id=mode != "fatal", holders=list(tables)
    )
    for feature in lookups.features:
        feature.padding_id = module._modules[feature.table.name].padding_idx
    return lookups


def _quantized_shards(table: QuantizedTable) -> list[Shard]:
    table._check_mapped_file()
    stored = Shard.of(as_rows(table.weight, table.row_type, table.width), width=table.width)
    if table.remapping is None:
        return [stored]
    ids, rows = table._ids_and_rows()

    def read(wanted: Ids) -> Tensor:
        return stored.read(rows[torch.searchsorted(ids, tensor_of(wanted))])

    return [Shard(ids, table.width, read)]


def _quantized(module: Any) -> Lookups:
    tables = {
        name: Source(
            name,
            table.width,
            table._id_count(),
            table.row_type,
            functools.partial(_quantized_shards, table),
            keyed=table.remapping is not None,
        )
        for name, table in module.tables.items()
    }
    return _batched(module, tables, bounds_check=module._options.bounds_check, has_pruned_id=True)


def _on_disk(module: Any) -> Lookups:
    lookups = _quantized(module._mapped())
    lookups.bounds_check, lookups.output_dtype = module.bounds_check, module.output_dtype
    return lookups


def _dynamic_shards(module: Any, number: int, width: int) -> list[Shard]:
    step = module._next_step()
    step = step._replace(options=step.options._replace(pooling="none", feature_tables=[number]))
    dtype = module._dtype if step.global_decay is None else torch.float32

    def read(ids: Ids) -> Tensor:
        bag = torch.tensor([0, len(ids)], device="cpu")
        rows: Tensor = step.find(_fused.Batch(tensor_of(ids), bag, None, ()), dtype)[0]
        return rows

    return [Shard(ops._dynamic_ids(module._handle, number).sort().values, width, read)]


def _dynamic(module: Any) -> Lookups:
    decays = module.optimizer is not None and module.optimizer._global_decay_bound() is not None
    tables = {
        name: Source(
            name,
            table.limits.width,
            None,
            "float32" if decays else float_type_of(module._dtype),
            functools.partial(_dynamic_shards, module, number, table.limits.width),
            keyed=True,
            group=None if module._shards is None else module._shards.group,
        )
        for number, (name, table) in enumerate(module._tables.items())
    }
    return _batched(module, tables)


_DESCRIBERS: dict[type, Any] = {
    TableBatchedEmbedding: _trained,
    QuantizedTableBatchedEmbedding: _quantized,
    DiskEmbedding: _on_disk,
    DynamicEmbedding: _dynamic,
}
