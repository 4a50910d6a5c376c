"""Lets `FlopCounterMode` count an accelerated model's products, as it did the stock model's."""

from collections.abc import Callable

import torch
from torch.utils.flop_counter import register_flop_formula

from opsmith._ops.library import ops


def _counts(name: str, products: Callable[..., int]) -> None:
    """Tells `FlopCounterMode` an operator's multiply-adds, from the shapes of its arguments."""
    register_flop_formula(getattr(ops, name))(lambda *shapes, **_: 2 * products(*shapes))


def _pairs(sparse: torch.Size) -> int:
    return sparse.numel() * (sparse[1] + 1)


def _crossings(x: torch.Size, down: torch.Size | None, up: torch.Size) -> int:
    return x[0] * up.numel() * (1 if down is None else 2)


_counts("dot_interaction", lambda _, sparse, *__: _pairs(sparse) // 2)
_counts("dot_interaction_backward", lambda *shapes: _pairs(shapes[2]))
_counts("dense_layer", lambda x, weight, *_: x.numel() * weight[0])
_counts("dense_layer_backward", lambda *given: given[2].numel() * given[3][0] * sum(given[6:]))
_counts("cross_layer", lambda *shapes: _crossings(*shapes[1:4]))
_counts("cross_layer_backward", lambda *shapes: 2 * _crossings(*shapes[4:7]))
