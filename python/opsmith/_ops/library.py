"""The compiled operators, and the means to give them fake kernels and derivatives."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, TypeVar

import torch

from opsmith import _contract
from opsmith._contract import derivatives
from opsmith._contract.direct import direct
from opsmith._contract.signature import tensors_in

__all__ = ["direct", "library", "ops"]

torch.ops.load_library(str(files("opsmith") / "libopsmith_torch.so"))

ops = torch.ops.opsmith
library = torch.library.Library("opsmith", "FRAGMENT")

_integer_results: set[str] = set()

Function = TypeVar("Function", bound=Callable[..., Any])


def _on_one_device(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a call to the fake kernel, which would quietly do nothing."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        if len({t.is_meta for t in tensors_in((*args, *kwargs.values())) if t.dim() > 0}) > 1:
            raise RuntimeError(f"{name}: some tensors are on the meta device, and others are not")
        return function(*args, **kwargs)

    return checked


def fake(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the fake kernel of these operators."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_fake(f"opsmith::{name}", _on_one_device(name, function))
        return function

    return register


def differentiate(keep: Callable[..., None], *names: str) -> Callable[[Function], Function]:
    """Registers a gradient formula, as `derivatives.Gradient` describes it.

    A backward pass raises if it needs a gradient that the formula leaves out.
    """

    def register(formula: Function) -> Function:
        derivatives.GRADIENTS.update(dict.fromkeys(names, derivatives.Gradient(keep, formula)))
        return formula

    return register


def of_first_result(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient formula of an operator whose later results only serve its backward pass. Its
    keeper turns off the materializing of gradients, and a pass through those results raises."""

    def whole(ctx: Any, gradient: torch.Tensor | None, *later: Any) -> Any:
        if any(each is not None for each in later):
            return {}
        return dict.fromkeys(range(len(ctx.needed))) if gradient is None else formula(ctx, gradient)

    return whole


def push_forward(*names: str) -> Callable[[Function], Function]:
    """Registers a forward-mode formula, as `derivatives.TANGENTS` describes it."""

    def register(formula: Function) -> Function:
        derivatives.TANGENTS.update(dict.fromkeys(names, formula))
        return formula

    return register


def apply_to_tangents(operator: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The forward-mode formula of an operator that is linear in all its float tensors at once."""

    def filled(given: Any, tangent: Any) -> Any:
        if isinstance(given, list):
            return list(map(filled, given, tangent))
        missing = tangent is None and given is not None
        return torch.zeros_like(given) if missing else tangent

    return operator(*map(filled, inputs, tangents))


def gives_integers(*names: str) -> None:
    """Spares operators with no float result the cost of an Autograd kernel."""
    _integer_results.update(names)


def known_or_dynamic(size: int | None) -> Any:
    """In a fake kernel: the size that the caller gave, or one that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size() if size is None else size


def with_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.new_empty((rows, *tensor.shape[1:]))


# An operator has no derivative until it is given one, so nothing more needs to be said.
without_gradient = fake


def returns_nothing(*names: str) -> None:
    """For operators that only work in place, and so have nothing to fake."""
    fake(*names)(lambda *_, **__: None)


def enforce_contract() -> None:
    """On every operator in a C++ `Family`."""
    for name in ops._call_counts()[0]:
        operator = getattr(ops, name).default
        _contract.enforce(library, operator, differentiable=name not in _integer_results)


def _refuse_gpu(name: str) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{name}: this operator has no GPU kernel, so its tensors must be on the CPU"
        )

    library.impl(name, refuse, "CUDA")


returns_nothing("_use_huge_pages")
for _name in ops._cpu_only_operators():
    _refuse_gpu(_name)
