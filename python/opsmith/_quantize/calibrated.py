"""The `forward` of a model that `quantize_` has calibrated, which runs as a program."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opsmith import _torch_private as private
from opsmith._compile.following import Following, Traces, compiling
from opsmith._compile.lowered import NO_RANGES, Lowered
from opsmith._compile.progress import progress
from opsmith._compile.recorded import run_recorded
from opsmith._compile.samples import Calibrator, Call
from opsmith._ops.graph import run_program
from opsmith._quantize import hooked
from opsmith._quantize.assumptions import Assumptions
from opsmith._quantize.references import preserved

RANGES = "activation_ranges"
"""The buffer that holds the ranges by name, as the bytes of their JSON."""
RELEASED_RANGES = "activation_quantizations"
"""What a checkpoint of version 0.1.0 has in its place. See `released_ranges.py`."""

_LIBRARIES = tuple(
    f"{Path(file).parents[up]}/" for file, up in ((torch.__file__, 0), (__file__, 1))
)


def _as_bytes(text: str) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


class CalibratedForward:
    """It traces the model for each call that no earlier trace covers, and compiles a trace again
    when the model's tensors have changed."""

    def __init__(self, model: nn.Module, arguments: Sequence[str]) -> None:
        earlier = vars(model).get("forward")
        self._own_forward: Any = (
            earlier._own_forward if isinstance(earlier, CalibratedForward) else earlier
        )
        self._model, self._arguments = model, list(arguments)
        self._no_ranges = _as_bytes(NO_RANGES)
        self._hooked = [m for m in model.modules() if m is not model and private.has_call_hooks(m)]
        self.forget_traces()

    def forget_traces(self) -> None:
        self._traces, self._assumptions = Traces(), Assumptions(self._model)
        self._programs: list[tuple[Following, list[str]]] = []
        self._places = [
            (f"{path}.{name}".lstrip("."), members, name)
            for path, module in self._model.named_modules(remove_duplicate=False)
            for members in private.members_of(module)
            for name in members
        ]

    def ranges(self) -> Tensor:
        ranges: Tensor = getattr(self._model, RANGES, self._no_ranges)
        return ranges

    def _tensors(self) -> dict[str, Tensor]:
        return {
            name: x for name, members, key in self._places if (x := members.get(key)) is not None
        }

    def trace(
        self, tracer: Any, args: Any, kwargs: Any, dynamic_shapes: Any, opaque_hooks: bool = False
    ) -> Any:
        """`tracer` is `tracing.trace` or `tracing.trace_for_any_batch`."""
        from opsmith._quantize import released_ranges

        # The model's own hooks run around this `forward`, so a call leaves them out of the trace.
        twin = (private.without_call_hooks if opaque_hooks else private.shallow_copy)(self._model)
        vars(twin).pop("forward", None)
        if self._own_forward is not None:
            vars(twin)["forward"] = self._own_forward
        with preserved(self._model), hooked.opaque(self._hooked if opaque_hooks else ()) as restore:
            traced = tracer(twin, args, kwargs, dynamic_shapes)
        restore(traced.module)
        if (table := getattr(self._model, RELEASED_RANGES, None)) is not None:
            released_ranges.insert(traced, self._tensors(), table)
        return traced

    def _lower(self, args: Any, kwargs: Any) -> Lowered:
        from opsmith._compile import partition, tracing

        def open_sizes(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return None
            # Tracing for images of any size can take minutes, so it waits until sizes do vary.
            axes = range(x.dim() if x.dim() < 4 or len(self._traces.all) >= 2 else 1)
            return {axis: torch.export.Dim.AUTO for axis in axes if axis == 0 or x.size(axis) > 1}

        def lower(shapes: Any) -> Lowered:
            traced = self.trace(tracing.trace, args, kwargs, shapes, opaque_hooks=True)
            return partition.lower(traced, self._tensors())

        with progress() as stage, torch.autocast("cpu", enabled=False):
            stage("tracing the calibrated model")
            shapes = tuple(private.tree_map(open_sizes, x) for x in (*args, *kwargs.values()))
            try:
                lowered = lower(shapes)
            except Exception:  # A model may need its sizes as plain numbers, in any number of ways.
                lowered = None
            if lowered is None or not lowered.parts[0].accepts(
                lowered.signature.flatten(args, kwargs)
            ):
                lowered = lower(None)
        self._traces.add(lowered)
        made = Following(lowered, self._tensors()), [part.record() for part in lowered.parts]
        self._programs = [made, *self._programs][: len(self._traces.all)]
        return lowered

    def _found(self, args: Any, kwargs: Any) -> tuple[Lowered, list[Tensor]]:
        if found := self._traces.find(args, kwargs):
            return found
        lowered = self._lower(args, kwargs)
        return lowered, lowered.signature.flatten(args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = self._arguments[len(args) :]
        if len(args) > len(self._arguments) or sorted(kwargs) != sorted(named):
            raise TypeError(
                f"the model takes only the arguments it was calibrated with: {self._arguments}"
            )
        kwargs = {name: kwargs[name] for name in named}
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return self._record(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        with compiling:
            self._assumptions.check()
            while True:
                lowered, inputs = self._found(args, kwargs)
                tensors = self._tensors() | lowered.constants
                program = next(each for each, _ in self._programs if each.lowered is lowered)
                if (handles := program.handles_for(tensors, self.ranges())) is not None:
                    break
                self.forget_traces()
        lowered.signature.refuse_overlap(inputs)
        read = {name: tensors[name].detach() for name in lowered.read_between}
        return lowered.run(lambda i, x: run_program(handles[i], x, None), read, inputs)

    def _record(self, args: Any, kwargs: Any) -> Any:
        """A trace cannot be made inside another, so this takes the latest that suits the call."""
        given = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        for program, records in self._programs:
            if program.lowered.parts[0].may_accept(given):
                return self._record_with(program.lowered, records, args, kwargs)
        if private.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise RuntimeError(
                "call the calibrated model once with such inputs before recording it"
            )
        return _run_outside_the_graph(self, args, kwargs)

    def _record_with(self, lowered: Lowered, records: list[str], args: Any, kwargs: Any) -> Any:
        def tensor(name: str) -> Any:
            return (
                lowered.constants[name]
                if name in lowered.constants
                else attrgetter(name)(self._model)
            )

        def run_part(number: int, inputs: list[Tensor]) -> Any:
            tensors = [tensor(name) for name in lowered.parts[number].tensors]
            return run_recorded(records[number], tensors, self.ranges(), inputs)

        read = {name: tensor(name).detach() for name in lowered.read_between}
        return lowered.run(run_part, read, lowered.signature.flatten(args, kwargs))

    # `torch.export` takes a model's `forward` for a function.
    __code__ = __call__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self._arguments])

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces the model anew if a trace holds more than text."""
        lowered = self._traces.all
        if all(each.between is None and each.signature.text() for each in lowered):
            return vars(self)
        return {**vars(self), "_traces": Traces(), "_programs": []}

    def install(self) -> None:
        if not isinstance(vars(self._model).get("forward"), CalibratedForward):
            self._model.register_load_state_dict_pre_hook(_make_room_for_ranges)
        vars(self._model)["forward"] = self


@private.breaks_the_graph
def _run_outside_the_graph(forward: CalibratedForward, args: Any, kwargs: Any) -> Any:
    return forward._run(args, kwargs)


def _set_ranges(model: nn.Module, name: str, ranges: Tensor) -> None:
    for either in (RANGES, RELEASED_RANGES):
        private.members_of(model)[1].pop(either, None)
    model.register_buffer(name, ranges)


def _make_room_for_ranges(model: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook for loading. Pickles name it, so it keeps its module and name."""
    for name in (RANGES, RELEASED_RANGES):
        if isinstance(given := state.get(prefix + name), Tensor):
            # Released ranges are part of a trace, and not only of what is compiled from it.
            is_traced = name == RELEASED_RANGES or hasattr(model, RELEASED_RANGES)
            with torch.inference_mode(False):
                _set_ranges(model, name, given.to("cpu", copy=True))
            if is_traced:
                model.forward.forget_traces()
    # A weight that was made in inference mode does not count the writes to it.
    for program, _ in model.forward._programs:
        program.forget()


def checked(model: nn.Module, calls: Iterator[Call]) -> Iterator[Call]:
    """The same calls, if the model as it is can be calibrated on the first."""
    if any(module.training for module in model.modules()):
        raise ValueError("calibration needs the model in eval mode")
    first = next(calls)
    try:
        inspect.signature(model.forward).bind(*first[0], **first[1])
    except TypeError as error:
        raise TypeError(
            f"a calibration sample must be just the model's arguments, with no labels: {error}"
        ) from None

    def result() -> Any:
        args, kwargs = private.tree_map_only(Tensor, torch.clone, first)
        leaves = private.tree_leaves(model(*args, **kwargs))
        return [x.clone() for x in leaves if isinstance(x, Tensor)]

    with torch.no_grad(), preserved(model):
        expected, again = result(), result()
    try:
        torch.testing.assert_close(again, expected, equal_nan=True)
    except AssertionError:
        raise ValueError(
            "the model cannot be calibrated: its result changes from call to call"
        ) from None
    return itertools.chain([first], calls)


@contextlib.contextmanager
def _explaining_a_failed_trace() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(_LIBRARIES)]
        place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"calibration needs a model that torch.export can trace ({reason}{place}); "
            "calibrate its parts one by one, or do without calibration"
        ) from error


def calibrate(model: nn.Module, calls: Iterator[Call]) -> None:
    """For a model whose weights are quantized."""
    first = next(calls)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_position = [names[i] if i < len(names) else f"input_{i}" for i in range(len(first[0]))]
    by_name = sorted(first[1], key=lambda name: names.index(name) if name in names else len(names))
    _set_ranges(model, RANGES, _as_bytes(NO_RANGES))
    forward = CalibratedForward(model, [*by_position, *by_name])
    calibrator = Calibrator(forward._tensors())
    with compiling, progress() as stage:
        for number, (args, kwargs) in enumerate(itertools.chain([first], calls)):
            with _explaining_a_failed_trace():
                lowered, inputs = forward._found(args, kwargs)
            stage(f"calibrating on sample {number + 1}")
            calibrator.add(lowered, inputs)
    _set_ranges(model, RANGES, _as_bytes(calibrator.ranges()))
    forward.install()
