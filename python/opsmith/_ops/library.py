"""The compiled operators."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

torch.ops.load_library(str(files("opsmith") / "libopsmith_torch.so"))

ops = torch.ops.opsmith
library = torch.library.Library("opsmith", "FRAGMENT")

Function = TypeVar("Function", bound=Callable[..., Any])


def _on_one_device(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a call to the fake kernel, which would quietly do nothing."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        if len({t.is_meta for t in leaves if isinstance(t, torch.Tensor) and t.dim() > 0}) > 1:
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
    """Registers a gradient formula that returns only the gradients there are, by input position."""

    def register(formula: Function) -> Function:
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            found = formula(ctx, *gradients)
            return tuple(
                found.get(position, [None] * len(needed) if isinstance(needed, list) else None)
                for position, needed in enumerate(ctx.needs_input_grad)
            )

        for name in names:
            torch.library.register_autograd(f"opsmith::{name}", backward, setup_context=keep)
        return formula

    return register


def known_or_dynamic(size: int | None) -> Any:
    """In a fake kernel: the size that the caller gave, or one that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size() if size is None else size


def with_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.new_empty((rows, *tensor.shape[1:]))


def without_gradient(*names: str) -> Callable[[Function], Function]:
    """Like `fake`, for operators whose results never require a gradient."""
    for name in names:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return fake(*names)


def returns_nothing(*names: str) -> None:
    """For operators that only work in place: they have nothing to fake or to differentiate."""
    without_gradient(*names)(lambda *_, **__: None)


def _refuse_gpu(name: str) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{name}: this operator has no GPU kernel, so its tensors must be on the CPU"
        )

    library.impl(name, refuse, "CUDA")


returns_nothing("_use_huge_pages")
for _name in ops._cpu_only_operators():
    _refuse_gpu(_name)
