"""The steps from a model to a program, which `compile` and `Publisher` share."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from torch import Tensor, nn

from opsmith import _torch_private as private
from opsmith._accelerate import as_written
from opsmith._compile import keyed, partition, tracing
from opsmith._compile.following import Traces, text_of
from opsmith._compile.lowered import NO_RANGES, Lowered, TableArguments
from opsmith._compile.samples import Calibrator, Sample, calls_of
from opsmith._compile.signature import dataclasses_as_containers
from opsmith._compile.stand_ins import ModelTables, unwrapped
from opsmith._compile.traced import Traced, tensors_of
from opsmith._quantize.calibrated import CalibratedForward
from opsmith._quantize.plan import decide
from opsmith._quantize.request import Request
from opsmith._tables.formats import RowTypes, spec_of, wanted_types
from opsmith._tables.source import Source
from opsmith._tables.stream import Stream, naming
from opsmith._weights.layout import Layout

Stage = Callable[[str], None]

_JAGGED = ("opsmith.jagged_", "opsmith.hstu_", "fbgemm.jagged_")
"""How the names begin of the operators that make a model a recommender."""


@dataclass
class Design:
    """A program but for the values of its weights."""

    lowered: Lowered
    ranges: str
    row_types: dict[str, str]
    """Of each table that it reads, by name."""
    formats: dict[str, Layout]
    plain_tables: dict[str, str]


@dataclass
class Recipe:
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any
    request: Request
    tables: RowTypes
    without: Collection[str]
    is_published: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"compile takes a torch.nn.Module, got {type(self.model).__name__}")
        if isinstance(self.args, Tensor) or keyed.is_keyed(self.args) or is_dataclass(self.args):
            self.args = (self.args,)
        if not isinstance(self.args, tuple | list):
            raise TypeError(
                f"args must be a tuple, got {type(self.args).__name__}; kwargs takes a dictionary"
            )
        self.model = unwrapped(self.model)
        self.without = [self.without] if isinstance(self.without, str) else self.without

    def tensors(self, found: ModelTables) -> dict[str, Tensor]:
        with found.standing_in(self.model) as model:
            return tensors_of(model)

    def design(self, found: ModelTables, stage: Stage) -> Design:
        wanted = wanted_types(found.sources, self.tables)
        with found.standing_in(self.model) as model, as_written(model):
            formats = _formats_of(model, self.request)
        stage("tracing the model")
        traced, is_recommender = self._trace(found, self.args, self.kwargs, self.dynamic_shapes)
        stage("lowering its operators")
        named = self.tables if isinstance(self.tables, Mapping) else wanted if self.tables else ()
        plain_tables = {
            name: source.name
            for name, source in found.plain.items()
            if source.name in named or is_recommender or self.is_published
        }
        lowered = partition.lower(traced, self.tensors(found), formats, plain_tables)
        example = lowered.signature.flatten(self.args, self.kwargs)
        if is_recommender and not lowered.parts[0].accepts(example):
            raise ValueError(
                "the model takes another path for this example than for larger ones, as squeeze() "
                "does at a batch of 1. Give squeeze its axis, or compile with a larger batch"
            )
        if "aten.native_dropout.default" in lowered.fallbacks and self.model.training:
            warnings.warn("the model is in training mode, so its program has dropout", stacklevel=3)
        row_types = {name: wanted[name] for part in lowered.parts for name in part.tables}
        return Design(lowered, self.own_ranges(), row_types, formats, plain_tables)

    def own_ranges(self) -> str:
        """Those of a model that `quantize_` has calibrated."""
        forward = vars(self.model).get("forward")
        return text_of(forward.ranges()) if isinstance(forward, CalibratedForward) else NO_RANGES

    def _trace(
        self, found: ModelTables, args: Any, kwargs: Any, dynamic_shapes: Any
    ) -> tuple[Traced, bool]:
        """Also says whether the model is a recommender."""

        def traced(tracer: Callable[..., Traced]) -> Traced:
            if isinstance(forward := vars(model).get("forward"), CalibratedForward):
                result: Traced = forward.trace(tracer, args, kwargs, dynamic_shapes)
                return result
            return tracer(model, args, kwargs, dynamic_shapes)

        has_bags = any(isinstance(module, nn.EmbeddingBag) for _, module in found.others)
        has_tables = found.holders or (has_bags and (self.tables or self.is_published))
        with (
            found.standing_in(self.model) as model,
            as_written(model),
            dataclasses_as_containers(call := (args, kwargs)),
        ):
            if not (
                has_tables or any(map(keyed.is_keyed, private.tree_leaves(call, keyed.is_keyed)))
            ):
                first = traced(tracing.trace)
                nodes = first.module.graph.nodes
                if not any(str(node.target).startswith(_JAGGED) for node in nodes):
                    return first, False
            return traced(tracing.trace_for_any_batch), True

    def calibrate(
        self,
        design: Design,
        found: ModelTables,
        tables: Mapping[str, TableArguments],
        samples: Iterable[Sample],
        stage: Stage,
    ) -> str:
        """Returns the ranges."""
        lowered, tensors = design.lowered, self.tensors(found) | design.lowered.constants
        calibrator, traces = Calibrator(tensors, self.without, tables), Traces()
        traces.add(lowered)
        for number, sample in enumerate(calls_of(samples)):
            stage(f"calibrating on sample {number + 1}")
            try:
                inputs = lowered.signature.flatten(*sample)
            except (TypeError, ValueError) as error:
                raise type(error)(f"calibration sample {number}: {error}") from None
            # Ranges go by the names of nodes, so a sample may have shapes of its own.
            if known := traces.find(*sample):
                suited = known[0]
            else:
                traced, _ = self._trace(found, *lowered.signature.unflatten(inputs), None)
                suited = partition.lower(traced, tensors, design.formats, design.plain_tables)
                traces.add(suited)
            calibrator.add(suited, inputs)
        return calibrator.ranges()

    def handles(
        self, design: Design, found: ModelTables, tables: Mapping[str, TableArguments]
    ) -> list[Tensor]:
        tensors = self.tensors(found) | design.lowered.constants
        return [
            part.compile(
                [tensors[n] for n in part.tensors], design.ranges, self.without, False, tables
            )
            for part in design.lowered.parts
        ]


def tables_with_rows(design: Design, found: ModelTables) -> dict[str, TableArguments]:
    return {
        source.name: _with_rows(source, design.row_types[source.name])
        for source in found.sources
        if source.name in design.row_types
    }


def _with_rows(source: Source, row_type: str) -> TableArguments:
    if source.group is not None:
        raise ValueError(
            f"table {source.name!r} is sharded, so no rank has all of it to compile or calibrate "
            "with. opsmith.Publisher saves such a model from all its ranks together"
        )
    spec = spec_of(source, row_type)
    with naming(source):
        (shard,) = source.shards()
    if shard.is_tensor:
        return TableArguments(spec, shard.read(shard.ids))
    return TableArguments(spec, *Stream([source]).whole(0, spec["type"]))


def _formats_of(model: nn.Module, request: Request) -> dict[str, Layout]:
    """By the name of each parameter that a weight is made from."""
    if request == Request("float32"):
        return {}
    formats: dict[str, Layout] = {}
    for decision in decide(model, request):
        if decision.layout is None:
            continue
        for name in (name for site in decision.sites for name in site.names):
            layer, _, attribute = name.rpartition(".")
            derived = f"{layer}.parametrizations.{attribute}.original".lstrip(".")
            sources = (name, f"{name}_orig", f"{name}_v", derived, f"{derived}0", f"{derived}1")
            formats |= dict.fromkeys(sources, decision.layout)
    return formats
