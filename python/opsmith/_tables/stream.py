"""Brings tables' rows to the first rank a few megabytes at a time: all of them, or those that have
changed.

A change is found by a hash of each row, and not by watching the trainer. So it makes no difference
what wrote the row: an optimizer of ours or of FBGEMM's, a checkpoint, or an edit by hand.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith import _memory
from opsmith._ops.library import ops
from opsmith._ops.serving import bytes_per_row
from opsmith._tables.ranks import Ranks
from opsmith._tables.source import Ids, Shard, Source, chunks_of, tensor_of

NO_IDS = torch.empty(0, dtype=torch.int64, device="cpu")


class _Hashes(NamedTuple):
    ids: Ids
    values: Tensor


Seen = dict[tuple[int, Any, int], _Hashes]
"""What a rank's shards held, by their tables, their ranges of rows and their first columns."""


class _Piece(NamedTuple):
    """What the first rank is told of a shard."""

    rows: range | None
    """None if the table is keyed."""
    first_column: int
    width: int
    wanted: Ids
    evicted: Tensor


@dataclass
class Block:
    """Some ids of a table, and the shards that have their columns, each as (rank, number)."""

    ids: Ids
    shards: list[tuple[int, int]]


@contextlib.contextmanager
def naming(source: Source, ids: Ids | None = None) -> Iterator[None]:
    """Names the table in an error, and the row too if the error is about the rows of `ids`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        text = str(error)
        if ids is not None:
            text = re.sub(
                r"values\[(\d+), \d+\]", lambda m: f"a weight of id {int(ids[int(m[1])])}", text
            )
        raise ValueError(f"table {source.name!r}: {text}") from None


def encoded(rows: Tensor, row_type: str) -> Tensor:
    return rows if rows.dtype == torch.uint8 else ops.quantize_rows(rows, row_type)


class _OwnShards:
    """The first rank calls these methods on every rank."""

    def __init__(self, sources: Sequence[Source], earlier: Seen | None) -> None:
        self._sources, self._earlier = sources, earlier
        self._shards: dict[int, Sequence[Shard]] = {}
        self.seen: Seen = {}

    def shards(self, table: int) -> Sequence[Shard]:
        if table not in self._shards:
            self._shards[table] = self._sources[table].shards()
        return self._shards[table]

    def pieces(self, table: int) -> list[_Piece]:
        found = []
        for shard in self.shards(table):
            rows = shard.ids if isinstance(shard.ids, range) else None
            wanted, evicted = shard.ids, NO_IDS
            if self._earlier is not None:
                place = (table, rows, shard.first_column)
                now = self.seen[place] = _hashes_of(shard)
                if place in self._earlier:
                    wanted, evicted = _differences(self._earlier[place], now)
            found.append(_Piece(rows, shard.first_column, shard.width, wanted, evicted))
        return found

    def read(self, table: int, number: int, ids: Ids, row_type: str | None) -> Tensor:
        rows: Tensor = _own_storage(_read(self.shards(table)[number], ids, row_type))
        return rows


def _read(shard: Shard, ids: Ids, row_type: str | None) -> Tensor:
    rows = shard.read(ids)
    return rows if row_type is None else encoded(rows, row_type)


def _own_storage(x: Any) -> Any:
    """A pickle of a view holds all of its storage."""
    is_view = isinstance(x, Tensor) and x.untyped_storage().nbytes() > x.nbytes
    return x.clone(memory_format=torch.contiguous_format) if is_view else x


def _hashes_of(shard: Shard) -> _Hashes:
    parts = [shard.ids] if shard.is_tensor else chunks_of(shard.ids, shard.width)
    hashes = [ops._hash_rows(shard.read(ids)) for ids in parts]
    return _Hashes(shard.ids, hashes[0] if len(hashes) == 1 else torch.cat([NO_IDS, *hashes]))


def _differences(old: _Hashes, new: _Hashes) -> tuple[Tensor, Tensor]:
    """The ids that are changed or new, and those that have gone."""
    if isinstance(new.ids, range):
        return (old.values != new.values).nonzero()[:, 0] + new.ids.start, NO_IDS
    old_ids = tensor_of(old.ids)
    if len(old_ids) == 0:
        return new.ids, NO_IDS
    places = torch.searchsorted(old_ids, new.ids).clamp_(max=len(old_ids) - 1)
    stayed = old_ids[places] == new.ids
    gone = torch.ones_like(old_ids, dtype=torch.bool).index_fill_(0, places[stayed], False)
    return new.ids[~stayed | (old.values[places] != new.values)], old_ids[gone]


class Stream:
    """Every rank makes one, and calls `ranks.led_by`. The other methods are for that work.

    With `earlier`, it hashes the rows, and brings only those that differ from it. `seen` is then
    what to compare with the next time.
    """

    def __init__(self, sources: Sequence[Source], earlier: Seen | None = None) -> None:
        groups = {id(s.group): s.group for s in sources if s.group is not None}
        members = {tuple(torch.distributed.get_process_group_ranks(g)) for g in groups.values()}
        if len(members) > 1:
            raise ValueError(f"the tables are sharded among different ranks: {sorted(members)}")
        self.sources = sources
        self._own = _OwnShards(sources, earlier)
        self.ranks = Ranks(next(iter(groups.values()), None), self._own)

    @property
    def seen(self) -> Seen:
        return self._own.seen

    def survey(self, table: int) -> tuple[list[Block], Tensor]:
        """The rows to bring, in order, and the ids that have been evicted."""
        source = self.sources[table]
        with naming(source):
            is_shared = source.group is not None
            by_rank = (
                self.ranks.ask_all("pieces", table) if is_shared else [self._own.pieces(table)]
            )
        alike: dict[int, list[tuple[_Piece, int, int]]] = defaultdict(list)
        for rank, pieces in enumerate(by_rank):
            for number, piece in enumerate(pieces):
                alike[rank if piece.rows is None else piece.rows.start].append(
                    (piece, rank, number)
                )
        blocks, covered = [], 0
        for _, columns in sorted(alike.items()):
            columns.sort(key=lambda each: each[0].first_column)
            covered += sum(len(piece.rows or ()) * piece.width for piece, *_ in columns)
            wanted = _union([piece.wanted for piece, *_ in columns])
            blocks.append(Block(wanted, [(rank, number) for _, rank, number in columns]))
        if not source.keyed and covered != (source.id_count or 0) * source.width:
            raise ValueError(f"the ranks' shards of table {source.name!r} do not make it up")
        evicted = [piece.evicted for pieces in by_rank for piece in pieces]
        return blocks, torch.cat([NO_IDS, *evicted])

    def rows(
        self, table: int, blocks: Sequence[Block], row_type: str | None
    ) -> Iterator[tuple[Ids, Tensor]]:
        """Chunks of ids with their rows, which are encoded if there is a `row_type`."""
        source = self.sources[table]
        for block in blocks:
            for ids in chunks_of(block.ids, source.width):
                # A rank that has whole rows encodes them itself, and so sends far fewer bytes.
                own_type = row_type if len(block.shards) == 1 else None
                with naming(source, ids):
                    parts = [self._part(table, *shard, ids, own_type) for shard in block.shards]
                    rows = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
                    rows = rows if row_type is None else encoded(rows, row_type)
                yield ids, rows

    def _part(self, table: int, rank: int, number: int, ids: Ids, row_type: str | None) -> Tensor:
        if rank == 0:
            return _read(self._own.shards(table)[number], ids, row_type)
        rows: Tensor = self.ranks.ask(rank, "read", table, number, _own_storage(ids), row_type)
        return rows

    def whole(self, table: int, row_type: str) -> tuple[Tensor, Tensor | None]:
        """All of a table, encoded in new memory, and the rows' ids if it is keyed."""
        source, (blocks, _) = self.sources[table], self.survey(table)
        shape = (sum(len(block.ids) for block in blocks), bytes_per_row(row_type, source.width))
        all_rows, done = _memory.empty(shape, torch.uint8, "cpu"), 0
        for ids, rows in self.rows(table, blocks, row_type):
            all_rows[done : done + len(ids)] = rows
            done += len(ids)
        if not source.keyed:
            return all_rows, None
        return all_rows, torch.cat([NO_IDS, *(tensor_of(block.ids) for block in blocks)])


def _union(lists: Sequence[Ids]) -> Ids:
    """Of the ids that shards of the same rows want. A range is all of those rows."""
    whole = next((ids for ids in lists if isinstance(ids, range)), None)
    if whole is not None or len(lists) == 1:
        return lists[0] if whole is None else whole
    ids: Tensor = torch.cat([tensor_of(each) for each in lists]).unique()
    return ids
