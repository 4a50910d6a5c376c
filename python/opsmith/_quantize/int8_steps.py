"""What stands in for PyTorch's functions and methods when their operands are 8-bit codes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as stock

from opsmith import functional
from opsmith._epilogue import Clamp
from opsmith._ops.library import ops
from opsmith._torch_private import native_pad
from opsmith.functional import Quantized
from opsmith.functional._operands import Output, Pair, Quantization, codes_of, move, pair
from opsmith.nn import Conv2d, QuantizedLinear

Step = Callable[..., Any]


def to_floats(x: Quantized, dtype: torch.dtype, contiguous: bool) -> Tensor:
    """In the layout that the float model had, since a `view` of it may follow."""
    if contiguous and not x.codes.is_contiguous():
        x = functional.permute(x, range(x.codes.dim()))
    return x.dequantize(dtype)


def dtype_of(layer: Conv2d | QuantizedLinear) -> torch.dtype:
    dtype: torch.dtype = layer.weight.dtype
    return dtype


def to_codes(x: Tensor, output: Quantization) -> Quantized:
    return Quantized(ops._calibrated_codes.default(x.detach(), *output), *output)


def convolve(layer: Conv2d, x: Quantized, output: Quantization, clamp: Clamp) -> Quantized:
    return layer.forward_static(x, output, clamp=clamp)


def linear(layer: QuantizedLinear, x: Quantized, output: Quantization, clamp: Clamp) -> Quantized:
    return Quantized(
        layer.forward_static(
            x.codes, x.scale, x.zero_point, *output, clamp=codes_of(clamp, output)
        ),
        *output,
    )


def same(x: Quantized, **_: Any) -> Quantized:
    return x


def moved(x: Quantized, method: str, *arguments: Any, **keywords: Any) -> Quantized:
    return move(x, lambda codes: getattr(codes, method)(*arguments, **keywords))


def dropout(x: Quantized, p: float = 0.5, training: bool = True) -> Quantized:
    if training:
        raise ValueError("it drops elements")
    return x


def max_pool2d(
    x: Quantized, *arguments: Any, return_indices: bool = False, **keywords: Any
) -> Quantized:
    return functional.max_pool2d(x, *arguments, **keywords)


def avg_pool2d(
    x: Quantized,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
    *,
    output: Output,
) -> Quantized:
    if divisor_override is not None:
        raise ValueError("it has a divisor of its own")
    return functional.avg_pool2d(
        x, kernel_size, stride, padding, ceil_mode, count_include_pad, output=output
    )


def adaptive_avg_pool2d(x: Quantized, output_size: Pair, *, output: Output) -> Quantized:
    if pair("output_size", output_size) != (1, 1):
        raise ValueError("it is not global")
    return functional.global_avg_pool2d(x, output=output)


def interpolate(
    x: Quantized,
    size: Pair | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Quantized:
    if size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        if any(factor != int(factor) for factor in factors):
            raise ValueError("its factor is not whole")
        size = [
            int(factor) * pixels for factor, pixels in zip(factors, x.codes.shape[2:], strict=True)
        ]
    if mode != "bilinear" or antialias:
        raise ValueError("it is not plain bilinear")
    return functional.resize_bilinear(x, size, bool(align_corners))


def pad(
    x: Quantized, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Quantized:
    if mode != "constant" or value:
        raise ValueError("it does not pad with zeros")
    return functional.pad(x, pad)


def cat(tensors: Sequence[Quantized], dim: int = 0, *, output: Quantization) -> Quantized:
    return Quantized(
        torch.cat([functional.quantize(x, *output).codes for x in tensors], dim), *output
    )


def _forms(name: str, *more: Any) -> list[Any]:
    """The function, method and operator of this name, which a graph may call."""
    return [name, *more, *(getattr(m, name) for m in (torch, stock, operator) if hasattr(m, name))]


_ARITHMETIC = "add sub mul elu hardsigmoid hardswish leaky_relu mean sigmoid silu tanh".split()  # noqa: SIM905
_MOVES = ("flatten", "reshape", "squeeze", "unsqueeze", "permute", "transpose")

# These give values of a new range, so they take its quantization as `output`.
COMPUTING: dict[Any, Step] = {
    **{form: getattr(functional, name) for name in _ARITHMETIC for form in _forms(name)},
    torch.cat: cat,
    stock.avg_pool2d: avg_pool2d,
    stock.adaptive_avg_pool2d: adaptive_avg_pool2d,
}
TAKES_CLAMP = (functional.add, functional.sub, functional.mul)
KEEPING: dict[Any, Step] = {
    "contiguous": same,
    stock.dropout: dropout,
    stock.dropout2d: dropout,
    stock.max_pool2d: max_pool2d,
    stock.interpolate: interpolate,
    stock.pad: pad,
    native_pad: pad,
    stock.channel_shuffle: functional.channel_shuffle,
    stock.pixel_shuffle: functional.pixel_shuffle,
    stock.pixel_unshuffle: functional.pixel_unshuffle,
}
# The tensor's method that does the same to codes.
MOVING: dict[Any, str] = {
    "view": "reshape",
    **{form: name for name in _MOVES for form in _forms(name)},
}


def asks_for_shape(node: fx.Node) -> bool:
    return node.target in ("size", "dim") or (
        node.target is getattr and node.args[1] in ("shape", "ndim")
    )


def clamp_of(node: fx.Node) -> Clamp | None:
    """The bounds, if the node is a clamp to constants."""
    if node.op not in ("call_function", "call_method") or len(node.all_input_nodes) != 1:
        return None
    if node.target in _forms("relu", "relu_", torch.relu_):
        return 0, None
    if node.target is stock.relu6:
        return 0, 6
    if node.target is stock.hardtanh:
        bounds: Any = {"min_val": -1, "max_val": 1, **node.kwargs}
        return (bounds["min_val"], bounds["max_val"]) if len(node.args) == 1 else None
    return None
