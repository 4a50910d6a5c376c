"""A forward pass may have inputs that need a gradient, but a backward one must not drop it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def without_gradient(compute: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """The result of `compute`, through which a backward pass to `inputs` raises."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        guarded: Tensor = _NoBackward.apply(compute, *inputs)
        return guarded
    return compute()


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("opsmith's collectives are for inference, and have no gradient")
