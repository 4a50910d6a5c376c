"""Tells a backward pass that a `GradScaler` has scaled its loss."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opsmith._training.backward_pass import BackwardPass


def _mark(scaled: Any, scaler: torch.amp.GradScaler) -> Any:
    def announce(_: Tensor) -> None:
        BackwardPass.current().scaler = scaler

    if isinstance(scaled, Tensor):
        if scaled.requires_grad:
            scaled.register_hook(announce)
        return scaled
    marked: Iterable[Any] = (_mark(each, scaler) for each in scaled)
    return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked


@functools.cache
def watch_scalers() -> None:
    """Wraps `GradScaler.scale`, whose results stay as they are.

    PyTorch has no hook for this, and a scaled gradient looks like any other. Watching for float16
    autocast instead would miss a lookup outside its block, and refuse programs that have no scaler.
    """
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def marking(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        return torch.compiler.disable(_mark)(scaled, scaler) if scaler.is_enabled() else scaled

    torch.amp.GradScaler.scale = marking  # type: ignore[method-assign,assignment]
