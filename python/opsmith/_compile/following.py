"""A program that follows a model's tensors, for callers who go on using the model itself."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opsmith._compile.lowered import NO_RANGES, Lowered, Part
from opsmith._ops.library import ops
from opsmith._torch_private import native_call, version_of
from opsmith._weights.tensor import QuantizedWeight

_fingerprint = native_call(ops._fingerprint.default)
_MOST_TRACES, _MOST_SHAPES = 8, 256

compiling = threading.RLock()
"""Tracing changes a model for a while, and PyTorch's global state too, so callers take turns."""


def _arrays_in(tensors: Sequence[Any]) -> list[Tensor]:
    arrays: list[Tensor] = []
    for tensor in tensors:
        if type(tensor) is QuantizedWeight:
            arrays += tensor._contents.tensors.values()
        else:
            arrays.append(tensor)
    return arrays


class Watch:
    """Tells whether tensors still are what they were. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._state = self._state_of(tensors)
        freed: list[Any] = []
        # New memory can have the address of old, so a storage that is freed counts as a change.
        self._storages = [
            weakref.ref(x.untyped_storage(), freed.append) for x in _arrays_in(tensors)
        ]
        self._freed = freed

    @staticmethod
    def _state_of(tensors: Sequence[Tensor]) -> Any:
        arrays = _arrays_in(tensors)
        return _fingerprint(arrays), [version_of(x) for x in arrays]

    def unchanged(self, tensors: Sequence[Tensor]) -> bool:
        return not self._freed and self._state_of(tensors) == self._state


class Traces:
    """The latest traces of one model, each for some shapes of its inputs."""

    def __init__(self) -> None:
        self.all: list[Lowered] = []
        self._accepted: set[Any] = set()

    def find(self, args: Any, kwargs: Any) -> tuple[Lowered, list[Tensor]] | None:
        """One that takes these arguments, and the inputs that it makes of them."""
        for position, lowered in enumerate(self.all):
            try:
                inputs = lowered.signature.flatten(args, kwargs)
            except (TypeError, ValueError):
                continue
            key = (position, *((x.dtype, x.shape) for x in inputs))
            if key in self._accepted or lowered.parts[0].accepts(inputs):
                if len(self._accepted) >= _MOST_SHAPES:
                    self._accepted.clear()
                self._accepted.add(key)
                return lowered, inputs
        return None

    def add(self, lowered: Lowered) -> Lowered:
        self.all, self._accepted = [lowered, *self.all][:_MOST_TRACES], set()
        return lowered


class Following:
    """Compiles a trace again whenever the tensors that it names have changed."""

    def __init__(self, lowered: Lowered, tensors: Mapping[str, Tensor]) -> None:
        self.lowered = lowered
        self.names = list(dict.fromkeys(name for part in lowered.parts for name in part.tensors))
        self._kinds = self._kinds_of({**tensors, **lowered.constants})
        self._compiled: tuple[Watch, list[Tensor]] | None = None

    def _kinds_of(self, tensors: Mapping[str, Tensor]) -> list[Any]:
        return [
            (x.dtype, x.shape, Part.layout_of(x)) if (x := tensors.get(name)) is not None else None
            for name in self.names
        ]

    def handles_for(
        self, tensors: Mapping[str, Tensor], ranges: Tensor | None
    ) -> list[Tensor] | None:
        """None if the tensors are of other types or shapes than in the trace. `ranges` is the text
        of the calibrated ranges."""
        watched = [x for x in (*map(tensors.get, self.names), ranges) if x is not None]
        compiled = self._compiled
        if compiled is None or not compiled[0].unchanged(watched):
            self._compiled = None
            if self._kinds_of(tensors) != self._kinds:
                return None
            handles = [
                part.compile([tensors[name] for name in part.tensors], text_of(ranges))
                for part in self.lowered.parts
            ]
            self._compiled = compiled = Watch(watched), handles
        return compiled[1]

    def forget(self) -> None:
        self._compiled = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None}


def text_of(ranges: Tensor | None) -> str:
    return NO_RANGES if ranges is None else bytes(ranges.tolist()).decode()
