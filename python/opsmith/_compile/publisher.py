"""`opsmith.Publisher`."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsmith._compile.following import compiling
from opsmith._compile.lowered import TableArguments
from opsmith._compile.program import FilePath, load, tables_of
from opsmith._compile.recipe import Design, Recipe, tables_with_rows
from opsmith._compile.samples import Sample
from opsmith._compile.settings import Settings
from opsmith._compile.stand_ins import ModelTables
from opsmith._ops.library import ops
from opsmith._quantize.request import Override, Request
from opsmith._tables.formats import Spec, spec_of
from opsmith._tables.source import Source, tensor_of
from opsmith._tables.stream import NO_IDS, Block, Seen, Stream
from opsmith._weights.layout import Activations
from opsmith.formats import Block as Group


class Published(NamedTuple):
    """What a file of a `Publisher` holds."""

    delta: int
    """Its number, which is 0 for a base."""
    rows: int
    evicted: int


class _Chain(NamedTuple):
    """The files so far."""

    revision: list[int]
    tables: list[Spec]
    interface: list[str]
    base: str


class Publisher:
    """Saves a model that is being trained as a program, and then keeps its servers fresh.

    It takes the arguments of `opsmith.compile`, and traces the model in eval mode. `model` may be
    sharded, by TorchRec or as a `DynamicEmbedding`: all its ranks then make a publisher and call
    its methods together, and the first writes the files. Call them between training steps.

    It keeps eight bytes for each row that this rank holds, or sixteen for a raw id.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any] | Tensor,
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        weights: str = "float32",
        activations: Activations = None,
        calibration: Iterable[Sample] | None = None,
        tables: str | Mapping[str, str] | None = None,
        group_size: int | Group | None = None,
        offsets: bool | None = None,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, Override] | None = None,
        without: str | Collection[str] = (),
    ) -> None:
        calibrated = calibration is not None
        request = Request(weights, activations, group_size, offsets, skip, overrides, calibrated)
        given: Any = args
        self._recipe = recipe = Recipe(
            model, given, kwargs or {}, dynamic_shapes, request, tables, without, is_published=True
        )
        self._traced: tuple[Settings, Design] | None = None
        self._example = recipe.args, recipe.kwargs
        self._ranges: str | None = None
        self._chain: _Chain | None = None
        self._seen: Seen = {}
        self._served: Tensor | None = None
        """After `resume`, the program that servers have, which the next delta is compared with."""
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        with self._evaluating():
            design = self._design(found := ModelTables(recipe.model))
            if calibration is not None:
                rows = tables_with_rows(design, found)
                self._ranges = recipe.calibrate(design, found, rows, calibration, lambda _: None)
        self._names = design.lowered.parts[0].tables

    def save(self, path: FilePath) -> Published:
        """Writes the whole program, as the base of a new chain of deltas. The rows pass through a
        few megabytes at a time. If it fails, `path` is left as it was."""
        return self._publish(path, None)

    def save_delta(self, path: FilePath) -> Published:
        """Writes the rows that have changed, come or gone since the last file, in the base's
        formats, and all the dense weights. If it fails, the next delta includes its changes."""
        if self._chain is None:
            raise RuntimeError("a delta needs a base: call save or resume first")
        return self._publish(path, self._chain)

    def resume(self, base: FilePath, deltas: Iterable[FilePath] = ()) -> None:
        """Goes on with an earlier trainer's chain, so that its servers need not restart. The next
        delta holds whatever differs between the model and these files, which the first rank reads.
        """
        served: list[Tensor] = []

        def read() -> _Chain:
            program = load(base, tables="mapped")
            for delta in deltas:
                program.apply_delta(delta)
            served.extend(program._handles)
            revision, specs = ops._program_revision(served[0]), tables_of(served[0])
            chain = _Chain(revision, specs, _interface_of(served[0]), os.path.realpath(base))
            self._dense_part(found, stream.sources, chain)
            return chain

        stream = Stream(self._sources(found := ModelTables(self._recipe.model)))
        self._chain = stream.ranks.led_by(read)
        self._seen, self._served = {}, next(iter(served), None)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Every file is made in eval mode, and with the autocast that the publisher was made in."""
        modes = {module: module.training for module in self._recipe.model.modules()}
        try:
            with compiling, torch.autocast("cpu", *self._autocast):
                self._recipe.model.eval()
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _sources(self, found: ModelTables) -> list[Source]:
        by_name = {source.name: source for source in found.sources}
        if missing := [name for name in self._names if name not in by_name]:
            raise ValueError(f"the model no longer has the tables {missing}; make a new Publisher")
        return [by_name[name] for name in self._names]

    def _design(self, found: ModelTables) -> Design:
        """Tracing takes seconds, so it is repeated only if it could come out otherwise."""
        if self._traced is None or not self._traced[0].still_hold(found):
            design = self._recipe.design(found, lambda _: None)
            design.lowered.check_can_be_saved()
            self._traced = Settings(self._recipe.model, found, self._example), design
        design = self._traced[1]
        design.ranges = self._ranges or self._recipe.own_ranges()
        return design

    def _publish(self, path: FilePath, chain: _Chain | None) -> Published:
        found = ModelTables(self._recipe.model)
        stream = Stream(self._sources(found), self._seen if chain else {})
        self._chain, published = stream.ranks.led_by(
            lambda: self._write(path, found, stream, chain)
        )
        self._seen, self._served = stream.seen, None
        return published

    def _dense_part(
        self, found: ModelTables, sources: Sequence[Source], chain: _Chain | None
    ) -> tuple[Tensor, list[Spec]]:
        """A program without its tables' rows, and those tables. Both suit the chain's servers."""
        with self._evaluating():
            design = self._design(found)
            if design.lowered.parts[0].tables != self._names:
                raise ValueError("the model now reads other tables; make a new Publisher")
            if chain is None:
                specs = [spec_of(source, design.row_types[source.name]) for source in sources]
            else:
                _check_same_tables(sources, specs := chain.tables)
            declared = {spec["name"]: TableArguments(spec) for spec in specs}
            (dense,) = self._recipe.handles(design, found, declared)
        if chain is not None and (own := _interface_of(dense)) != chain.interface:
            raise ValueError(
                "the model's arguments or results differ from the base's, so servers would refuse "
                f"its deltas; save a new base. It has {own[1:]}, and the base {chain.interface[1:]}"
            )
        return dense, specs

    def _write(
        self, path: FilePath, found: ModelTables, stream: Stream, chain: _Chain | None
    ) -> tuple[_Chain, Published]:
        base = chain.base if chain else os.path.realpath(path)
        if chain and os.path.realpath(path) == base:
            raise ValueError(f"{base} is the base, which a delta must not replace")
        dense, specs = self._dense_part(found, stream.sources, chain)
        changes = [stream.survey(table) for table in range(len(specs))]
        if chain is not None and self._served is not None:
            changes = [
                _unlike_served(self._served, stream, table, specs[table], blocks)
                for table, (blocks, _) in enumerate(changes)
            ]
        counts = [sum(len(block.ids) for block in blocks) for blocks, _ in changes]
        evicted = [gone for _, gone in changes]
        follows = chain.revision if chain else []
        writer = ops._begin_file(dense, os.fsencode(path), counts, evicted, follows)
        for table, (spec, (blocks, _)) in enumerate(zip(specs, changes, strict=True)):
            # The writer refuses what lies beyond an automatic range, so it must see the floats.
            row_type = None if spec["automatic_range"] else spec["type"]
            for ids, rows in stream.rows(table, blocks, row_type):
                listed = tensor_of(ids) if chain or spec["keyed"] else None
                ops._add_to_file(writer, table, rows, listed)
        revision = ops._finish_file(writer)
        return _Chain(revision, specs, _interface_of(dense), base), Published(
            revision[1], sum(counts), sum(map(len, evicted))
        )


def _interface_of(program: Tensor) -> list[str]:
    """Its signature, and then the type of each input and output."""
    notes, _, _, types = ops._program_interface(program)
    return [notes, *types]


def _check_same_tables(sources: Sequence[Source], specs: Sequence[Spec]) -> None:
    ours = [(s.name, s.width, s.id_count, s.keyed) for s in sources]
    theirs = [(t["name"], t["width"], t["id_count"], t["keyed"]) for t in specs]
    if ours != theirs:
        raise ValueError(
            f"the model's tables are {[each[:3] for each in ours]}, by name, width and ids, but "
            f"the base has {[each[:3] for each in theirs]}"
        )
    for source, spec in zip(sources, specs, strict=True):
        if source.has_codes and source.own_type != spec["type"]:
            raise ValueError(
                f"table {source.name!r} is {source.own_type}, but the base has {spec['type']}"
            )


def _unlike_served(
    served: Tensor, stream: Stream, table: int, spec: Spec, blocks: Sequence[Block]
) -> tuple[list[Block], Tensor]:
    """The rows that differ from the served ones, and the served ids that have gone."""
    known = ops._served_ids(served, table) if spec["keyed"] else NO_IDS
    changed, gone = [], known
    for block in blocks:
        differ = [NO_IDS]
        for ids, rows in stream.rows(table, [block], spec["type"]):
            ids = tensor_of(ids)
            differ.append(ids[(ops._served_rows(served, table, ids, rows.size(1)) != rows).any(1)])
        if spec["keyed"]:
            own = tensor_of(block.ids)
            differ.append(own[~torch.isin(own, known)])
            gone = gone[~torch.isin(gone, own)]
        changed.append(Block(torch.cat(differ).unique(), block.shards))
    return changed, gone
