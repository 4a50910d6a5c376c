"""Chooses the row type of each table."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opsmith._ops.library import ops
from opsmith._tables.source import Source
from opsmith._tables.stream import naming

RowTypes = str | Mapping[str, str] | None
Spec = dict[str, Any]
"""The fields of the core's `Table`."""


def wanted_types(sources: Sequence[Source], asked: RowTypes) -> dict[str, str]:
    """By name. A table that has codes keeps them, and one that is not named loses nothing."""
    names = [source.name for source in sources]
    types = asked if isinstance(asked, Mapping) else dict.fromkeys(names, asked) if asked else {}
    if unknown := sorted(types.keys() - names):
        raise ValueError(f"tables names {unknown}, but the model's tables are {names}")
    for row_type in {asked} if isinstance(asked, str) else set(types.values()):
        try:
            ops._format_record(row_type, 1)
        except RuntimeError as error:
            raise ValueError(f"tables: {str(error).removeprefix('opsmith: ')}") from None
    return {s.name: s.own_type if s.has_codes else types.get(s.name, s.own_type) for s in sources}


def all_floats(source: Source, purpose: str) -> tuple[Any, Tensor]:
    """A table's ids, and all its rows at once."""
    if source.group is not None:
        raise ValueError(f"{purpose} needs all its rows at once, and it is sharded")
    (shard,) = source.shards()
    return shard.ids, shard.read(shard.ids)


def spec_of(source: Source, row_type: str) -> Spec:
    """It reads the rows to choose the range of "fp8"."""
    automatic = row_type == "fp8"
    if automatic:
        with naming(source):
            purpose = "unlike a type such as 'fp8_e4b12', choosing the range of 'fp8'"
            row_type = ops._choose_fp8_type(all_floats(source, purpose)[1], None)
    return {
        "name": source.name,
        "width": source.width,
        "type": row_type,
        "id_count": source.id_count,
        "keyed": source.keyed,
        "automatic_range": automatic,
    }
