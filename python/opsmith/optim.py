"""Optimizers that run inside the backward pass of `TableBatchedEmbedding` and `DynamicEmbedding`.

Each is a `torch.optim.Optimizer` with one parameter group, so learning-rate schedulers drive it.
Per-row state lives in the module and its `state_dict`; an optimizer holds only its settings, and
may serve several modules.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, overload

import torch
from torch import Tensor

from opsmith import _gpu_checks
from opsmith._fused import Rule
from opsmith._ops.library import ops

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "EmbeddingOptimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RMSprop",
    "RowwiseAdagrad",
]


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


def _unmet_demand(setting: str, value: Any) -> str | None:
    if setting == "betas":
        fits = len(value) == 2 and all(0 <= beta < 1 for beta in value)
        return None if fits else "two numbers in [0, 1)"
    if setting in ("beta1", "beta2"):
        return None if 0 <= value < 1 else "in [0, 1)"
    if setting == "state_dtype":
        return None if value in (torch.float32, torch.bfloat16) else "float32 or bfloat16"
    if setting == "weight_decay_mode":
        fits = value in ("l2", "decoupled", "decoupled_global")
        return None if fits else "'l2', 'decoupled' or 'decoupled_global'"
    return None if value is None or value >= 0 else "0 or more"


class EmbeddingOptimizer(torch.optim.Optimizer):
    """What the optimizers share. `max_gradient` clamps each element of the incoming gradient."""

    _name: ClassVar[str]
    _fields: ClassVar[dict[str, str]] = {}
    """The field of `Rule` that each setting goes to, where their names differ."""

    def __init__(self, lr: float | Tensor, max_gradient: float | None, **settings: Any) -> None:
        settings = {"lr": lr, "max_gradient": max_gradient, **settings}
        for name, value in settings.items():
            if wanted := _unmet_demand(self._fields.get(name, name), value):
                raise ValueError(f"{type(self).__name__}: {name} must be {wanted}, got {value!r}")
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
        _gpu_checks.refuse_capture("optimizer.step", "every replay would use the same step count")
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
        return Rule(self._name, rate, **self._settings(group))

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        settings = {self._fields.get(n, n): group[n] for n in self.defaults if n in group}
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = settings["betas"]
        if settings.get("weight_decay_mode") == "decoupled_global":
            settings["weight_decay_mode"] = "decoupled"
        return {name: settings[name] for name in Rule._fields[2:] if name in settings}

    def _state_specs(self) -> StateSpecs:
        """The arrays that the rule declares, in the types that the settings ask for."""
        group, (squares, momentum, steps) = self.param_groups[0], _DECLARED_STATE[self._name]
        dtype = group.get("state_dtype", torch.float32)
        counts = group.get("rowwise_bias_correction") or self._global_decay_bound() is not None
        return StateSpecs(
            squares if squares is None or squares.per_row else squares._replace(dtype=dtype),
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
        super().__init__(
            lr,
            max_gradient,
            eps=eps,
            weight_decay=weight_decay,
            weight_decay_mode=weight_decay_mode,
            decay_lower_bound=decay_lower_bound,
            max_norm=max_norm,
        )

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
        super().__init__(
            lr,
            max_gradient,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            rowwise_bias_correction=rowwise_bias_correction,
            state_dtype=state_dtype,
        )


class PartialRowwiseAdam(EmbeddingOptimizer):
    """Adam with one second moment per row: that of the mean of the row's squared gradient.

    `state_dtype` is the first moment's: float32, or bfloat16, which is rounded stochastically.
    """

    _name = "partial_rowwise_adam"

    def __init__(
        self,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        state_dtype: torch.dtype = torch.float32,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(
            lr,
            max_gradient,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            state_dtype=state_dtype,
        )


class LAMB(EmbeddingOptimizer):
    """Moves a row by `lr` times its own length, in the direction that Adam would take."""

    _name = "lamb"

    def __init__(
        self,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, max_gradient, betas=betas, eps=eps, weight_decay=weight_decay)


class PartialRowwiseLAMB(LAMB):
    """LAMB with one second moment per row, as in `PartialRowwiseAdam`."""

    _name = "partial_rowwise_lamb"


class LARS(EmbeddingOptimizer):
    """SGD with momentum. A row's rate is `lr * eta` times its length over its gradient's."""

    _name = "lars"
    _fields: ClassVar = {"momentum": "beta1"}

    def __init__(
        self,
        lr: float | Tensor = 0.01,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, max_gradient, momentum=momentum, eta=eta, weight_decay=weight_decay)


class FTRL(EmbeddingOptimizer):
    """FTRL-Proximal: Adagrad with penalties, of which `l1` makes weak weights exactly zero.

    `beta` damps the first steps. It also pulls a row's first value toward zero, as `l2` does.
    """

    _name = "ftrl"
    _fields: ClassVar = {"l2": "weight_decay", "beta": "eps"}

    def __init__(
        self,
        lr: float | Tensor = 0.01,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        *,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, max_gradient, l1=l1, l2=l2, beta=beta)


class RMSprop(EmbeddingOptimizer):
    """`torch.optim.RMSprop`, with no momentum or centring, on the rows that a step touches."""

    _name = "rmsprop"
    _fields: ClassVar = {"alpha": "beta2"}

    def __init__(
        self,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, max_gradient, alpha=alpha, eps=eps, weight_decay=weight_decay)


class Adadelta(EmbeddingOptimizer):
    """`torch.optim.Adadelta`, on the rows that a step touches."""

    _name = "adadelta"
    _fields: ClassVar = {"rho": "beta2"}

    def __init__(
        self,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, max_gradient, rho=rho, eps=eps, weight_decay=weight_decay)
