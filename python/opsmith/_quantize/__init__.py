"""Swapping a model's layers for quantized ones."""

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from opsmith._quantize import calibration as calibrating
from opsmith._quantize import dataflow, int8_forward
from opsmith.formats import Block
from opsmith.nn._packed import Activations
from opsmith.nn.conv import Conv2d
from opsmith.nn.quantized_linear import QuantizedLinear, is_conv1d, weight_of

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_(
    model: Model,
    weights: str,
    *,
    activations: Activations = None,
    group_size: int | Block | None = None,
    offsets: bool = False,
    skip: str | Iterable[str] = (),
    calibration: Iterable[calibrating.Sample] | None = None,
) -> Model:
    """Replaces each `nn.Linear`, and each `Conv1D` of `transformers`, with a `QuantizedLinear`, and
    each `nn.Conv2d` and `nn.ConvTranspose2d` with a `Conv2d`.

    In eval mode, a batch norm is folded into the convolution before it. Convolutions take neither
    groups nor offsets: with those, or with `activations`, their weights are int8.

    Subclasses are left alone, since they may compute something else. On the meta device the new
    layers are empty, ready for a `state_dict`. If any layer fails, the model is left as it was.

    Args:
        skip: Names of layers to keep, which may have wildcards, such as "lm_head" or "*.gate".
        calibration: Sample inputs, each a tensor or a tuple of arguments. They fix the range of
            each activation, so that a model with int8 weights stays int8 between its layers.
    """
    layers = _chosen_layers(model, [skip] if isinstance(skip, str) else skip)
    norms = dataflow.foldable_norms(model, set(layers.values()))
    observed = None
    if calibration is not None:
        if weights != "int8" or group_size is not None or offsets:
            raise ValueError("calibration needs 'int8' weights, with no group_size or offsets")
        activations, observed = "int8", calibrating.observe(model, calibration)

    # By layer, so that one which appears under several names stays one.
    replacements: dict[torch.nn.Module, torch.nn.Module] = {
        norm: torch.nn.Identity() for norm in norms.values()
    }
    for name, layer in layers.items():
        if layer not in replacements:
            try:
                replacements[layer] = _quantized(
                    layer, norms.get(layer), weights, activations, group_size, offsets
                )
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"layer {name!r}: {error}") from None
    forward = observed and int8_forward.build(model, observed, replacements)

    folded = set(norms.values())
    for name, module in list(model.named_modules(remove_duplicate=False)):
        _turn_off_fused_paths(module)
        if name in layers or module in folded:
            model.set_submodule(name, replacements[module].train(module.training))
    if forward:
        forward.install(model)
    return model


def _chosen_layers(model: torch.nn.Module, skip: Iterable[str]) -> dict[str, torch.nn.Module]:
    layers = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if name
        and (type(layer) is torch.nn.Linear or is_conv1d(layer) or dataflow.is_convolution(layer))
    }
    if not layers:
        raise ValueError(
            "the model contains no linear layer or convolution; for one layer, use from_float of "
            "QuantizedLinear or Conv2d"
        )
    kept: set[str] = set()
    for pattern in skip:
        if not (matches := fnmatch.filter(layers, pattern)):
            raise ValueError(f"skip has {pattern!r}, which names no linear layer or convolution")
        kept.update(matches)
    return {name: layer for name, layer in layers.items() if name not in kept}


def _quantized(
    layer: Any,
    norm: torch.nn.BatchNorm2d | None,
    weights: str,
    activations: Activations,
    group_size: int | Block | None,
    offsets: bool,
) -> torch.nn.Module:
    if not dataflow.is_convolution(layer):
        return QuantizedLinear._from_weight(
            weight_of(layer), layer.bias, weights, activations, group_size, offsets
        )
    if group_size is not None or offsets or (activations and weights != "uint8"):
        weights = "int8"
    return Conv2d.from_float(layer, weights, activations=activations, batch_norm=norm)


def _turn_off_fused_paths(module: torch.nn.Module) -> None:
    """PyTorch's encoder would hand its layers' float weights to one kernel, and not call them."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False
