"""Products, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opsmith._compile.builder import Builder, Value, broadcast, real
from opsmith._compile.lowering.reductions import moments
from opsmith._compile.lowering.table import fixed, lowers, require, require_float32
from opsmith._compile.sizes import Size, floor_divide


def _transposed(g: Builder, x: Value) -> Value:
    return g.move_axis(x, x.rank - 1, x.rank - 2)


def _is_prepared(weights: Value) -> bool:
    return weights.is_constant and weights.rank == 2 and weights.dtype == torch.float32


@lowers("linear")
def _linear(g: Builder, x: Value, weights: Value, bias: Value | None) -> Value:
    if not _is_prepared(weights) or 0 in weights.shape:
        product = _product(g, x, _transposed(g, weights) if weights.rank == 2 else weights)
        return g.apply("add", product, bias) if bias else product
    own = bias if bias and bias.is_constant and bias.shape == weights.shape[:1] else None
    shape = (*x.shape[:-1], weights.shape[0])
    result = g.add("linear", [x, weights, own], x.dtype, shape, **g.quantization_of(weights))
    return g.apply("add", result, bias) if bias and not own else result


def _product(g: Builder, a: Value, b: Value) -> Value:
    rows = a if a.rank > 1 else g.reshape(a, (1, *a.shape))
    columns = b if b.rank > 1 else g.reshape(b, (*b.shape, 1))
    batch = broadcast(rows.shape[:-2], columns.shape[:-2])
    shape = (*batch, rows.shape[-2], columns.shape[-1])
    if a.dtype.is_floating_point:
        product = g.add("matmul", [rows, columns], a.dtype, shape)
    else:
        left = g.reshape(rows, (*rows.shape, 1))
        terms = g.apply(
            "mul", left, g.reshape(columns, (*columns.shape[:-2], 1, *columns.shape[-2:]))
        )
        product = g.reduce(terms, "sum", [terms.rank - 2])
    return g.reshape(product, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


@lowers("matmul mm bmm mv dot")
def _matmul(g: Builder, a: Value, b: Value) -> Value:
    return _linear(g, a, _transposed(g, b), None) if _is_prepared(b) else _product(g, a, b)


@lowers("addmm baddbmm")
def _add_product(g: Builder, c: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    if beta == alpha == 1 and _is_prepared(b):
        return _linear(g, a, _transposed(g, b), c)
    product = _matmul(g, a, b)
    product = product if alpha == 1 else g.apply("mul", product, alpha)
    if beta == 0:
        return product
    return g.apply("add", product, c if beta == 1 else g.apply("mul", c, beta))


# Norms.


def _affine(g: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = g.apply("mul", x, g.cast(weight, x.dtype)) if weight else x
    return g.apply("add", x, g.cast(bias, x.dtype)) if bias else x


def _by_channel(g: Builder, vector: Value | None, x: Value) -> Value | None:
    return vector and g.reshape(g.cast(vector, x.dtype), (x.shape[1], *(1,) * (x.rank - 2)))


def _standardized(g: Builder, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, ...]:
    """In small steps: the result, the mean, and the inverse of the deviation."""
    mean, variance = moments(g, x, axes)
    inverse = g.apply("rsqrt", g.apply("add", variance, eps))
    return g.apply("mul", g.apply("sub", x, mean), inverse), mean, inverse


def _normalize(
    g: Builder,
    x: Value,
    norm: str,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    **more: Any,
) -> Value:
    fixed(eps, *more.values())
    require(eps >= 0, "a negative epsilon")
    vectors = [v and g.reshape(g.cast(v, x.dtype), x.shape[-1:]) for v in (weight, bias)]
    return g.add("normalize", [x, *vectors], x.dtype, x.shape, norm=norm, epsilon=real(eps), **more)


def _as_rows(g: Builder, x: Value, count: int) -> Value:
    return g.reshape(x, (*x.shape[:-count], math.prod(x.shape[-count:])))


@lowers("native_layer_norm")
def _layer_norm(
    g: Builder,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> tuple[Value, ...]:
    result, mean, inverse = _standardized(g, x, range(x.rank - len(shape), x.rank), eps)
    if x.dtype != torch.float32:
        return _affine(g, result, weight, bias), mean, inverse
    rows = _normalize(g, _as_rows(g, x, len(shape)), "layer", weight, bias, eps)
    return g.reshape(rows, x.shape), mean, inverse


@lowers("rms_norm")
def _rms_norm(
    g: Builder, x: Value, shape: Sequence[Size], weight: Value | None, eps: float | None
) -> Value:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    if x.dtype == torch.float32:
        return g.reshape(
            _normalize(g, _as_rows(g, x, len(shape)), "rms", weight, None, eps), x.shape
        )
    mean = g.reduce(g.apply("square", x), "mean", range(x.rank - len(shape), x.rank))
    return _affine(g, g.apply("mul", x, g.apply("rsqrt", g.apply("add", mean, eps))), weight, None)


@lowers("native_group_norm")
def _group_norm(
    g: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: float,
) -> tuple[Value, ...]:
    grouped = g.reshape(x, (batch, groups, floor_divide(channels, groups) * pixels))
    result, *statistics = _standardized(g, grouped, [2], eps)
    if x.dtype == torch.float32:
        last = g.move_axis(x, 1, x.rank - 1)
        result = g.move_axis(
            _normalize(g, last, "group", weight, bias, eps, groups=groups), x.rank - 1, 1
        )
    else:
        result = _affine(
            g, g.reshape(result, x.shape), _by_channel(g, weight, x), _by_channel(g, bias, x)
        )
    return result, *(g.reshape(each, (batch, groups)) for each in statistics)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    g: Builder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> tuple[Value, None, None]:
    """A scale and a shift, which the core folds into a layer before them."""
    weight, bias, mean, variance = (_by_channel(g, v, x) for v in (weight, bias, mean, variance))
    scale = _affine(g, g.apply("rsqrt", g.apply("add", variance, eps)), weight, None)
    shift = _affine(g, g.apply("neg", mean), scale, bias)
    return _affine(g, x, scale, shift), None, None


@lowers("_native_batch_norm_legit.no_stats")
def _norm_by_batch(
    g: Builder, x: Value, weight: Any, bias: Any, _: bool, __: float, eps: float
) -> tuple[Value, ...]:
    result, *statistics = _standardized(g, x, [0, *range(2, x.rank)], eps)
    result = _affine(g, result, _by_channel(g, weight, x), _by_channel(g, bias, x))
    return result, *(g.reshape(each, x.shape[1:2]) for each in statistics)


# Attention.


@lowers("scaled_dot_product_attention")
def _attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool,
) -> Value:
    require_float32(query, key, value)
    require(dropout == 0, "dropout")
    fixed(causal)
    shape = (1,) * (4 - len(g.shape)) + g.shape
    if not isinstance(scale, float | None):
        query, scale = g.apply("mul", query, scale), 1.0

    def with_four_axes(x: Value, heads: Size) -> Value:
        x = g.expand(x, (*shape[:-3], heads, *x.shape[-2:]))
        return g.reshape(x, (math.prod(shape[:-3]), *x.shape[-3:]))

    key_heads = broadcast(key.shape[-3:-2] or (1,), value.shape[-3:-2] or (1,))[0]
    require(not grouped or key.shape[-3] == value.shape[-3], "keys and values in other groups")
    if mask and len(shape) > 4:
        mask = g.reshape(mask, (1,) * (len(shape) - mask.rank) + mask.shape)
        mask = with_four_axes(mask, mask.shape[-3])
    query = with_four_axes(query, shape[-3])
    inputs = [query, with_four_axes(key, key_heads), with_four_axes(value, key_heads), mask]
    settings = {"causal": causal, "scale": None if scale is None else real(scale)}
    result = g.add("attention", inputs, query.dtype, (*query.shape[:3], shape[-1]), **settings)
    return g.reshape(result, g.shape)
