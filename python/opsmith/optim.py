"""Optimizers that run inside the backward pass of `opsmith.nn.TableBatchedEmbedding`.

Each is a `torch.optim.Optimizer` with one parameter group, so learning-rate schedulers drive it.
Per-row state lives in the module and its `state_dict`; an optimizer holds only its settings, and
may serve several modules.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, overload

import torch
from torch import Tensor

from opsmith._fused import Rule
from opsmith._ops.library import ops

__all__ = ["SGD", "Adagrad", "Adam", "EmbeddingOptimizer", "RowwiseAdagrad"]


class StateSpec(NamedTuple):
    """One state tensor of each table."""

    key: str
    per_row: bool
    dtype: torch.dtype = torch.float32


class StateSpecs(NamedTuple):
    squares: StateSpec | None = None
    momentum: StateSpec | None = None
    row_steps: StateSpec | None = None


def _declared_state() -> Iterator[tuple[str, StateSpecs]]:
    fields: list[str] = ops._optimizer_states()
    for first in range(0, len(fields), 7):
        name, *arrays = fields[first : first + 7]
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        specs = (StateSpec(key, shape == "per_row") if key else None for key, shape in pairs)
        yield name, StateSpecs(*specs)


_DECLARED_STATE = dict(_declared_state())


class EmbeddingOptimizer(torch.optim.Optimizer):
    """What the optimizers share. `max_gradient` clamps each element of the incoming gradient."""

    _name: ClassVar[str]

    def __init__(self, lr: float | Tensor, max_gradient: float | None, **settings: Any) -> None:
        settings = {"lr": lr, "max_gradient": max_gradient, **settings}
        for name in ("lr", "max_gradient", "eps", "weight_decay", "max_norm", "decay_lower_bound"):
            value = settings.get(name)
            if value is not None and not value >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, got {value}")
        super().__init__([{"params": []}], settings)
        # Fused updates need no call to step(), and schedulers warn unless they find this set.
        self._opt_called = True

    def __getstate__(self) -> dict[str, Any]:
        groups = [{**group, "params": []} for group in self.param_groups]
        return {**super().__getstate__(), "param_groups": groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._opt_called = True

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Applies what deferred modules have accumulated, as one update each."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for pending in list(self._pending):
            pending.apply()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards what deferred modules have accumulated."""
        for pending in list(self._pending):
            pending.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise TypeError(
                f"opsmith.optim.{type(self).__name__} trains only the tables of the modules that "
                "were built with it. Give other parameters to a torch.optim optimizer."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        with self._nothing_pending():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._nothing_pending():
            super().load_state_dict(state_dict)

    @property
    def _pending(self) -> list[Any]:
        """Each deferred module's `PendingGradient`, where `GradScaler` looks for gradients."""
        pending: list[Any] = self.param_groups[0]["params"]
        return pending

    @contextlib.contextmanager
    def _nothing_pending(self) -> Iterator[None]:
        """A checkpoint must not depend on whether a gradient is waiting for its step."""
        pending, self.param_groups[0]["params"] = self._pending, []
        try:
            yield
        finally:
            self.param_groups[0]["params"] = pending

    def _rule(self) -> Rule:
        group = self.param_groups[0]
        lr = group["lr"]
        if isinstance(lr, Tensor):
            # A copy, since a scheduler may change it between forward and backward.
            rate = lr.to("cpu", copy=True)
        elif torch.compiler.is_compiling():
            # As a factor, a scheduled rate becomes an input of the graph instead of a constant.
            rate = torch.ones((), dtype=torch.float64, device="cpu") * lr
        else:
            rate = torch.scalar_tensor(lr, dtype=torch.float64, device="cpu")
        return Rule(self._name, rate, max_gradient=group["max_gradient"], **self._settings(group))

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _state_specs(self) -> StateSpecs:
        """The arrays that the rule declares, in the types that the settings ask for."""
        group, (squares, momentum, steps) = self.param_groups[0], _DECLARED_STATE[self._name]
        dtype = group.get("state_dtype", torch.float32)
        counts = group.get("rowwise_bias_correction") or self._global_decay_bound() is not None
        return StateSpecs(
            squares and squares._replace(dtype=dtype),
            momentum and momentum._replace(dtype=dtype),
            steps._replace(dtype=torch.int64) if steps and counts else None,
        )

    def _global_decay_bound(self) -> float | None:
        return None


class SGD(EmbeddingOptimizer):
    """`w -= lr * g`."""

    _name = "sgd"

    def __init__(self, lr: float | Tensor = 0.01, *, max_gradient: float | None = None) -> None:
        super().__init__(lr, max_gradient)


class Adagrad(EmbeddingOptimizer):
    """`sum += g**2; w -= lr * g / (sqrt(sum) + eps)`."""

    _name = "adagrad"

    def __init__(
        self, lr: float | Tensor = 0.01, eps: float = 1e-8, *, max_gradient: float | None = None
    ) -> None:
        super().__init__(lr, max_gradient, eps=eps)

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"eps": group["eps"]}


class RowwiseAdagrad(EmbeddingOptimizer):
    """Adagrad with one sum per row: the mean of the row's squared gradient.

    `weight_decay_mode` is "l2" (added to the gradient), "decoupled", or "decoupled_global", where
    rows also decay, lazily, over the steps that miss them, by no more than `decay_lower_bound`.
    A positive `max_norm` scales an updated row down to that length.
    """

    _name = "rowwise_adagrad"

    def __init__(
        self,
        lr: float | Tensor = 0.01,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        weight_decay_mode: Literal["l2", "decoupled", "decoupled_global"] = "l2",
        decay_lower_bound: float = 0.0,
        max_norm: float = 0.0,
        max_gradient: float | None = None,
    ) -> None:
        if weight_decay_mode not in ("l2", "decoupled", "decoupled_global"):
            raise ValueError(
                "RowwiseAdagrad: weight_decay_mode must be 'l2', 'decoupled' or "
                f"'decoupled_global', got {weight_decay_mode!r}"
            )
        super().__init__(
            lr,
            max_gradient,
            eps=eps,
            weight_decay=weight_decay,
            weight_decay_mode=weight_decay_mode,
            decay_lower_bound=decay_lower_bound,
            max_norm=max_norm,
        )

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {
            "eps": group["eps"],
            "weight_decay": group["weight_decay"],
            "weight_decay_mode": "l2" if group["weight_decay_mode"] == "l2" else "decoupled",
            "max_norm": group["max_norm"],
        }

    def _global_decay_bound(self) -> float | None:
        group = self.param_groups[0]
        is_global = group["weight_decay_mode"] == "decoupled_global"
        return group["decay_lower_bound"] if is_global else None


class Adam(EmbeddingOptimizer):
    """Adam with decoupled weight decay, on the rows that a step touches.

    With `rowwise_bias_correction` each row counts its own updates. `state_dtype` is float32, or
    bfloat16, which is rounded stochastically.
    """

    _name = "adam"

    def __init__(
        self,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        rowwise_bias_correction: bool = False,
        state_dtype: torch.dtype = torch.float32,
        max_gradient: float | None = None,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Adam: betas must be two numbers in [0, 1), got {betas}")
        if state_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"Adam: state_dtype must be float32 or bfloat16, got {state_dtype}")
        super().__init__(
            lr,
            max_gradient,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            rowwise_bias_correction=rowwise_bias_correction,
            state_dtype=state_dtype,
        )

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {
            "eps": group["eps"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "weight_decay": group["weight_decay"],
            "rowwise_bias_correction": group["rowwise_bias_correction"],
        }
