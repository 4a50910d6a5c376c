"""Tells a backward pass that a `GradScaler` has scaled its loss."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opsmith._torch_private import breaks_the_graph
from opsmith._training.backward_pass import BackwardPass


@breaks_the_graph
def _mark(scaled: Any, scaler: torch.amp.GradScaler) -> Any:
    def announce(_: Tensor) -> None:
        BackwardPass.current().scaler = scaler

    if isinstance(scaled, Tensor):
        if scaled.requires_grad:
            scaled.register_hook(announce)
        return scaled
    marked: Iterable[Any] = (_mark(each, scaler) for each in scaled)
    return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked


def _watch(kind: Any) -> None:
    """A subclass may scale without calling its base, as `ShardedGradScaler` does."""
    for subclass in kind.__subclasses__():
        _watch(subclass)
    if (scale := vars(kind).get("scale")) is None:
        return

    @functools.wraps(scale)
    def marking(scaler: torch.amp.GradScaler, *arguments: Any, **keywords: Any) -> Any:
        scaled = scale(scaler, *arguments, **keywords)
        return _mark(scaled, scaler) if scaler.is_enabled() else scaled

    kind.scale = marking


@functools.cache
def watch_scalers() -> None:
    """Wraps `scale` in `GradScaler` and its subclasses, later ones too. Its results stay the same.

    PyTorch has no hook for this, and a scaled gradient looks like any other. Watching for float16
    autocast instead would miss a lookup outside its block, and refuse programs that have no scaler.
    """
    base: Any = torch.amp.GradScaler

    def watch_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        _watch(kind)

    _watch(base)
    base.__init_subclass__ = classmethod(watch_subclass)
