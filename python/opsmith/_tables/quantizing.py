"""`QuantizedTableBatchedEmbedding.from_float`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from opsmith import _memory
from opsmith._tables.formats import all_floats
from opsmith._tables.modules import lookups_of
from opsmith._tables.source import Lookups, Source
from opsmith._tables.stream import Stream, naming
from opsmith.nn import QuantizedTable
from opsmith.nn.quantized_table import remapping_to


def served_lookups(module: torch.nn.Module) -> Lookups:
    if (lookups := lookups_of(module, as_inherited=True)) is None:
        raise TypeError(
            "from_float takes a TableBatchedEmbedding, a DynamicEmbedding or a TorchRec collection "
            f"of plain tables, got {type(module).__name__}. "
            "TableBatchedEmbedding.from_embedding_bags makes one of nn.EmbeddingBags."
        )
    if len(poolings := sorted({feature.pooling for feature in lookups.features})) > 1:
        raise ValueError(
            f"a served module has one pooling, and these tables have {poolings}. opsmith.compile "
            "takes a model that mixes them"
        )
    return lookups


def quantized_tables(
    lookups: Lookups, row_type: str | Mapping[str, str] | None, keep: Any
) -> dict[str, QuantizedTable]:
    names = [source.name for source in lookups.tables]
    types = row_type if isinstance(row_type, Mapping) else dict.fromkeys(names, row_type)
    keeps = keep if isinstance(keep, Mapping) else dict.fromkeys(names, keep)
    if set(types) != set(names) or not set(keeps) <= set(names):
        raise ValueError(
            f"the tables are {names}, but row_type names {list(types)} and keep names {list(keeps)}"
        )
    padding = {f.table: f.padding_id for f in lookups.features if f.pooling != "none"}
    pools_by_mean, tables = lookups.features[0].pooling == "mean", {}
    for source in lookups.tables:
        wanted, kept = types[source.name], keeps.get(source.name)
        with naming(source):
            if padding.get(source) is not None and pools_by_mean:
                raise ValueError(
                    "a served mean counts every id, so it cannot leave out padding_idx. Load the "
                    "state_dict into a module without padding_idx, and remove the padding from "
                    "its batches"
                )
            if source.has_codes and (wanted not in (None, source.own_type) or kept is not None):
                raise ValueError(f"it is {source.own_type} already, and keeps its codes and rows")
            wanted = source.own_type if source.has_codes else wanted or "int8"
            if source.weight is not None or kept is not None or wanted == "fp8":
                tables[source.name] = _from_all_rows(source, wanted, kept, padding.get(source))
                continue
        tables[source.name] = _from_stream(source, wanted, padding.get(source))
    return tables


def _from_all_rows(source: Source, row_type: str, keep: Any, padding: int | None) -> QuantizedTable:
    ids: Any = None
    rows = source.weight
    if rows is None:
        ids, rows = all_floats(source, "pruning it, or choosing the range of 'fp8',")
    rows = rows.detach()
    if padding is not None and rows[padding].any():
        rows = rows.clone()
        rows[padding] = 0
    if source.keyed and isinstance(keep, Tensor):
        raise ValueError("its rows have no order for `keep` to mark, so give a fraction")
    table = QuantizedTable.from_float(rows, row_type, keep)
    if source.keyed:
        kept = ids if table.remapping is None else ids[table.remapping >= 0]
        table.remapping = _remapping(source, kept)
    return table


def _from_stream(source: Source, row_type: str, padding: int | None) -> QuantizedTable:
    stream = Stream([source])
    whole: list[Any] = []

    def gather() -> torch.Size:
        whole.extend(stream.whole(0, row_type))
        return torch.Size(whole[0].shape)

    shape = stream.ranks.led_by(gather)
    if stream.ranks.size > 1:
        whole = whole or [
            _memory.empty(shape, torch.uint8, "cpu"),
            torch.empty(shape[0], dtype=torch.int64, device="cpu") if source.keyed else None,
        ]
        for array in filter(lambda x: x is not None and x.numel() > 0, whole):
            distributed.broadcast(array, group=source.group, group_src=0)
    rows, ids = whole
    if padding is not None:
        rows[padding] = 0
    return QuantizedTable(
        rows, source.width, row_type, ids if ids is None else _remapping(source, ids)
    )


def _remapping(source: Source, ids: Tensor) -> Tensor:
    if source.id_count is None:
        return QuantizedTable.hash_ids(ids)
    return remapping_to(ids, source.id_count)
