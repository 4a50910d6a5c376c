"""The compiled operators."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

import torch

torch.ops.load_library(str(files("opsmith") / "libopsmith_torch.so"))

ops = torch.ops.opsmith
library = torch.library.Library("opsmith", "FRAGMENT")

Function = TypeVar("Function", bound=Callable[..., Any])


def fake(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the fake kernel of these operators."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_fake(f"opsmith::{name}", function)
        return function

    return register


def returns_nothing(*names: str) -> None:
    """For operators that only work in place: they have nothing to fake or to differentiate."""
    for name in names:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    fake(*names)(lambda *_, **__: None)


returns_nothing("_use_huge_pages")
