"""Operators that export's decompositions would turn into others. Those take three quarters of the
time of a trace, which a model that has only these can skip."""

from collections.abc import Sequence
from typing import Any

from opsmith._compile.builder import Builder, Value
from opsmith._compile.lowering.table import LOWERINGS, axis_of, fixed, lowers_composite, require
from opsmith._compile.sizes import Size

lowers_composite("reshape")(lambda g, x, _: g.reshape(x, g.shape))
lowers_composite("ones_like")(lambda g, *_: g.expand(g.number(1, g.dtype), g.shape))


@lowers_composite("to.dtype to.device to.dtype_layout type_as")
def _convert(g: Builder, x: Value, *_: Any) -> Any:
    return LOWERINGS["aten::_to_copy"](g, x)


@lowers_composite("transpose.int")
def _transpose(g: Builder, x: Value, first: int, second: int) -> Value:
    swapped = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return g.permute(x, [swapped.get(axis, axis) for axis in range(x.rank)])


@lowers_composite("chunk split.Tensor")
def _split_evenly(g: Builder, x: Value, _: Size, dim: int) -> Any:
    counts = [part.size(dim) for part in g.result]
    fixed(*counts)
    return LOWERINGS["aten::split_with_sizes"](g, x, counts, dim)


@lowers_composite("dropout")
def _dropout(g: Builder, x: Value, share: float, trains: bool) -> Value:
    require(not trains or share == 0, "dropout")
    return x


@lowers_composite("layer_norm")
def _layer_norm(g: Builder, x: Value, shape: Sequence[Size], *rest: Any) -> Any:
    return LOWERINGS["aten::native_layer_norm"](g, x, shape, *rest[:3])[0]
