"""PyTorch's own layers, on our kernels."""

import itertools
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from opsmith import _torch_private as private
from opsmith._accelerate.faster import Faster, are_ours, dtype_of_products
from opsmith._ops.library import direct, ops
from opsmith._seeds import fresh_seed

_dense_layer, _dropout = direct(ops.dense_layer.default), direct(ops.dropout.default)

_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((nn.ReLU, torch.relu, functional.relu), "relu"),
    **dict.fromkeys((nn.Sigmoid, torch.sigmoid, functional.sigmoid), "sigmoid"),
    **dict.fromkeys((nn.Tanh, torch.tanh, functional.tanh), "tanh"),
}

# Recording a call's history in Python costs about a tenth of a millisecond. These are the sizes at
# which our kernels had saved that much on Zen 3.
_LEAST_DROPPED = 1 << 14
_LEAST_FLOAT32_WORK, _LEAST_NARROW_PRODUCTS = 1 << 25, 1 << 16


def _repays(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> bool:
    if dtype != torch.float32:
        return rows * inputs * outputs >= _LEAST_NARROW_PRODUCTS
    # We gain most where there are few rows for each weight, or few inputs for each output.
    return (rows + 16) * (inputs + 64) * outputs >= _LEAST_FLOAT32_WORK


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor | None:
    """`functional.linear` and the activation, or None if the call is better left to PyTorch."""
    if not are_ours(x, weight, bias) or (dtype := dtype_of_products(x, weight, bias)) is None:
        return None
    # Among these are the calls that are wrong, for which PyTorch has its own message.
    if x.dim() == 0 or weight.dim() != 2 or x.size(-1) != weight.size(1):
        return None
    if x.numel() == 0 or not _repays(x.numel() // x.size(-1), x.size(-1), weight.size(0), dtype):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    out: Tensor = _dense_layer(x, weight, bias, activation, dtype)
    return out


def _name_of(activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        return _ACTIVATIONS.get(type(activation)) if private.only_forwards(activation) else None
    return next((name for known, name in _ACTIVATIONS.items() if known is activation), None)


def activated(layer: Any, activation: Any, x: Tensor) -> Tensor | None:
    """Calls a linear layer and its activation as one, or gives None if something would notice."""
    if type(layer) is not Linear or not private.only_forwards(layer):
        return None
    name = _name_of(activation)
    return (
        None
        if name is None or isinstance(x, fx.Proxy)
        else linear(x, layer.weight, layer.bias, name)
    )


def has_activated_layer(sequence: Any) -> bool:
    pairs = itertools.pairwise(sequence)
    return any(isinstance(a, nn.Linear) and type(b) in _ACTIVATIONS for a, b in pairs)


def _as_leaf(module: nn.Module, x: Any) -> Tensor:
    """torch.fx records a call of one of PyTorch's layers without looking inside, and so a traced
    dropout still follows `eval()`. It looks inside ours, which therefore record their own call."""
    out: Tensor = x.tracer.create_proxy("call_module", x.tracer.path_of_module(module), (x,), {})
    return out


def _is_inner_proxy(module: nn.Module, x: Any) -> bool:
    return isinstance(x, fx.Proxy) and getattr(x.tracer, "root", module) is not module


class Linear(Faster, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _is_inner_proxy(self, input):
            return _as_leaf(self, input)
        weight, bias = self.weight, self.bias
        out = linear(input, weight, bias)
        return functional.linear(input, weight, bias) if out is None else out


class Sequential(Faster, nn.Sequential):
    # It has no annotations, as the original has none: torch.fx would copy them for TorchScript.
    def forward(self, input):  # type: ignore[no-untyped-def]
        layers, position = list(self), 0
        while position < len(layers):
            pair = layers[position : position + 2]
            out = activated(pair[0], pair[1], input) if len(pair) == 2 else None
            input, position = (pair[0](input), position + 1) if out is None else (out, position + 2)
        return input


class Dropout(Faster, nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if _is_inner_proxy(self, input):
            return _as_leaf(self, input)
        if not (self.training and 0 < self.p < 1 and are_ours(input)):
            return super().forward(input)
        if input.numel() < _LEAST_DROPPED:
            return super().forward(input)
        if input.is_contiguous():
            out: Tensor = _dropout(input, fresh_seed(), self.p)
        else:
            # The result keeps the input's layout, as PyTorch's does.
            order = list(input.dim_order())
            out = _dropout(input.permute(order), fresh_seed(), self.p)
            out = out.permute([order.index(axis) for axis in range(input.dim())])
        return input.copy_(out) if self.inplace else out
