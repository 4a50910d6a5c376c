"""Weights that a layer derives from other parameters: normalised, pruned or parametrized ones."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from opsmith import _torch_private as private


def deriving_hooks(layer: nn.Module) -> dict[int, str]:
    """By its number, the tensor that each of PyTorch's own hooks sets before every call."""
    return {
        number: private.pruned_name(hook) if isinstance(hook, BasePruningMethod) else hook.name
        for number, hook in layer._forward_pre_hooks.items()
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)
    }


@torch.no_grad()
def current(layer: nn.Module, name: str) -> Any:
    """The tensor that the layer's next call would use. The layer is left as it is."""
    if parametrize.is_parametrized(layer, name):
        # In training, a spectral norm changes its buffers each time that it runs.
        return copy.deepcopy(layer.parametrizations[name])()  # type: ignore[index, operator]
    if name not in (hooks := deriving_hooks(layer)).values():
        return getattr(layer, name)
    # The attribute is only refreshed by a call, so after a checkpoint is loaded it is stale.
    twin = private.shallow_copy(layer)
    twin._buffers = {key: x if x is None else x.clone() for key, x in layer._buffers.items()}
    for number in hooks:
        layer._forward_pre_hooks[number](twin, ())
    return getattr(twin, name)


def sources(layer: nn.Module) -> set[str]:
    """The parameters that PyTorch's hooks derive `weight` from."""
    if "weight" not in deriving_hooks(layer).values():
        return set()
    return {name for name in layer._parameters if name.startswith("weight_")}


def is_fixed(layer: nn.Module) -> bool:
    """Whether `weight` is derived only in PyTorch's own ways, which always give the same value."""
    if not parametrize.is_parametrized(layer):
        return "weight" in deriving_hooks(layer).values()
    parametrizations: Any = layer.parametrizations
    return list(parametrizations) == ["weight"] and all(
        type(step).__module__ == "torch.nn.utils.parametrizations"
        for step in parametrizations["weight"]
    )


def forget_derivation(twin: nn.Module) -> None:
    """Removes what derived `weight` from a shallow copy of a layer. Other hooks stay."""
    twin.__class__ = parametrize.type_before_parametrizations(twin)
    twin._modules.pop("parametrizations", None)
    twin._forward_pre_hooks = type(twin._forward_pre_hooks)(twin._forward_pre_hooks)
    for number, name in deriving_hooks(twin).items():
        if name.startswith("weight"):
            del twin._forward_pre_hooks[number]
    for holder in (twin._parameters, twin._buffers, vars(twin)):
        for name in [name for name in holder if name.startswith("weight")]:
            del holder[name]
    private.drop_checkpoint_hooks(twin, "torch.nn.utils.")
