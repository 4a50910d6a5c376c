"""Operators that work element by element, and those that make tensors from numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opsmith._compile.builder import Builder, Value, computed_as, real
from opsmith._compile.lowering.table import fixed, lowers, require
from opsmith._compile.sizes import is_symbolic


def _simple(function: str) -> Callable[..., Value]:
    return lambda g, *operands: g.apply(function, *(g.operand(x, g.dtype) for x in operands))


for _name in (
    *"abs neg sqrt rsqrt hardsigmoid hardswish sigmoid silu tanh exp log erf expm1 log1p".split(),  # noqa: SIM905
    *"sin cos tan asin acos atan sinh cosh asinh acosh atanh atan2 minimum maximum".split(),  # noqa: SIM905
):
    lowers(_name)(_simple(_name))
for _name in ("mul", "div", "remainder", "fmod"):
    lowers(f"{_name}.Tensor {_name}.Scalar")(_simple(_name))
for _name in ("and", "or", "xor"):
    lowers(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(_simple(f"bit_{_name}"))
lowers(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar"
)(_simple("shift_left"))
lowers(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar "
    "__rshift__.Tensor __rshift__.Scalar"
)(_simple("shift_right"))


def _rounding(function: str) -> Callable[..., Value]:
    return lambda g, x: g.apply(function, x) if x.dtype.is_floating_point else x


for _name in ("round", "trunc", "ceil", "floor"):
    lowers(_name)(_rounding(_name))


def _sum(function: str) -> Callable[..., Value]:
    def lower(g: Builder, a: Any, b: Any, alpha: Any) -> Value:
        term = g.operand(b, g.dtype)
        term = term if alpha == 1 else g.apply("mul", term, alpha)
        return g.apply(function, g.operand(a, g.dtype), term)

    return lower


lowers("add.Tensor add.Scalar")(_sum("add"))
lowers("sub.Tensor sub.Scalar")(_sum("sub"))


@lowers("div.Tensor_mode div.Scalar_mode")
def _divide(g: Builder, a: Any, b: Any, rounding: str | None) -> Value:
    return _simple(f"{rounding}_div" if rounding else "div")(g, a, b)


@lowers("reciprocal")
def _reciprocal(g: Builder, x: Value) -> Value:
    return g.apply("div", 1, g.cast(x, g.dtype))


@lowers("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(g: Builder, base: Any, exponent: Any) -> Value:
    x = g.operand(base, g.dtype)
    if exponent in (2, 3):
        square = g.apply("square", x)
        return square if exponent == 2 else g.apply("mul", square, x)
    if exponent in (0.5, -0.5):
        return g.apply("sqrt" if exponent > 0 else "rsqrt", x)
    return g.apply("pow", x, g.operand(exponent, g.dtype))


lowers("exp2")(lambda g, x: _power(g, 2.0, x))


for _name, _base in (("log2", 2), ("log10", 10)):
    lowers(_name)(lambda g, x, base=_base: g.apply("div", _simple("log")(g, x), math.log(base)))


@lowers("sign")
def _sign(g: Builder, x: Value) -> Value:
    if x.dtype == torch.bool:
        return x
    above, below = (g.cast(g.apply("less", *pair), x.dtype) for pair in ((0, x), (x, 0)))
    return g.apply("sub", above, below)


# Activations.


@lowers("clamp clamp.Tensor hardtanh")
def _clamp(g: Builder, x: Value, low: Any, high: Any) -> Value:
    x = g.cast(x, g.dtype)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    numbers = all(isinstance(bound, int | float) for bound in bounds)
    if numbers and x.dtype == torch.float32 and bounds[0] <= bounds[1]:
        return g.apply("clamp", x, bounds={"min": real(bounds[0]), "max": real(bounds[1])})
    for function, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else g.apply(function, x, g.operand(bound, x.dtype))
    return x


lowers("relu")(lambda g, x: _clamp(g, x, 0, None))
lowers("relu6")(lambda g, x: _clamp(g, x, 0, 6))
lowers("gelu")(lambda g, x, form: g.apply("gelu_tanh" if form == "tanh" else "gelu", x))


@lowers("leaky_relu")
def _leaky_relu(g: Builder, x: Value, slope: float) -> Value:
    fixed(slope)
    if x.dtype == torch.float32:
        return g.apply("leaky_relu", x, alpha=real(slope))
    return g.apply("where", g.apply("less", x, 0), g.apply("mul", x, slope), x)


@lowers("elu")
def _elu(g: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    fixed(alpha, scale, input_scale)
    if x.dtype == torch.float32 and input_scale == 1:
        result = g.apply("elu", x, alpha=real(alpha))
    else:
        below = g.apply("mul", g.apply("expm1", g.apply("mul", x, input_scale)), alpha)
        result = g.apply("where", g.apply("less", x, 0), below, x)
    return result if scale == 1 else g.apply("mul", result, scale)


# Comparisons and logic.


def _common_dtype(*operands: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty((1,) * min(x.rank, 1), dtype=x.dtype, device="meta")
        return (1 if x.is_integer else 1.0) if is_symbolic(x) else x

    return torch.result_type(*map(stand_in, operands))


def _comparison(function: str, swapped: bool) -> Callable[..., Value]:
    def lower(g: Builder, a: Any, b: Any) -> Value:
        operands = [g.operand(x, _common_dtype(a, b)) for x in (a, b)]
        return g.apply(function, *(reversed(operands) if swapped else operands))

    return lower


for _name, _function in {
    **{"eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "less", "ge": "less_equal"},
}.items():
    lowers(f"{_name}.Tensor {_name}.Scalar")(_comparison(_function, _name in ("gt", "ge")))


def _logical(function: str) -> Callable[..., Value]:
    return lambda g, a, b: g.apply(function, g.cast(a, torch.bool), g.cast(b, torch.bool))


for _name in ("and", "or", "xor"):
    lowers(f"logical_{_name}")(_logical(f"bit_{_name}"))
lowers("logical_not")(lambda g, x: g.apply("equal", x, 0))
lowers("bitwise_not")(lambda g, x: g.apply("bit_xor", x, -1))
lowers("isnan")(lambda g, x: g.apply("not_equal", x, x))


@lowers("isinf")
def _is_infinite(g: Builder, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return g.apply("not_equal", x, x)
    return g.apply("equal", g.apply("abs", x), math.inf)


@lowers("where.self")
def _where(g: Builder, chosen: Value, a: Any, b: Any) -> Value:
    return g.apply("where", g.cast(chosen, torch.bool), *(g.operand(x, g.dtype) for x in (a, b)))


@lowers("_assert_async _assert_async.msg")
def _check(g: Builder, x: Value, message: str = "an assertion of the model failed") -> Value:
    return g.add("check", [g.cast(x, torch.bool)], torch.bool, x.shape, message=message)


lowers("masked_fill.Scalar masked_fill.Tensor")(lambda g, x, mask, value: _where(g, mask, value, x))


# Conversions, and tensors made from numbers.


@lowers("_to_copy")
def _convert(g: Builder, x: Value, *_: Any) -> Value:
    wanted: torch.dtype = g.result.dtype
    # A cast to 16 bits rounds, although the program then goes on in float32.
    return g.cast(g.cast(x, wanted), computed_as(wanted))


lowers("clone alias detach lift_fresh_copy")(lambda g, x, *_: x)
lowers("copy")(lambda g, _, source, *__: g.expand(_convert(g, source), g.shape))


def _filled(g: Builder, value: Any) -> Value:
    return g.expand(_convert(g, g.operand(value, g.dtype)), g.shape)


lowers("full full_like fill.Scalar fill.Tensor")(lambda g, _, value, *__: _filled(g, value))
lowers("scalar_tensor")(lambda g, value, *_: _filled(g, value))
lowers("empty.memory_format empty_strided empty_permuted")(lambda g, *_: _filled(g, 0))


@lowers("arange.start_step")
def _arange(g: Builder, start: Any, _: Any, step: Any, *__: Any) -> Value:
    require(g.dtype != torch.bool, "a range of bools")
    numbers = g.cast(
        g.arange(g.shape[0]), torch.float64 if g.dtype.is_floating_point else torch.int64
    )
    numbers = numbers if step == 1 else g.apply("mul", numbers, step)
    return numbers if start == 0 else g.apply("add", numbers, start)
