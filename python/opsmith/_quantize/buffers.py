"""Rebuilds the buffers that no checkpoint holds, for a model built on the meta device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def rebuild_unsaved(model: nn.Module) -> None:
    """Such as a rotary embedding's frequencies. `transformers` and `timm` say how to compute them,
    and those of other models stay on the meta device."""
    unsaved = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and buffer.is_meta
    ]
    if not unsaved:
        return
    # A buffer that no initializer sets shows itself by keeping what it was filled with.
    first, second = (_initialized(model, unsaved, fill) for fill in (0, 1))
    for name in unsaved:
        if not first[name].is_meta and torch.equal(first[name], second[name]):
            _set_buffer(model, name, first[name])


def _set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    model.get_submodule(path)._buffers[attribute] = value


@torch.no_grad()
def _initialized(model: nn.Module, names: list[str], fill: int) -> dict[str, Tensor]:
    # An initializer may also draw new weights, so it gets a copy. Its weights must be on the CPU,
    # where the buffers then go, but they take no memory unless they are written to.
    def shell(tensor: Tensor, device: str = "meta") -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    memo: dict[int, Any] = {id(p): nn.Parameter(shell(p, "cpu"), False) for p in model.parameters()}
    twin = copy.deepcopy(model, memo | {id(buffer): shell(buffer) for buffer in model.buffers()})
    with torch.device("cpu"):
        for name in names:
            _set_buffer(twin, name, torch.full_like(model.get_buffer(name), fill, device="cpu"))
        _initialize(twin, None)
    return {name: twin.get_buffer(name) for name in names}


def _initialize(module: nn.Module, initializer: Callable[[Any], Any] | None) -> None:
    if all(buffer.is_meta for buffer in module.buffers()):
        return
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        initializer = module._init_weights  # type: ignore[assignment]
    for child in module.children():
        _initialize(child, initializer)
    if own := getattr(type(module), "init_non_persistent_buffers", initializer):
        own(module)
