"""Tells whether a model would still be traced as it was, in far less time than tracing takes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsmith import _torch_private as private
from opsmith._accelerate import as_written
from opsmith._compile.following import Watch
from opsmith._compile.lowered import Part
from opsmith._compile.stand_ins import ModelTables
from opsmith._compile.traced import tensors_of
from opsmith._ops.graph import empty_lookup
from opsmith._ops.library import ops


class Settings:
    """All that a trace takes for constant. The modules' attributes cover the paths that other
    inputs take. The calls that one example makes cover values from anywhere else, such as a
    configuration object or a global variable."""

    def __init__(self, model: nn.Module, found: ModelTables, example: Any) -> None:
        self._model, self._example = model, example
        self._calls = _calls_of(model, found, example)
        self._plain, tensors = _attributes_of(found)
        self._watch = Watch(tensors)

    def still_hold(self, found: ModelTables) -> bool:
        plain, tensors = _attributes_of(found)
        return (
            plain == self._plain
            and self._watch.unchanged(tensors)
            and self._calls is not None
            and _calls_of(self._model, found, self._example) == self._calls
        )


def _attributes_of(found: ModelTables) -> tuple[list[Any], list[Tensor]]:
    plain: list[Any] = []
    tensors = []
    for holder in found.holders:
        lookups = holder.lookups
        features = [{**vars(f), "table": f.table.name} for f in lookups.features]
        plain += [holder.path, {**vars(lookups), "features": features, "tables": None}]
        plain.append([list(hooks) for hooks in private.forward_hooks_of(holder.module).values()])
    for path, module in found.others:
        plain += [path, type(module)]
        for name, value in vars(module).items():
            for leaf in private.tree_leaves(value) if name != "_modules" else ():
                if not isinstance(leaf, Tensor):
                    is_plain = isinstance(leaf, int | float | str | None)
                    plain.append((name, repr(leaf) if is_plain else id(leaf)))
                elif name in ("_parameters", "_buffers"):
                    plain.append((leaf.dtype, leaf.shape, Part.layout_of(leaf)))
                elif leaf.is_cpu and leaf.layout == torch.strided:
                    tensors.append(leaf)
    return plain, tensors


def _calls_of(model: nn.Module, found: ModelTables, example: Any) -> list[Any] | None:
    """None if the example cannot be copied, or run with zeros for the tables' rows."""
    with torch.no_grad(), torch.random.fork_rng([]), found.standing_in(model) as standing:
        recorder = _Recorder(tensors_of(standing))
        try:
            # TorchRec's features keep what they have worked out, and would then make fewer calls.
            args, kwargs = copy.deepcopy(example)
            with as_written(standing), recorder:
                results = standing(*args, **kwargs)
        except Exception:  # The model's own code may fail in any way.
            return None
        return [*recorder.calls, [recorder.name_of(x) for x in private.tree_leaves(results)]]


class _Recorder(private.DispatchMode):  # type: ignore[misc]
    """Lists each operator with its arguments. A weight goes by its name, a result by its number,
    and any other tensor by its values."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = []
        # Each tensor is kept, so that no other gets its `id`.
        self._known: dict[int, tuple[Any, Tensor]] = {id(x): (n, x) for n, x in weights.items()}

    def name_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) in self._known:
            return self._known[id(value)][0]
        contents = value.detach().contiguous().view(1, -1).view(torch.uint8)
        return value.dtype, value.shape, ops._hash_rows(contents).tolist()

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.calls.append((operator, private.tree_map(self.name_of, (args, kwargs))))
        run = empty_lookup if operator is ops._table_lookup.default else operator
        results = run(*args, **(kwargs or {}))
        for result in private.tree_leaves(results):
            if isinstance(result, Tensor):
                self._known.setdefault(id(result), (len(self._known), result))
        return results
