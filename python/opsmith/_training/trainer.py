"""Turns the gradient of a backward pass into an update of one module's tables."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from opsmith import _torch_private
from opsmith._fused import Step
from opsmith._training import clipping, gradient, loss_scaling, replicas
from opsmith._training.backward_pass import BackwardPass, trainers
from opsmith._training.chosen_inputs import restricted_to
from opsmith._training.gradient import Part, RowGradients
from opsmith._training.gradient_hooks import after_hooks
from opsmith._training.pending import PendingGradient
from opsmith._training.prepared import PreparedStep
from opsmith._training.weight import TableWeight, changes

_numbers = itertools.count()


def trains(accumulator: Node | None) -> bool:
    """Whether the running pass trains a leaf, as `backward()` does and `autograd.grad` does not."""
    return accumulator is not None and _torch_private.will_run(accumulator)


@functools.cache
def _watch_passes() -> None:
    _torch_private.never_traced(PendingGradient)
    # Compiled autograd cannot say which leaves a pass trains, so no table would be updated.
    _torch_private.around_passes(
        lambda inputs, accumulates: restricted_to(list(trainers.values()), inputs, accumulates),
        needs_the_engine=lambda: bool(trainers),
    )


class Trainer:
    """A module's part in backward passes. It is not copied or saved with the module.

    It and its hooks hold their owners weakly. A cycle would keep gigabytes until Python's next
    full collection.
    """

    def __init__(
        self, module: torch.nn.Module, weights: list[Tensor], shapes: list[Tensor] | None = None
    ) -> None:
        loss_scaling.watch_scalers()
        replicas.watch_wrappers()
        _watch_passes()
        self.number = next(_numbers)
        trainers[self.number] = self
        self._module = weakref.ref(module)
        self._replicas: Callable[[], replicas.Replicas | None] = lambda: None
        self.weights = weights
        self.shapes = weights if shapes is None else shapes
        """A dynamic table's parameter is empty, so this has a tensor of its greatest shape."""
        self.left_out: set[int] = set()
        """The tables that are not among the `inputs` of the running pass."""
        self.scaled_elsewhere: Callable[[], bool] = lambda: False
        """Whether a scaled pass has stopped short of the tables since its scaler was updated."""
        self._hooks: dict[int, RemovableHandle] = {}
        self._prepared: PreparedStep | None = None
        self.pending: PendingGradient | None = None
        self._listed: list[Any] = []
        """The optimizer's parameters, among which `pending` is."""
        self.placeholder: torch.nn.Parameter | None = None
        """What the module's `_gradient` parameter is while nothing is pending."""

    @staticmethod
    def numbered(number: int) -> "Trainer":
        return trainers[number]

    @property
    def module(self) -> Any:
        return self._module()

    @property
    def defers(self) -> bool:
        return bool(self.module.deferred)

    @property
    def max_gradient(self) -> float | None:
        limit: float | None = self.module.optimizer.param_groups[0]["max_gradient"]
        return limit

    @property
    def replicas(self) -> replicas.Replicas | None:
        alive = self._replicas()
        return alive if alive is not None and distributed.is_initialized() else None

    @replicas.setter
    def replicas(self, replicas: "replicas.Replicas") -> None:
        self._replicas = weakref.ref(replicas)

    def watch(self, table: int, weight: Tensor) -> None:
        """Takes the gradient that other operators, such as a tied output layer, give a table."""
        if table in self._hooks:
            self._hooks[table].remove()
        TableWeight.adopt(weight, self)
        self.weights[table], trained = weight, weight.requires_grad
        self._prepared, owner = None, weakref.ref(self)
        weight.requires_grad_(True)  # A frozen tensor takes no hooks.
        take = functools.partial(_take, owner, table)
        self._hooks[table] = weight.register_post_accumulate_grad_hook(take)
        weight.requires_grad_(trained)

    def prepared(self) -> PreparedStep:
        """What an eager lookup that trains needs."""
        if (shared := self._replicas()) is not None:
            shared.before_lookup()
        prepared = self._prepared
        if prepared is None or not prepared.is_current():
            prepared = self._prepared = PreparedStep(self.module)
        return prepared

    def record(self, part: Part, step: Step, changes_in_forward: int | None) -> None:
        """Gives a lookup's gradient to the running pass, for the tables that are not frozen."""
        if changes_in_forward != changes.count or self.left_out:
            frozen_now = {t for t, weight in enumerate(self.weights) if not weight.requires_grad}
            part = part.without(frozen_now | self.left_out)
        if len(part.reading.frozen_tables) < len(self.weights):
            BackwardPass.current().add(self, part, step)

    def limit_factor(self, scale: Callable[[], float] | None) -> float:
        """How much larger an incoming gradient is than the one that `max_gradient` speaks of."""
        ranks = 1 if self.replicas is None else self.replicas.size
        return ranks * (1 if scale is None else scale())

    def own_gradient(self, parts: list[Part], scale: Callable[[], float] | None) -> list[Part]:
        """What a finished pass has found on this rank, after the program's hooks have seen it."""
        if scale is not None or self.replicas is not None:
            parts = [self._with_true_limit(part, scale) for part in parts]
        return (
            after_hooks(parts, self.weights, self.shapes, self.left_out)
            if changes.any_hooks
            else parts
        )

    def conclude(self, parts: list[Part], step: Step | None) -> None:
        """Takes the gradient of a finished pass, which is nothing on a rank that skipped it."""
        module, shared = self.module, self.replicas
        if module is None or not (parts or any(weight.requires_grad for weight in self.weights)):
            return
        if not module.deferred:
            self.update(parts if shared is None else shared.average(parts, self.shapes), step)
        elif shared is not None and shared.synchronizes:
            # What earlier passes have averaged is the same on every rank, so it stays as it is.
            earlier = [] if self.pending is None else self.pending.parts()
            parts = shared.average(earlier + parts, self.shapes)
            self.discard_pending()
            self._defer(parts)
        else:
            self._defer([part.copy() for part in parts])

    def update(self, parts: list[Part], step: Step | None = None) -> None:
        module = self.module
        if not parts or module is None:
            return
        if step is None or step.global_decay is not None:
            # The decay depends on the step count, which another pass may have advanced.
            step = module._next_step(None if step is None else step.rule)
        if torch.is_grad_enabled():
            with torch.no_grad():
                gradient.update(step, parts)
        else:
            gradient.update(step, parts)

    def discard_pending(self) -> None:
        pending, self.pending = self.pending, None
        if pending is None:
            return
        # Not list.remove, which would compare the tensors' values.
        self._listed[:] = [other for other in self._listed if other is not pending]
        if self.module is not None:
            self.module._parameters["_gradient"] = self.placeholder

    def discard_pending_of(self, weight: Tensor) -> None:
        """Discards one table's share of the deferred gradient."""
        if self.pending is None:
            return
        tables, parts = {t for t, w in enumerate(self.weights) if w is weight}, self.pending.parts()
        parts[:] = [part.without(tables) for part in parts]
        if all(len(part.reading.frozen_tables) == len(self.weights) for part in parts):
            self.discard_pending()

    def _defer(self, parts: list[Part]) -> None:
        if not parts:
            return
        if self.pending is None:
            clipping.watch_clipping()
            parameters = self.module._parameters
            self.pending, self.placeholder = PendingGradient(self), parameters["_gradient"]
            parameters["_gradient"] = self.pending
            self._listed = self.module.optimizer._pending
            self._listed.append(self.pending)
        self.pending.parts().extend(parts)

    def _with_true_limit(self, part: Part, scale: Callable[[], float] | None) -> Part:
        limit, values = part.reading.max_gradient, part.gradient
        if limit is None:
            return part
        if scale is not None:
            # Clamping would hide an overflow from the scaler, but it leaves NaN alone.
            values = values.detach().nan_to_num(torch.nan, torch.nan, torch.nan)
        reading = part.reading._replace(max_gradient=limit * self.limit_factor(scale))
        return Part(part.batch, values, reading)


def _take(owner: "weakref.ref[Trainer]", table: int, weight: Tensor) -> None:
    trainer = owner()
    if trainer is None or trainer.module is None or weight.grad is None:
        return
    rows = RowGradients.of_table(table, len(trainer.weights), weight.grad.detach())
    del weight.grad  # Assigning None would discard the deferred gradient too.
    BackwardPass.current().add(trainer, rows.part(trainer.max_gradient))
