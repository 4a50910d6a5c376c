"""What the modules that look up many tables in one call have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

Pooling = Literal["sum", "mean", "none"]
BoundsCheck = Literal["fatal", "warning", "ignore"]
BatchSizes = Sequence[int] | Sequence[Sequence[int]]

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


Value = TypeVar("Value")


class ModuleOfTables(torch.nn.Module):
    """Its children are its tables. It keeps facts about them, so `add_module` sees each change."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)


class _ByName(dict[str, Value]):
    assign: Callable[[str, Value], None]

    def __setitem__(self, name: str, value: Value) -> None:
        check_choice("name", name, list(self))
        self.assign(name, value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **more: Any) -> None:
        for name, value in dict(*others, **more).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def by_name(values: dict[str, Value], assign: Callable[[str, Value], None]) -> dict[str, Value]:
    """A dictionary of something that each table has, which passes assignments on to the module."""
    if torch.compiler.is_compiling():
        return values
    passing_on = _ByName(values)
    passing_on.assign = assign
    return passing_on


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_features(widths: Mapping[str, int], features: Sequence[str], pooling: Pooling) -> None:
    if not widths or not features:
        raise ValueError("there must be at least one table and one feature")
    for name in widths:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a table's name must be text without '.', got {name!r}")
    for name in features:
        if name not in widths:
            raise ValueError(f"features names {name!r}, which is not one of the tables")
    used = {name: widths[name] for name in features}
    if pooling == "none" and len(set(used.values())) > 1:
        raise ValueError(f"pooling 'none' needs tables of one width, got {used}")


def flat_batch_sizes(batch_sizes: BatchSizes | None, features: int) -> Sequence[int]:
    if batch_sizes is None:
        return ()
    per_rank = [size if isinstance(size, Sequence) else [size] for size in batch_sizes]
    ranks = {len(sizes) for sizes in per_rank}
    if len(per_rank) != features or len(ranks) != 1 or 0 in ranks:
        raise ValueError(
            f"batch_sizes must give each of the {features} features a size, or "
            f"equally many sizes, got {batch_sizes}"
        )
    return [size for sizes in per_rank for size in sizes]


def float_sample_weights(per_sample_weights: Tensor | None, pooling: str) -> Tensor | None:
    if per_sample_weights is None:
        return None
    if pooling == "none":
        raise ValueError("per_sample_weights need pooling 'sum' or 'mean'")
    return per_sample_weights.float()
