"""Rebuilds the buffers that no checkpoint holds, for a model built on the meta device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def rebuild_unsaved(module: nn.Module, initialize: Callable[[Any], Any] | None = None) -> None:
    """Such as a rotary embedding's frequencies. `transformers` and `timm` say how to compute them,
    and those of other models stay on the meta device."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        initialize = module._init_weights  # type: ignore[assignment]
    for child in module.children():
        rebuild_unsaved(child, initialize)
    initialize = getattr(type(module), "init_non_persistent_buffers", initialize)
    unsaved = [
        name
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and buffer.is_meta
    ]
    if not unsaved or initialize is None:
        return
    # A buffer that the initializer passes over shows itself by keeping what it was filled with.
    first, second = (_initialized(module, unsaved, initialize, fill) for fill in (0, 1))
    module._buffers.update({n: first[n] for n in unsaved if torch.equal(first[n], second[n])})


@torch.no_grad()
def _initialized(
    module: nn.Module, names: list[str], initialize: Callable[[Any], Any], fill: int
) -> dict[str, Tensor]:
    # The initializer also draws new weights, so it gets a copy whose weights have no values.
    def shell(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    memo: dict[int, Any] = {id(p): nn.Parameter(shell(p), False) for p in module.parameters()}
    twin = copy.deepcopy(module, memo | {id(b): shell(b) for b in module.buffers()})
    with torch.device("cpu"):
        for name in names:
            twin._buffers[name] = torch.full_like(module.get_buffer(name), fill, device="cpu")
        initialize(twin)
    return {name: twin.get_buffer(name) for name in names}
