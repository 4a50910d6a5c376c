"""Collects what one `backward()` finds for fused tables, and delivers it at the end."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from opsmith import _gpu_checks, _torch_private
from opsmith._fused import Step
from opsmith._training.gradient import Part

if TYPE_CHECKING:
    from opsmith._training.replicas import Replicas
    from opsmith._training.trainer import Trainer


# Not a WeakValueDictionary, whose Python would be felt in a small step.
_running: dict[int, "weakref.ref[BackwardPass]"] = {}

trainers: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()
"""Every trainer that exists, by its number."""


class BackwardPass:
    """Autograd owns it through its callback, so a pass that fails is forgotten whole."""

    def __init__(self) -> None:
        self.scaler: torch.amp.GradScaler | None = None
        """What scaled the loss."""
        self.replicas: set[Replicas] = set()
        """The replicated models that the pass went through."""
        self._parts: dict[Trainer, list[Part]] = {}
        self._steps: dict[Trainer, Step] = {}

    @classmethod
    def current(cls) -> "BackwardPass":
        number = _torch_private.current_backward_pass()
        new = cls()
        # This is one atomic step, since a pass runs on a thread for each GPU.
        running = _running.setdefault(number, weakref.ref(new, lambda _: _running.pop(number)))()
        if running is new:
            _torch_private.after_backward_pass(new._finish)
        assert running is not None
        return running

    def add(self, trainer: "Trainer", part: Part, step: Step | None = None) -> None:
        """`step` has the optimizer's settings as they were when the lookup was made."""
        _gpu_checks.refuse_capture(
            "embedding tables",
            "the replays of a backward pass would not reach the optimizer of fused tables. Look "
            "them up outside the graph, or build them without an optimizer",
        )
        self._parts.setdefault(trainer, []).append(part)
        if step is not None:
            self._steps.setdefault(trainer, step)
        if (replicas := trainer.replicas) is not None:
            self.replicas.add(replicas)

    def _finish(self) -> None:
        if (outer_node := _torch_private.current_backward_node()) is not None:
            # Reentrant checkpointing runs this pass inside another, which may still read the rows.
            def hand_over(*_: Any) -> None:
                hook.remove()
                BackwardPass.current()._absorb(self)

            hook = outer_node.register_hook(hand_over)
            return
        if self.scaler is not None and not self._parts:
            # Another pass may carry this one's gradient on to the tables, as a pipeline's does.
            for trainer in list(trainers.values()):
                trainer.scaled_elsewhere = _torch_private.until_next_update(self.scaler)
        self._check()
        scale = None if self.scaler is None else self.scaler.get_scale
        # A hook may raise, so all of them run before the first row changes.
        for trainer, parts in self._parts.items():
            self._parts[trainer] = trainer.own_gradient(parts, scale)
        for trainer in self._in_step_with_other_ranks() if self.replicas else self._parts:
            trainer.conclude(self._parts.get(trainer, []), self._steps.get(trainer))
        for replicas in self.replicas:
            replicas.awaits_backward = False

    def _in_step_with_other_ranks(self) -> list["Trainer"]:
        """Every rank must exchange for the same modules in one order, whichever it has used."""
        models = sorted(self.replicas, key=lambda replicas: replicas.number)
        shared = [trainer for replicas in models for trainer in replicas.trainers()]
        return list(dict.fromkeys([*shared, *self._parts]))

    def _absorb(self, inner: "BackwardPass") -> None:
        for trainer, parts in inner._parts.items():
            self._parts.setdefault(trainer, []).extend(parts)
        self._steps = inner._steps | self._steps
        self.replicas |= inner.replicas
        self.scaler = self.scaler or inner.scaler

    def _check(self) -> None:
        if self.scaler is not None and not all(trainer.defers for trainer in self._parts):
            raise RuntimeError(
                "embedding tables: this loss was scaled by a GradScaler, but fused tables are "
                "updated before it can unscale their gradient or skip the step. No row has "
                "changed. Build them with deferred=True and call scaler.step on their optimizer, "
                "or use bfloat16 autocast, which needs no scaler."
            )
        for trainer in self._parts if self.scaler is None else ():
            # A deferred gradient is unscaled later, but `max_gradient` needs its scale now.
            if trainer.scaled_elsewhere() and not (trainer.defers and trainer.max_gradient is None):
                raise RuntimeError(
                    "embedding tables: this backward pass follows one that a GradScaler "
                    "scaled and that reached no table, so its gradient may be scaled too. No row "
                    "has changed. Build the tables with deferred=True and without max_gradient, "
                    "and call scaler.step on their optimizer. If this pass is not scaled, make it "
                    "after scaler.update()."
                )
        if len(self._parts) > 1:
            starts = [w.data_ptr() for trainer in self._parts for w in trainer.weights if len(w)]
            if len(set(starts)) < len(starts):
                raise RuntimeError(
                    "embedding tables: two modules train the same table, and each would take "
                    "a step of its own. No row has changed. Call one module twice, or name the "
                    "table twice in its `features`."
                )
