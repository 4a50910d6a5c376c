"""Lookups in a program's tables, DLRM's interaction, and the operators on jagged sequences."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith._compile.builder import Builder, Value, real
from opsmith._compile.lowering.table import Lowering, fixed, lowers, require, require_float32
from opsmith._compile.sizes import Size


@lowers("opsmith::_table_lookup")
def _table_lookup(g: Builder, ids: Value, bags: Value, factors: Value | None, node: str) -> Value:
    return g.embedding([ids, bags, factors], g.shape, **json.loads(node))


@lowers("opsmith::dot_interaction")
def _interaction(g: Builder, dense: Value, sparse: Value, order: Sequence[int], _: Any) -> Value:
    require_float32(dense, sparse)
    if order:
        sparse = g.concat([g.slice(sparse, 1, feature, 1) for feature in order], 1)
    return g.add("interaction", [dense, sparse], torch.float32, g.shape)


@lowers("opsmith::jagged_attention")
def _jagged_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    offsets: Value,
    causal: bool,
    scale: float | None,
    dropout: float,
    _: Any,
) -> tuple[Value, None]:
    require_float32(q, k, v)
    require(dropout == 0, "dropout")
    fixed(causal, scale)
    settings = {"causal": causal, "scale": None if scale is None else real(scale)}
    return g.add("jagged_attention", [q, k, v, offsets], q.dtype, g.shape, **settings), None


@lowers("opsmith::hstu_attention")
def _hstu_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    offsets: Value,
    targets: Value | None,
    longest: Size,
    alpha: float,
    causal: bool,
    *limits: Size,
) -> Value:
    require_float32(q, k, v)
    fixed(alpha, causal)
    settings = {"causal": causal, "scale": real(alpha), "sizes": [longest, *limits]}
    return g.add("hstu_attention", [q, k, v, offsets, targets], q.dtype, g.shape, **settings)


# These have the same names, and nearly the same schemas, in opsmith and in FBGEMM.


def _in_both(name: str) -> Callable[[Lowering], Lowering]:
    return lowers(f"opsmith::{name} fbgemm::{name}")


@_in_both("asynchronous_inclusive_cumsum")
def _inclusive_sums(g: Builder, x: Value) -> Value:
    require(x.rank == 1, "sums of a matrix")
    return g.add("scan", [x], x.dtype, x.shape)


@_in_both("asynchronous_complete_cumsum")
def _complete_sums(g: Builder, x: Value) -> Value:
    return g.concat([g.vector_of(0, x.dtype), _inclusive_sums(g, x)], 0)


@_in_both("asynchronous_exclusive_cumsum")
def _exclusive_sums(g: Builder, x: Value) -> Value:
    return g.slice(_complete_sums(g, x), 0, 0, x.shape[0])


def _checked_bounds(g: Builder, offsets: Value, total: Size) -> tuple[Value, Value]:
    """Where each segment starts and ends, as int64."""
    require(offsets.rank == 1, "offsets that are not a vector")
    offsets, count = g.cast(offsets, torch.int64), offsets.shape[0]
    zero, last = (g.vector_of(n, torch.int64) for n in (0, total))
    in_order = g.apply("less_equal", g.concat([zero, offsets], 0), g.concat([offsets, last], 0))
    message = "offsets must ascend from 0 to at most the number of values"
    g.add("check", [in_order], torch.bool, in_order.shape, message=message)
    return g.slice(offsets, 0, 0, count - 1), g.slice(offsets, 0, 1, count - 1)


def _with_filler(g: Builder, rows: Value, filler: Any) -> Value:
    """The rows, and then one more for the places that none of them goes to."""
    return g.concat([rows, g.expand(g.number(filler, rows.dtype), (1, *rows.shape[1:]))], 0)


@_in_both("jagged_to_padded_dense")
@lowers("fbgemm::jagged_to_padded_dense_forward")
def _padded(
    g: Builder, values: Value, offsets: Sequence[Value], longest: Sequence[Size], filler: float
) -> Value:
    require(len(offsets) == 1, "several jagged axes")
    starts, ends = (
        g.reshape(x, (*x.shape, 1)) for x in _checked_bounds(g, offsets[0], values.shape[0])
    )
    places = g.apply("add", starts, g.arange(longest[0], 1, 2))
    places = g.apply("where", g.apply("less", places, ends), places, values.shape[0])
    return g.reshape(g.take(_with_filler(g, values, filler), 0, places), g.shape)


@lowers("fbgemm::jagged_2d_to_dense fbgemm::jagged_1d_to_dense")
def _padded_once(
    g: Builder, values: Value, offsets: Value, longest: Size, filler: int = 0
) -> Value:
    return _padded(g, values, [offsets], [longest], filler)


def _places_in_segments(g: Builder, starts: Value, total: Size) -> tuple[Value, Value]:
    """For each of `total` values, its segment and its place in it. One that comes before the first
    segment counts as in segment -1."""
    marks = g.add(
        "scatter",
        [
            g.expand(g.number(0, torch.int64), (total + 1,)),
            starts,
            g.expand(g.number(1, torch.int64), starts.shape),
        ],
        torch.int64,
        (total + 1,),
        accumulates=True,
    )
    begun = g.slice(g.add("scan", [marks], torch.int64, marks.shape), 0, 0, total)
    firsts = g.take(g.concat([g.vector_of(0, torch.int64), starts], 0), 0, begun)
    return g.apply("sub", begun, 1), g.apply("sub", g.arange(total), firsts)


@_in_both("offsets_range")
def _offsets_range(g: Builder, offsets: Value, total: Size) -> Value:
    _checked_bounds(g, g.concat([offsets, g.vector_of(total, offsets.dtype)], 0), total)
    segments, places = _places_in_segments(g, g.cast(offsets, torch.int64), total)
    return g.apply("where", g.apply("less", segments, 0), 0, places)


@lowers("repeat_interleave.Tensor")
def _repeated_numbers(g: Builder, repeats: Value, total: Size | None) -> Value:
    require(total is not None and repeats.rank == 1, "repeats without an output_size")
    offsets = _complete_sums(g, g.cast(repeats, torch.int64))
    starts, _ = _checked_bounds(g, offsets, total)
    is_whole = g.apply("less_equal", total, g.slice(offsets, 0, repeats.shape[0], 1))
    g.add("check", [is_whole], torch.bool, (1,), message="repeats must add up to output_size")
    return _places_in_segments(g, starts, total)[0]


@lowers("opsmith::dense_to_jagged fbgemm::dense_to_jagged_forward")
def _unpadded(g: Builder, dense: Value, offsets: Sequence[Value], total: Size | None) -> Value:
    require(len(offsets) == 1 and total is not None, "several jagged axes, or an unknown size")
    _checked_bounds(g, offsets[0], total)
    # The last offset begins a segment too, of the values that lie past all the others.
    segments, places = _places_in_segments(g, g.cast(offsets[0], torch.int64), total)
    count, longest = dense.shape[:2]
    rows = g.apply("add", g.apply("mul", segments, longest), places)
    for outside in (
        g.apply("less", segments, 0),
        g.apply("less_equal", count, segments),
        g.apply("less_equal", longest, places),
    ):
        rows = g.apply("where", outside, count * longest, rows)
    flat = g.reshape(dense, (count * longest, *dense.shape[2:]))
    return g.take(_with_filler(g, flat, 0), 0, rows)


@lowers("fbgemm::dense_to_jagged")
def _unpadded_with_offsets(g: Builder, dense: Value, offsets: Sequence[Value], total: Any) -> Any:
    return _unpadded(g, dense, offsets, total), None
