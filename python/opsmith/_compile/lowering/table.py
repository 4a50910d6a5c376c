"""The table of lowerings, and what they share.

A lowering takes a `Builder`, and then all of the operator's arguments in the order of its schema,
with defaults filled in. Tensors come as values, and symbolic numbers as sympy expressions. It gives
a value for each result, and may raise `UnsupportedError`. Results are cast to the traced type.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from opsmith._compile.builder import Value
from opsmith._compile.sizes import UnsupportedError

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
"""An operator goes by its name, since FBGEMM's exist only once that has been imported."""

COMPOSITES: set[str] = set()
"""Those of the names that are lowered only in a trace that has not been decomposed."""


def lowering_of(operator: Any) -> Callable[..., Any] | None:
    return LOWERINGS.get(operator.name() if hasattr(operator, "overloadpacket") else operator)


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Each of the names, between spaces, is an operator, with its overload unless that is the
    default. One that is not ATen's has its library before it, as in "fbgemm::offsets_range"."""

    def register(lowering: Lowering) -> Lowering:
        for name in names.split():
            LOWERINGS[name if "::" in name else f"aten::{name}"] = lowering
        return lowering

    return register


def lowers_composite(names: str) -> Callable[[Lowering], Lowering]:
    COMPOSITES.update(f"aten::{name}" for name in names.split())
    return lowers(names)


def require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def require_float32(*values: Value | None) -> None:
    require(all(x is None or x.dtype == torch.float32 for x in values), "only float32")


def fixed(*numbers: Any) -> None:
    require(all(isinstance(n, int | float | None) for n in numbers), "a symbolic setting")


def axis_of(dim: int, x: Value) -> int:
    return dim % max(x.rank, 1)


def axes_of(dims: int | Sequence[int] | None, x: Value) -> list[int]:
    """No axes at all mean every one."""
    given = [dims] if isinstance(dims, int) else dims
    return sorted(axis_of(dim, x) for dim in given) if given and x.rank else list(range(x.rank))


def repeated(values: int | Sequence[int], count: int) -> list[int]:
    """A setting for each axis, of which PyTorch lets one stand for all."""
    given = [values] if isinstance(values, int) else list(values)
    fixed(*given)
    return given * (count // len(given))
