"""Calibration on sample inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._compile.lowered import NO_RANGES, Lowered, TableArguments
from opsmith._ops.library import ops
from opsmith._torch_private import tree_leaves

Sample = Tensor | tuple[Any, ...] | Mapping[str, Any]
"""One tensor, a tuple of arguments, or a dictionary of arguments by name."""
Call = tuple[Sequence[Any], Mapping[str, Any]]


def calls_of(samples: Iterable[Sample]) -> Iterator[Call]:
    """Each sample's arguments, by position and by name."""
    number = -1
    for number, sample in enumerate(
        [samples] if isinstance(samples, Tensor | Mapping) else samples
    ):
        call = (
            ((), dict(sample))
            if isinstance(sample, Mapping)
            else ((sample,) if isinstance(sample, Tensor) else tuple(sample), {})
        )
        if any(isinstance(x, Tensor) and x.isnan().any() for x in tree_leaves(call)):
            raise ValueError(f"calibration sample {number} holds a NaN")
        yield call
    if number < 0:
        raise ValueError("calibration has no samples")


class Calibrator:
    """Runs samples in floats, while the core watches the values that could be codes."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        without: Collection[str] = (),
        tables: Mapping[str, TableArguments] = {},
    ) -> None:
        self._tensors, self._without, self._tables = tensors, without, tables
        self._seen = ops._new_calibration()
        self._lowered: Lowered | None = None
        self._handles: list[Tensor] = []

    @torch.no_grad()
    def add(self, lowered: Lowered, inputs: list[Tensor]) -> None:
        tensors = {**self._tensors, **lowered.constants}
        if lowered is not self._lowered:
            self._lowered, self._handles = lowered, []
            for part in lowered.parts:
                own = [tensors[name] for name in part.tensors]
                self._handles.append(
                    part.compile(own, NO_RANGES, self._without, True, self._tables)
                )
        run: Callable[..., Any] = ops._calibrate_program
        # A model may change its inputs in place.
        lowered.run(
            lambda i, x: run(self._handles[i], x, self._seen), tensors, [x.clone() for x in inputs]
        )

    def ranges(self) -> str:
        return str(ops._calibrated_ranges(self._seen))
