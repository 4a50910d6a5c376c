"""Keeps the rows of a lookup for as long as its gradient may still be applied to them."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith import _torch_private
from opsmith._fused import Batch


class Mode(NamedTuple):
    """The circumstances of a call, as they are outside its autograd function."""

    trains: bool
    repeats: bool
    """Checkpointing is making it again, during a backward pass."""
    may_be_repeated: bool
    """It has no graph now, but reentrant checkpointing may give it one later."""
    checkpoint: Any
    """The other kind of checkpointing, which repeats it even if its output has no graph."""

    @classmethod
    def now(cls, trains: bool) -> "Mode":
        repeats = _torch_private.current_backward_pass() >= 0
        has_no_graph = _torch_private.in_autograd_function()
        return cls(trains, repeats, has_no_graph, _torch_private.running_checkpoint())


class Entry:
    """A batch of ids, and the rows that a lookup found for them."""

    def __init__(self, ids: Batch, rows: Tensor, is_held: bool) -> None:
        self.ids, self.rows, self.is_held = ids._replace(per_sample_weights=None), rows, is_held

    def is_of(self, ids: Batch) -> bool:
        same = zip(self.ids[:2], ids[:2], strict=True)
        return self.ids.batch_sizes == ids.batch_sizes and all(torch.equal(*p) for p in same)


class Ledger:
    """An entry lives in its lookup's graph. This covers the times before and after that."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._without_a_graph: dict[Entry, int] = {}
        """With the number of steps that had been taken."""
        self._until_the_step: list[Tensor] = []

    def add(self, entry: Entry, mode: Mode, steps_taken: Tensor) -> None:
        self._open.add(entry)
        if mode.may_be_repeated:
            self._without_a_graph[entry] = int(steps_taken)
        if mode.checkpoint is not None:
            vars(mode.checkpoint).setdefault("dynamic_lookups", []).append(entry)

    def first_of(self, ids: Batch, mode: Mode, steps_taken: Tensor) -> Entry | None:
        """The lookup that checkpointing is repeating. Ids must not be counted a second time."""
        found = [entry for entry in self._open if entry.is_of(ids)]
        if not found:
            return None
        if not all(torch.equal(each.rows, found[0].rows) for each in found):
            raise RuntimeError(
                "DynamicEmbedding: checkpointing is repeating a lookup, but several with these ids "
                "await their gradient, and have read different rows. Call the module outside the "
                "checkpoint."
            )
        # Of several equal lookups, each repetition accounts for one.
        found.sort(key=lambda entry: entry not in self._without_a_graph)
        if not _torch_private.keeps_the_graph():
            self._without_a_graph.pop(found[0], None)
        self.add(found[0], mode, steps_taken)  # Checkpoints can be nested.
        return found[0]

    def keep_until_the_step(self, rows: Tensor) -> None:
        self._until_the_step.append(rows)

    def release(self, has_pending_gradient: bool, steps_taken: Tensor) -> None:
        """Lets go of the rows whose step has been taken or discarded."""
        if not has_pending_gradient:
            self._until_the_step.clear()
        if waiting := self._without_a_graph:
            self._without_a_graph = {e: n for e, n in waiting.items() if n == int(steps_taken)}
