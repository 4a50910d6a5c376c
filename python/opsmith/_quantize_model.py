"""Swapping a model's layers for quantized ones."""

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from opsmith.formats import Block
from opsmith.nn.quantized_linear import Activations, QuantizedLinear, is_conv1d, weight_of

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_(
    model: Model,
    weights: str,
    *,
    activations: Activations = None,
    group_size: int | Block | None = None,
    offsets: bool = False,
    skip: str | Iterable[str] = (),
) -> Model:
    """Replaces each `nn.Linear`, and each `Conv1D` of `transformers`, with a `QuantizedLinear`.

    Subclasses are left alone, since they may compute something else. On the meta device the new
    layers are empty, ready for a `state_dict`. If any layer fails, the model is left as it was.

    Args:
        skip: Names of layers to keep, which may have wildcards, such as "lm_head" or "*.gate".
    """
    named = dict(model.named_modules(remove_duplicate=False))
    layers = {
        name: layer
        for name, layer in named.items()
        if name and (type(layer) is torch.nn.Linear or is_conv1d(layer))
    }
    if not layers:
        raise ValueError(
            "the model contains no linear layer; for one layer, use QuantizedLinear.from_float"
        )
    kept: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := fnmatch.filter(layers, pattern)):
            raise ValueError(f"skip has {pattern!r}, which names no linear layer")
        kept.update(matches)

    # By layer, so that one which appears under several names stays one.
    replacements: dict[torch.nn.Module, QuantizedLinear] = {}
    for name, layer in layers.items():
        if name not in kept and layer not in replacements:
            bias: Any = layer.bias
            try:
                quantized = QuantizedLinear._from_weight(
                    weight_of(layer), bias, weights, activations, group_size, offsets
                )
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            replacements[layer] = quantized.train(layer.training)
    for name in layers.keys() - kept:
        model.set_submodule(name, replacements[layers[name]])
    for module in named.values():
        _turn_off_fused_paths(module)
    return model


def _turn_off_fused_paths(module: torch.nn.Module) -> None:
    """PyTorch's encoder would hand its layers' float weights to one kernel, and not call them."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False
