"""Element by element."""

from typing import Any, Protocol

import torch
from torch import Tensor

from opsmith._epilogue import Clamp
from opsmith._ops.library import direct, ops
from opsmith.functional._operands import Output, Quantized, Real, apply, floats

_BINARY_WITH_NUMBER = direct(ops.binary_with_number.default)
_MULTIPLY_ADD = direct(ops.multiply_add.default)
_COMPLEX_MULTIPLY = direct(ops.complex_multiply.default)
_CONVERT = direct(ops.convert.default)
_LOOK_UP = direct(ops.look_up.default)
_UNARY, _BINARY = direct(ops.unary.default), direct(ops.binary.default)
_PLAIN_UNARY, _PLAIN_BINARY = direct(ops.unary_plain.default), direct(ops.binary_plain.default)


class _Unary(Protocol):
    def __call__(self, x: Real, *, output: Output = None) -> Real: ...


class _Binary(Protocol):
    def __call__(
        self,
        a: Real | float,
        b: Real | float,
        *,
        clamp: Clamp = (None, None),
        output: Output = None,
    ) -> Real: ...


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    return function


def _unary(name: str) -> _Unary:
    def function(x: Any, *, output: Output = None) -> Any:
        if isinstance(x, Tensor) and output is None:
            return _PLAIN_UNARY(floats(x), name)
        return apply(_UNARY, x, output, name, 1, None, None)

    named: _Unary = _named(function, name)
    return named


def _binary(name: str) -> _Binary:
    def function(a: Any, b: Any, *, clamp: Clamp = (None, None), output: Output = None) -> Any:
        if isinstance(a, Tensor) and isinstance(b, Tensor) and output is None:
            if clamp == (None, None):
                return _PLAIN_BINARY(floats(a), floats(b), name)
            return _BINARY(floats(a), floats(b), name, *clamp)
        if isinstance(a, Quantized) and isinstance(b, Quantized):
            output = output or (a.scale, a.zero_point)
            scales = (a.scale, a.zero_point, b.scale, b.zero_point, *output)
            return Quantized(_BINARY(a.codes, b.codes, name, *clamp, scales), *output)
        reverse = isinstance(a, int | float)
        x, number = (b, a) if reverse else (a, b)
        if not isinstance(number, int | float) or isinstance(x, int | float):
            raise TypeError(
                f"{name} takes two tensors, two Quantized and an output, or one and a number; "
                f"got {type(a).__name__} and {type(b).__name__}"
            )
        return apply(_BINARY_WITH_NUMBER, x, output, number, name, reverse, *clamp)

    named: _Binary = _named(function, name)
    return named


abs = _unary("abs")
ceil = _unary("ceil")
erf = _unary("erf")
exp = _unary("exp")
floor = _unary("floor")
hardsigmoid = _unary("hardsigmoid")
hardswish = _unary("hardswish")
log = _unary("log")
neg = _unary("neg")
relu = _unary("relu")
round = _unary("round")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
silu = _unary("silu")
sqrt = _unary("sqrt")
square = _unary("square")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
div = _binary("div")
maximum = _binary("maximum")
minimum = _binary("minimum")
mul = _binary("mul")
pow = _binary("pow")
prelu = _binary("prelu")
squared_difference = _binary("squared_difference")
sub = _binary("sub")


def clamp(
    x: Real, min: float | None = None, max: float | None = None, *, output: Output = None
) -> Real:
    return apply(_UNARY, x, output, "clamp", 1, min, max)


def leaky_relu(x: Real, negative_slope: float = 0.01, *, output: Output = None) -> Real:
    return apply(_UNARY, x, output, "leaky_relu", negative_slope, None, None)


def gelu(x: Real, approximate: str = "none", *, output: Output = None) -> Real:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return apply(_UNARY, x, output, "gelu" if approximate == "none" else "gelu_tanh", 1, None, None)


def elu(x: Real, alpha: float = 1, *, output: Output = None) -> Real:
    return apply(_UNARY, x, output, "elu", alpha, None, None)


def multiply_add(x: Tensor, scale: Tensor, bias: Tensor, *, clamp: Clamp = (None, None)) -> Tensor:
    """`x * scale + bias`, with broadcasting."""
    out: Tensor = _MULTIPLY_ADD(floats(x), floats(scale), floats(bias), *clamp)
    return out


def complex_multiply(a: Tensor, b: Tensor) -> Tensor:
    """Of complex64 tensors, or of floats whose last axis is a real and an imaginary part."""
    if a.is_complex():
        a, b = (torch.view_as_real(x.resolve_conj()) for x in (a, b))
        return torch.view_as_complex(complex_multiply(a, b))
    out: Tensor = _COMPLEX_MULTIPLY(floats(a), floats(b))
    return out


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Between float32, float16 and bfloat16. `quantize` and `dequantize` are for codes."""
    if not dtype.is_floating_point:
        raise TypeError(f"convert gives floats, not {dtype}; quantize gives codes")
    out: Tensor = _CONVERT(floats(x), dtype)
    return out


def look_up(x: Tensor, table: Tensor) -> Tensor:
    """`table[x.view(torch.uint8)]`, for a table of 256 one-byte elements."""
    out: Tensor = _LOOK_UP(x, table)
    return out
