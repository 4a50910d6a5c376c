"""Operators that read or write at positions that a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opsmith._compile.builder import Builder, Value, broadcast, replaced
from opsmith._compile.lowering.table import axis_of, lowers, require
from opsmith._compile.sizes import Size


@lowers("embedding")
def _embedding(g: Builder, weights: Value, ids: Value, *_: Any) -> Value:
    if weights.table is not None:
        count, width = math.prod(ids.shape), weights.shape[1]
        features = [{"table": weights.table, "pooling": "none"}]
        rows = g.embedding([g.reshape(ids, (count,))], (count, width), features, sizes=[width])
        return g.reshape(rows, g.shape)
    if weights.is_constant and weights.dtype == torch.float32:
        return g.add("lookup", [weights, ids], g.dtype, g.shape, **g.quantization_of(weights))
    return g.reshape(g.take(weights, 0, ids), g.shape)


@lowers("index_select")
def _index_select(g: Builder, x: Value, dim: int, positions: Value) -> Value:
    return g.reshape(g.take(g.reshape(x, x.shape or (1,)), axis_of(dim, x), positions), g.shape)


def _cropped(g: Builder, x: Value, shape: Sequence[Size], but: int | None = None) -> Value:
    for axis, size in enumerate(shape):
        x = x if axis == but or size == x.shape[axis] else g.slice(x, axis, 0, size)
    return x


@lowers("gather")
def _gather(g: Builder, x: Value, dim: int, indices: Value, *_: Any) -> Value:
    require(x.rank == indices.rank > 0, "a tensor with no axes")
    axis = axis_of(dim, x)
    return g.gather(_cropped(g, x, indices.shape, axis), axis, indices)


def _scatter(g: Builder, x: Value, dim: int, indices: Value, values: Any, adds: bool) -> Value:
    require(x.rank == indices.rank > 0, "a tensor with no axes")
    values = g.operand(values, x.dtype)
    values = _cropped(g, values, indices.shape) if values.rank else g.expand(values, indices.shape)
    inputs = [x, indices, values]
    return g.add("scatter", inputs, x.dtype, x.shape, axis=axis_of(dim, x), accumulates=adds)


lowers("scatter.src scatter.value")(lambda g, *arguments: _scatter(g, *arguments, adds=False))  # type: ignore[misc]
lowers("scatter_add")(lambda g, *arguments: _scatter(g, *arguments, adds=True))  # type: ignore[misc]


@lowers("scatter_reduce.two")
def _scatter_reduce(
    g: Builder, x: Value, dim: int, indices: Value, values: Value, how: str, include_self: bool
) -> Value:
    require(x.dtype != torch.bool, "bools")
    if how in ("sum", "mean"):
        start = x if include_self else _scatter(g, x, dim, indices, 0, False)
        total = _scatter(g, start, dim, indices, values, True)
        if how == "sum":
            return total
        counts = _scatter(
            g, g.expand(g.number(include_self, x.dtype), x.shape), dim, indices, 1, True
        )
        quotient = "div" if x.dtype.is_floating_point else "floor_div"
        return g.apply(quotient, total, g.apply("maximum", counts, 1))
    require(how in ("amin", "amax") and x.rank == indices.rank > 0, f"scattering by {how}")
    # Of the values that go to one place the last stays, so the best are put last.
    axis, values = axis_of(dim, x), _cropped(g, values, indices.shape)
    order = g.add(
        "sort", [values], torch.int64, values.shape, axis=axis, sizes=[values.shape[axis]],
        descending=how == "amin",
    )  # fmt: skip
    best = _scatter(g, x, dim, g.gather(indices, axis, order), g.gather(values, axis, order), False)
    return g.apply("minimum" if how == "amin" else "maximum", best, x) if include_self else best


class _Indexing:
    """Sees `x[indices]` as one index into one axis, which the indexed axes are merged into."""

    def __init__(self, g: Builder, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        require(all(i.dtype in (torch.int32, torch.int64) for i in given.values()), "a mask")
        # The new axes take the place of the indexed ones if those are neighbours, or else go first.
        self.axis = min(given) if max(given) - min(given) + 1 == len(given) else 0
        others = [axis for axis in range(x.rank) if axis not in given]
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.permuted = g.permute(x, self.order)
        kept = [x.shape[axis] for axis in others]
        merged = math.prod(x.shape[axis] for axis in given)
        self.merged = g.reshape(self.permuted, (*kept[: self.axis], merged, *kept[self.axis :]))

        positions = None
        for axis, index in given.items():
            index, size = g.cast(index, torch.int64), x.shape[axis]
            index = g.apply("where", g.apply("less", index, 0), g.apply("add", index, size), index)
            index = g.apply("check_index", index, size)
            positions = (
                g.apply("add", g.apply("mul", positions, size), index) if positions else index
            )
        assert positions is not None
        self.positions = positions
        self.shape = replaced(self.merged.shape, self.axis, *positions.shape)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    indexing = _Indexing(g, x, indices)
    return g.reshape(g.take(indexing.merged, indexing.axis, indexing.positions), g.shape)


@lowers("index_put _unsafe_index_put")
def _index_put(
    g: Builder, x: Value, indices: Sequence[Value | None], values: Value, adds: bool
) -> Value:
    values, mask = g.cast(values, x.dtype), indices[-1]
    if mask and mask.dtype == torch.bool and not any(indices[:-1]) and math.prod(values.shape) == 1:
        mask = g.reshape(mask, mask.shape + (1,) * (x.rank - len(indices) + 1 - mask.rank))
        value = g.reshape(values, ())
        return g.apply("where", mask, g.apply("add", x, value) if adds else value, x)
    indexing = _Indexing(g, x, indices)
    axis, merged = indexing.axis, indexing.merged
    count = math.prod(indexing.positions.shape)
    shape = replaced(merged.shape, axis, count)
    values = g.reshape(g.expand(values, broadcast(indexing.shape, values.shape)), shape)
    where = g.expand(
        g.reshape(indexing.positions, replaced((1,) * merged.rank, axis, count)), shape
    )
    changed = g.reshape(_scatter(g, merged, axis, where, values, adds), indexing.permuted.shape)
    return g.permute(changed, [indexing.order.index(axis) for axis in range(x.rank)])


@lowers("masked_scatter")
def _masked_scatter(g: Builder, x: Value, mask: Value, source: Value) -> Value:
    flat = (math.prod(g.shape),)
    chosen = g.reshape(g.expand(mask, g.shape), flat)
    counts = g.add("scan", [g.cast(chosen, torch.int64)], torch.int64, flat)
    # A first element that nothing chooses keeps the positions in range when the source is empty.
    padded = g.concat([g.vector_of(0, x.dtype), g.reshape(source, (math.prod(source.shape),))], 0)
    return g.apply("where", mask, g.reshape(g.take(padded, 0, counts), g.shape), x)


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    g: Builder,
    weights: Value,
    ids: Value,
    offsets: Value,
    _: bool,
    mode: int,
    __: bool,
    factors: Value | None,
    includes_last_offset: bool,
    padding: int,
) -> tuple[Value, None, None, None]:
    require(mode in (0, 1), "the greatest of a bag")
    require(weights.dtype == torch.float32, "bags of float64")
    count, (bags, width) = ids.shape[0], g.shape
    if not includes_last_offset:
        offsets = g.concat([offsets, g.vector_of(count, offsets.dtype)], 0)

    if weights.table is not None:
        pooling, left_out = ("sum", "mean")[mode], padding if padding >= 0 else None
        features = [{"table": weights.table, "pooling": pooling, "padding_id": left_out}]
        rows = g.embedding([ids, offsets, factors], g.shape, features, sizes=[width])
        return rows, None, None, None

    def pooled(table: Value, rows: Value, scales: Value | None, padding_row: int = -1) -> Value:
        inputs, shape = [table, rows, offsets, scales], (bags, table.shape[1])
        return g.add("pool_rows", inputs, torch.float32, shape, padding_row=padding_row)

    used = g.reshape(g.apply("not_equal", ids, padding), (count, 1))
    if quantization := g.quantization_of(weights):
        rows = g.add("lookup", [weights, ids], g.dtype, (count, width), **quantization)
        rows = g.apply("where", used, rows, 0) if padding >= 0 else rows
        sums = pooled(rows, g.arange(count), factors)
    else:
        sums = pooled(weights.narrow or weights, ids, factors, padding)
    if mode == 1:
        if padding >= 0:
            lengths = pooled(g.cast(used, sums.dtype), g.arange(count), None)
        else:
            ends, starts = g.slice(offsets, 0, 1, bags), g.slice(offsets, 0, 0, bags)
            lengths = g.cast(g.reshape(g.apply("sub", ends, starts), (bags, 1)), sums.dtype)
        sums = g.apply("div", sums, g.apply("maximum", lengths, 1))
    return sums, None, None, None
