"""What the modules whose tables a `Trainer` updates have in common."""

from typing import Any

import torch

from opsmith import _gpu_checks
from opsmith._training.trainer import Trainer
from opsmith.nn._batched import ModuleOfTables
from opsmith.optim import EmbeddingOptimizer


def check_optimizer(optimizer: object, advice: str = "") -> None:
    if optimizer is not None and not isinstance(optimizer, EmbeddingOptimizer):
        raise TypeError(f"optimizer must be one of opsmith.optim, got {optimizer!r}{advice}")


class TrainedTables(ModuleOfTables):
    step: torch.Tensor
    seed: torch.Tensor
    deferred: bool
    _trainer: Trainer

    def _add_stand_ins(self) -> None:
        """The anchor stands for the tables in autograd's graph, and `_gradient` keeps a place among
        the parameters for a `PendingGradient`. Neither holds anything, so checkpoints omit them."""
        self._anchor = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        placeholder = torch.nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False)
        self.register_parameter("_gradient", placeholder if self.deferred else None)

    def __getstate__(self) -> dict[str, Any]:
        _gpu_checks.uncount_refused_steps()
        state: dict[str, Any] = dict(super().__getstate__())
        state.pop("_trainer_number", None)
        if (trainer := state.pop("_trainer", None)) is not None and trainer.pending is not None:
            state["_parameters"] = {**self._parameters, "_gradient": trainer.placeholder}
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _gpu_checks.uncount_refused_steps()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._parameters:
            destination.pop(prefix + name, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        _gpu_checks.uncount_refused_steps()
        stand_ins = {prefix + n: p for n, p in self._parameters.items() if p is not None}
        super()._load_from_state_dict({**state_dict, **stand_ins}, prefix, *rest, **more)
