"""Operators along axes: reductions, running sums, sorting and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith._compile.builder import Builder, Value, replaced
from opsmith._compile.lowering.table import axes_of, axis_of, lowers, require
from opsmith._compile.sizes import Size

Dims = int | Sequence[int] | None


def _reduction(fold: str) -> Callable[..., Value]:
    def lower(g: Builder, x: Value, dims: Any = None, *_: Any) -> Value:
        axes = axes_of(None if isinstance(dims, torch.dtype) else dims, x)
        return g.reshape(g.reduce(g.cast(x, g.dtype), fold, axes), g.shape)

    return lower


lowers("sum sum.dim_IntList")(_reduction("sum"))
lowers("mean mean.dim")(_reduction("mean"))
lowers("prod prod.dim_int")(_reduction("product"))
lowers("amin min")(_reduction("min"))
lowers("amax max")(_reduction("max"))


@lowers("any any.dim any.dims")
def _any(g: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
    axes = [] if dims == [] else axes_of(dims, x)
    return g.reshape(g.reduce(g.cast(x, torch.bool), "sum", axes), g.shape)


def _with_an_axis(g: Builder, x: Value, dim: int | None) -> tuple[Value, int]:
    if dim is None or x.rank == 0:
        return g.reshape(x, (math.prod(x.shape),)), 0
    return x, axis_of(dim, x)


def _extreme(fold: str, with_value: bool) -> Callable[..., Any]:
    def lower(g: Builder, x: Value, dim: int | None, _: bool) -> Any:
        x, axis = _with_an_axis(g, x, dim)
        position = g.reshape(g.reduce(x, f"arg{fold}", [axis]), g.shape)
        return (g.reshape(g.reduce(x, fold, [axis]), g.shape), position) if with_value else position

    return lower


for _fold in ("min", "max"):
    lowers(f"arg{_fold}")(_extreme(_fold, False))
    lowers(f"{_fold}.dim")(_extreme(_fold, True))


def moments(g: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the mean square about it."""
    mean = g.reduce(x, "mean", axes)
    return mean, g.reduce(g.apply("square", g.apply("sub", x, mean)), "mean", axes)


@lowers("var.correction")
def _variance(g: Builder, x: Value, dims: Dims, correction: Any, _: bool) -> Value:
    axes = axes_of(dims, x)
    variance = moments(g, x, axes)[1]
    if correction != 0:
        count = g.number(math.prod(x.shape[axis] for axis in axes), x.dtype)
        freedom = g.apply("sub", count, 1 if correction is None else correction)
        variance = g.apply("mul", variance, g.apply("div", count, g.apply("maximum", freedom, 0)))
    return g.reshape(variance, g.shape)


@lowers("var_mean.correction")
def _variance_and_mean(g: Builder, x: Value, dims: Dims, *settings: Any) -> tuple[Value, Value]:
    return _variance(g, x, dims, *settings), _reduction("mean")(g, x, dims)


def _scan(fold: str) -> Callable[..., Value]:
    def lower(g: Builder, x: Value, dim: int, *_: Any) -> Value:
        x, axis = _with_an_axis(g, g.cast(x, g.dtype), dim)
        return g.reshape(g.add("scan", [x], x.dtype, x.shape, axis=axis, fold=fold), g.shape)

    return lower


lowers("cumsum")(_scan("sum"))
lowers("cumprod")(_scan("product"))


@lowers("topk")
def _first_in_order(
    g: Builder, x: Value, count: Size | None, dim: int, descending: bool, *_: Any
) -> tuple[Value, Value]:
    x, axis = _with_an_axis(g, x, dim)
    count = x.shape[axis] if count is None else count
    shape = replaced(x.shape, axis, count)
    order = g.add("sort", [x], torch.int64, shape, axis=axis, sizes=[count], descending=descending)
    return g.reshape(g.gather(x, axis, order), g.shape), g.reshape(order, g.shape)


lowers("sort")(lambda g, x, *settings: _first_in_order(g, x, None, *settings))
lowers("sort.stable")(lambda g, x, _, *settings: _first_in_order(g, x, None, *settings))


@lowers("_log_softmax")
def _log_softmax(g: Builder, x: Value, dim: int, *_: Any) -> Value:
    axes = axes_of(dim, x)
    shifted = g.apply("sub", x, g.reduce(x, "max", axes))
    return g.apply("sub", shifted, g.apply("log", g.reduce(g.apply("exp", shifted), "sum", axes)))


@lowers("_softmax")
def _softmax(g: Builder, x: Value, dim: int, *_: Any) -> Value:
    if x.dtype != torch.float32 or x.rank == 0:
        return g.apply("exp", _log_softmax(g, x, dim))
    return g.add("softmax", [x], x.dtype, x.shape, axis=axis_of(dim, x))


def _norms(g: Builder, differences: Value, power: float) -> Value:
    sizes, axes = g.apply("abs", differences), [differences.rank - 1]
    if power == 0:
        return g.reduce(g.cast(g.apply("not_equal", sizes, 0), sizes.dtype), "sum", axes)
    if power in (1, math.inf):
        return g.reduce(sizes, "sum" if power == 1 else "max", axes)
    if power == 2:
        return g.apply("sqrt", g.reduce(g.apply("square", sizes), "sum", axes))
    return g.apply("pow", g.reduce(g.apply("pow", sizes, power), "sum", axes), 1 / power)


@lowers("_cdist_forward")
def _distances(g: Builder, a: Value, b: Value, power: float, *_: Any) -> Value:
    rows = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    columns = g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return g.reshape(_norms(g, g.apply("sub", rows, columns), power), g.shape)


@lowers("_pdist_forward")
def _distances_within(g: Builder, x: Value, power: float) -> Value:
    count = x.shape[0]
    require(count != 0, "no rows")
    # Sorting stably brings the pairs above the diagonal to the front, in their order.
    above = g.reshape(g.apply("less", g.arange(count, 0, 2), g.arange(count, 1, 2)), (count**2,))
    pairs = g.add("sort", [above], torch.int64, g.shape, sizes=g.shape, descending=True)
    first, second = (
        g.take(x, 0, g.apply(part, pairs, count)) for part in ("floor_div", "remainder")
    )
    return g.reshape(_norms(g, g.apply("sub", first, second), power), g.shape)
