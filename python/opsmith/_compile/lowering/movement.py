"""Views, and the operators that move elements in a regular way."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from opsmith._compile import sizes
from opsmith._compile.builder import Builder, Value, replaced
from opsmith._compile.lowering.table import axes_of, axis_of, fixed, lowers, require
from opsmith._compile.sizes import Size

lowers("view _unsafe_view unsqueeze")(lambda g, x, *_: g.reshape(x, g.shape))
lowers("expand")(lambda g, x, *_: g.expand(x, g.shape))
lowers("permute")(lambda g, x, order: g.permute(x, [axis_of(dim, x) for dim in order]))


@lowers("squeeze squeeze.dim squeeze.dims")
def _squeeze(g: Builder, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    # The trace has kept any axis whose size it did not know.
    for axis in axes_of(dims, x) if dims != [] else ():
        if sizes.is_symbolic(x.shape[axis]):
            g.require(sympy.Ne(x.shape[axis], 1))
    return g.reshape(x, g.shape)


def position_in(size: Size, index: Size) -> Size:
    """An index that may count from the end."""
    if not sizes.is_symbolic(index):
        return index + size if index < 0 else index
    if sympy.sympify(index).is_nonnegative:
        return index
    return index + size * sizes.least(sizes.greatest(-index, 0), 1)


def _start_of(size: Size, start: Size | None) -> Size:
    """An empty slice may start anywhere, so only the lower bound matters."""
    return 0 if start is None else sizes.greatest(position_in(size, start), 0)


@lowers("slice.Tensor")
def _slice(g: Builder, x: Value, dim: int, start: Size | None, _: Any, step: int) -> Value:
    fixed(step)
    axis = axis_of(dim, x)
    return g.slice(x, axis, _start_of(x.shape[axis], start), g.shape[axis], step)


@lowers("select.int")
def _select(g: Builder, x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x)
    return g.reshape(g.slice(x, axis, position_in(x.shape[axis], index), 1), g.shape)


@lowers("split_with_sizes")
def _split(g: Builder, x: Value, counts: Sequence[Size], dim: int) -> list[Value]:
    firsts = itertools.accumulate(counts, initial=0)
    return [g.slice(x, axis_of(dim, x), *part) for part in zip(firsts, counts, strict=False)]


@lowers("cat")
def _concatenate(g: Builder, parts: Sequence[Value], dim: int) -> Value:
    # PyTorch lets an empty vector join tensors of any shape.
    kept = [g.cast(x, g.dtype) for x in parts if x.rank == len(g.shape)]
    return g.concat(kept, axis_of(dim, kept[0]))


@lowers("repeat")
def _repeat(g: Builder, x: Value, counts: Sequence[Size]) -> Value:
    x = g.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    for axis, count in enumerate(counts):
        size = x.shape[axis]
        if count != 1 and size == 1:
            x = g.expand(x, replaced(x.shape, axis, count))
        elif count != 1:
            copies = g.expand(
                g.reshape(x, replaced(x.shape, axis, 1, size)), replaced(x.shape, axis, count, size)
            )
            x = g.reshape(copies, replaced(x.shape, axis, count * size))
    return x


@lowers("flip")
def _flip(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(dim, x) for dim in dims if x.rank):
        x = g.take(x, axis, g.apply("sub", x.shape[axis] - 1, g.arange(x.shape[axis])))
    return x


@lowers("constant_pad_nd")
def pad(g: Builder, x: Value, padding: Sequence[Size], value: Any) -> Value:
    """As PyTorch's, so the last axis comes first, and negative padding crops."""
    edges: list[list[Size]] = [[0] * x.rank, [0] * x.rank]
    for axis, pair in zip(
        reversed(range(x.rank)), zip(padding[::2], padding[1::2], strict=True), strict=False
    ):
        before, after = (sizes.greatest(-n, 0) for n in pair)
        if before != 0 or after != 0:
            x = g.slice(x, axis, before, x.shape[axis] - before - after)
        edges[0][axis], edges[1][axis] = (sizes.greatest(n, 0) for n in pair)
    shape = [sum(parts) for parts in zip(x.shape, *edges, strict=True)]
    return g.add("pad", [x, g.number(value, x.dtype)], x.dtype, shape, sizes=[*edges[0], *edges[1]])


def _padding_by(source: Callable[[Builder, Value, Size], Value]) -> Callable[..., Value]:
    def lower(g: Builder, x: Value, padding: Sequence[Size]) -> Value:
        for axis, before in zip(reversed(range(x.rank)), padding[::2], strict=False):
            positions = g.apply("sub", g.arange(g.shape[axis]), before)
            x = g.take(x, axis, source(g, positions, x.shape[axis] - 1))
        return x

    return lower


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
@_padding_by
def _reflected(g: Builder, positions: Value, last: Size) -> Value:
    return g.apply("sub", last, g.apply("abs", g.apply("sub", last, g.apply("abs", positions))))


@lowers("replication_pad1d replication_pad2d replication_pad3d")
@_padding_by
def _replicated(g: Builder, positions: Value, last: Size) -> Value:
    return g.apply("minimum", g.apply("maximum", positions, 0), last)


def _put(g: Builder, x: Value, part: Value, axis: int, first: Size, step: int) -> Value:
    part, count = g.cast(part, x.dtype), part.shape[axis]
    if step == 1:
        first = sizes.least(first, x.shape[axis])
        after = g.slice(x, axis, first + count, x.shape[axis] - first - count)
        return g.concat([g.slice(x, axis, 0, first), part, after], axis)
    positions = g.apply("add", g.apply("mul", g.arange(count, axis, x.rank), step), first)
    return g.add("scatter", [x, g.expand(positions, part.shape), part], x.dtype, x.shape, axis=axis)


@lowers("slice_scatter")
def _put_slice(
    g: Builder, x: Value, part: Value, dim: int, start: Size | None, _: Any, step: int
) -> Value:
    axis = axis_of(dim, x)
    return _put(g, x, part, axis, _start_of(x.shape[axis], start), step)


@lowers("select_scatter")
def _put_selection(g: Builder, x: Value, part: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x)
    part = g.reshape(part, replaced(x.shape, axis, 1))
    return _put(g, x, part, axis, position_in(x.shape[axis], index), 1)


def strided_positions(
    g: Builder, shape: Sequence[Size], strides: Sequence[Size], first: Size
) -> Value:
    positions = g.reshape(g.number(first, torch.int64), (1,) * len(shape))
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = g.apply("mul", g.arange(size, axis, len(shape)), stride)
        positions = g.apply("add", positions, steps)
    return positions


@lowers("as_strided")
def _as_strided(
    g: Builder, x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Value:
    """The strides refer to how `x` lay in memory when it was traced."""
    traced = g.arguments[0]
    old = [sizes.expression_of(stride) for stride in traced.stride()]
    order, step = [axis for axis in range(x.rank) if x.shape[axis] == 1], 1
    while left := [axis for axis in range(x.rank) if axis not in order]:
        inner = next((axis for axis in left if sympy.expand(old[axis] - step) == 0), None)
        require(inner is not None, "a view of a tensor with gaps")
        order.insert(0, inner or 0)
        step *= x.shape[inner or 0]
    first = 0 if offset is None else offset - sizes.expression_of(traced.storage_offset())
    flat = g.reshape(g.permute(x, order), (math.prod(x.shape),))
    return g.reshape(g.take(flat, 0, strided_positions(g, shape, strides, first)), shape)


@lowers("unfold")
def _unfold(g: Builder, x: Value, dim: int, size: Size, step: Size) -> Value:
    require(x.rank > 0, "a tensor with no axes")
    axis = axis_of(dim, x)
    windows = (g.shape[axis], size)
    taken = g.take(x, axis, strided_positions(g, windows, (step, 1), 0))
    return g.move_axis(g.reshape(taken, replaced(x.shape, axis, *windows)), axis + 1, x.rank)


@lowers("diagonal")
def _diagonal(g: Builder, x: Value, offset: int, first_dim: int, second_dim: int) -> Value:
    pair = [axis_of(first_dim, x), axis_of(second_dim, x)]
    x = g.permute(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    rows, columns = x.shape[-2:]
    first = offset if offset >= 0 else -offset * columns
    positions = strided_positions(g, g.shape[-1:], [columns + 1], first)
    return g.take(g.reshape(x, (*x.shape[:-2], rows * columns)), x.rank - 2, positions)
