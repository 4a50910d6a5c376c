"""A native part as one operator, which `torch.compile`, `torch.export` and `torch.jit.trace` can
record. Its arguments are the graph and the model's own tensors, so what they save is portable."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith import _contract
from opsmith import _torch_private as private
from opsmith._compile.following import Watch, compiling, text_of
from opsmith._compile.lowered import Part
from opsmith._ops.graph import run_program
from opsmith._ops.library import fake, library, ops
from opsmith._weights import aten
from opsmith._weights.contents import ARRAYS, Contents
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight

_part_of = functools.lru_cache(64)(Part.from_record)
_compiled: weakref.WeakKeyDictionary[Any, dict[str, tuple[Watch, Tensor]]] = (
    weakref.WeakKeyDictionary()
)
"""By the storage of a model's ranges, so that its programs go when the model does."""


def _tensors_from(part: Part, arrays: Sequence[Tensor]) -> list[Tensor]:
    """A quantized weight comes as its packed bytes, which have one axis, or as portable arrays."""
    tensors, left = [], iter(arrays)
    for layout in part.layouts:
        first = next(left)
        if layout is not None:
            names = ARRAYS[1 : 1 + (layout.scale_dtype is not None) + layout.offsets]
            held = (
                {"packed": first}
                if first.dim() == 1
                else {"codes": first} | {name: next(left) for name in names}
            )
            first = QuantizedWeight(Contents(layout, held), torch.float32)
        tensors.append(first)
    return tensors


def _run(record: str, arrays: list[Tensor], ranges: Tensor, inputs: list[Tensor]) -> Any:
    with compiling:
        programs = _compiled.setdefault(ranges.untyped_storage(), {})
        if record not in programs or not programs[record][0].unchanged([*arrays, ranges]):
            part = _part_of(record)
            handle = part.compile(_tensors_from(part, arrays), text_of(ranges))
            programs[record] = Watch([*arrays, ranges]), handle
        handle = programs[record][1]
    return run_program(handle, inputs, None)


library.define("_run_graph(str part, Tensor[] arrays, Tensor ranges, Tensor[] inputs) -> Tensor[]")
library.impl("_run_graph", _run, "CPU")
fake("_run_graph")(lambda record, _, __, inputs: _part_of(record).empty_outputs(inputs))
_contract.enforce(library, ops._run_graph.default, differentiable=True)


def _with_arrays(record: str, tensors: Sequence[Any], ranges: Tensor, inputs: Any) -> Any:
    arrays: list[Tensor] = []
    is_tracing = private.is_tracing()
    with private.untraced():
        for x in tensors:
            if has_codes(x):
                arrays += (x._contents.portable() if is_tracing else x._contents.tensors).values()
            else:
                arrays.append(aten.plain(x))
    return ops._run_graph.default(record, arrays, ranges, inputs)


aten.rule(ops._run_graph.default)(_with_arrays)


def run_recorded(record: str, tensors: Sequence[Tensor], ranges: Tensor, inputs: Any) -> Any:
    # TorchScript's tracer would record the weight itself, before the weight could step aside.
    run = _with_arrays if torch.jit.is_tracing() else ops._run_graph.default  # type: ignore[attr-defined]
    return run(record, [x.detach() if x.requires_grad else x for x in tensors], ranges, inputs)
