"""Convolution, pooling and resizing. The core has kernels for two spatial axes, and the forms with
one or three are made of those."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith._compile import sizes
from opsmith._compile.builder import Builder, Value, replaced
from opsmith._compile.lowering.movement import pad, strided_positions
from opsmith._compile.lowering.table import fixed, lowers, repeated, require, require_float32
from opsmith._compile.sizes import Size

Ints = Sequence[int]


def _window(size: Ints, stride: Ints, dilation: Ints, padding: Ints) -> dict[str, list[int]]:
    """For one axis, it has a height of 1."""
    fixed(*size, *stride, *dilation, *padding)
    require(all(0 <= n <= 65536 for n in (*size, *stride, *dilation, *padding)), "such a window")
    return {
        "size": [1, *size][-2:],
        "stride": [1, *stride][-2:],
        "dilation": [1, *dilation][-2:],
        "padding_before": [0, *padding][-2:],
        "padding_after": [0, *padding][-2:],
    }


def _rows_of(g: Builder, filters: Value, transposed: bool, groups: int) -> Value:
    """A row for each output, with the channels innermost."""
    if transposed:
        inputs, outputs, *taps = filters.shape
        by_group = g.reshape(filters, (groups, inputs // groups, outputs, *taps))
        filters = g.reshape(
            g.move_axis(by_group, 1, 2), (groups * outputs, inputs // groups, *taps)
        )
    filters = g.move_axis(filters, 1, filters.rank - 1)
    return g.reshape(filters, (filters.shape[0], math.prod(filters.shape[1:])))


def _spread(g: Builder, x: Value, stride: int) -> Value:
    """With zeros between the planes of a volume."""
    planes = g.reshape(x, replaced(x.shape, 2, x.shape[2], 1))
    spread = pad(g, planes, [0, 0, 0, 0, 0, stride - 1], 0)
    return g.reshape(spread, replaced(x.shape, 2, x.shape[2] * stride))


@lowers("convolution")
def _convolution(
    g: Builder,
    x: Value,
    filters: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    require_float32(x, filters, bias)
    require(filters.is_constant and 0 not in filters.shape, "filters that depend on the inputs")
    spatial = filters.rank - 2
    stride, padding, dilation, more = (
        repeated(setting, spatial) for setting in (stride, padding, dilation, output_padding)
    )
    settings = {
        "window": _window(filters.shape[2:][-2:], stride[-2:], dilation[-2:], padding[-2:]),
        "groups": groups,
        "transposed": transposed,
        "output_padding": [0, *more][-2:] if transposed else [0, 0],
        **g.quantization_of(filters),
    }
    own = bias if bias and bias.is_constant else None

    def convolve(images: Value, taps: Value, terms: Value | None, shape: Sequence[Size]) -> Value:
        inputs = [images, _rows_of(g, taps, transposed, groups), terms]
        return g.add("convolution", inputs, x.dtype, shape, **settings)

    if spatial < 3:
        result = convolve(x, filters, own, g.shape)
    else:
        # A volume's planes are a batch of images, and each plane of the filters adds its part.
        batch, channels, depth, *pixels = g.shape
        planes, step, reach = filters.shape[2], stride[0], (filters.shape[2] - 1) * dilation[0]
        edges = [padding[0]] * 2
        if transposed:
            x, step = _spread(g, x, step), 1
            edges = [reach - padding[0], reach - padding[0] + more[0] - stride[0] + 1]
        x = pad(g, x, [0, 0, 0, 0, *edges], 0)
        parts: list[Value] = []
        for plane in range(planes):
            first = reach - plane * dilation[0] if transposed else plane * dilation[0]
            images = g.move_axis(g.slice(x, 2, first, depth, step), 2, 1)
            taps = g.reshape(g.slice(filters, 2, plane, 1), replaced(filters.shape, 2))
            images = g.reshape(images, (batch * depth, *images.shape[2:]))
            part = convolve(
                images, taps, None if parts else own, (batch * depth, channels, *pixels)
            )
            parts.append(g.apply("add", part, parts[-1]) if parts else part)
        result = g.move_axis(g.reshape(parts[-1], (batch, depth, channels, *pixels)), 1, 2)
    if bias and not own:
        result = g.apply("add", result, g.reshape(bias, (*bias.shape, *(1,) * spatial)))
    return result


# Pooling.


def _pool(
    g: Builder, op: str, x: Value, spatial: int, window: Sequence[Ints], **settings: Any
) -> Value:
    require_float32(x)
    size, stride, dilation, padding = (repeated(part or window[0], spatial) for part in window)

    def pool(images: Value, axes: slice, pixels: Sequence[Size]) -> Value:
        chosen = _window(size[axes], stride[axes], dilation[axes], padding[axes])
        return g.add(op, [images], x.dtype, (*images.shape[:2], *pixels), window=chosen, **settings)

    outer = x.shape[:-2]
    images = g.reshape(x, (math.prod(outer[:-1]), outer[-1], *x.shape[-2:]))
    result = pool(images, slice(-2, None), g.shape[-2:])
    if spatial == 3:
        area = math.prod(g.shape[-2:])
        columns = g.reshape(result, (math.prod(outer[:-1]), 1, outer[-1], area))
        result = pool(g.move_axis(columns, 3, 1), slice(0, 1), (1, g.shape[-3]))
        result = g.move_axis(result, 1, 3)
    return g.reshape(result, g.shape)


def _positions_of_maxima(g: Builder, x: Value, spatial: int, window: Sequence[Ints]) -> Value:
    size, stride, dilation, padding = (repeated(part or window[0], spatial) for part in window)
    rank, positions, inside = 2 * spatial, g.number(0, torch.int64), g.number(True, torch.bool)
    for axis, (pixels, outputs) in enumerate(
        zip(x.shape[-spatial:], g.shape[-spatial:], strict=True)
    ):
        shape, strides = [1] * rank, [0] * rank
        shape[axis], shape[spatial + axis] = outputs, size[axis]
        strides[axis], strides[spatial + axis] = stride[axis], dilation[axis]
        along = strided_positions(g, shape, strides, -padding[axis])
        # A tap in the padding reads the window's first or last pixel again, which changes nothing.
        first = g.apply("remainder", along, dilation[axis])
        last = g.apply(
            "sub",
            pixels - 1,
            g.apply("remainder", g.apply("sub", pixels - 1, along), dilation[axis]),
        )
        within = g.apply("minimum", g.apply("maximum", along, first), last)
        inside = g.apply("bit_and", inside, g.apply("equal", within, along))
        positions = g.apply("add", g.apply("mul", positions, pixels), within)
    planes, windows = math.prod(x.shape[:-spatial]), math.prod(g.shape[-spatial:])
    taps = (windows, math.prod(size))
    flat = g.reshape(x, (planes, math.prod(x.shape[-spatial:])))
    values = g.reshape(g.take(flat, 1, positions), (planes, *taps))
    values = g.apply("where", g.reshape(inside, taps), values, -math.inf)
    best = g.gather(g.reshape(positions, (1, *taps)), 2, g.reduce(values, "argmax", [2]))
    return g.reshape(best, g.shape)


def _max_pool(spatial: int, with_indices: bool) -> Callable[..., Any]:
    def lower(
        g: Builder, x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
    ) -> Any:
        window = (size, stride, dilation, padding)
        maxima = _pool(g, "max_pool", x, spatial, window, ceil_mode=ceil)
        return (maxima, _positions_of_maxima(g, x, spatial, window)) if with_indices else maxima

    return lower


def _average_pool(spatial: int) -> Callable[..., Value]:
    def lower(
        g: Builder,
        x: Value,
        size: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        require(not (divisor and ceil), "a divisor with ceil_mode")
        settings = {"ceil_mode": ceil, "count_padding": count_padding or bool(divisor)}
        means = _pool(g, "average_pool", x, spatial, (size, stride, [1], padding), **settings)
        area = math.prod(repeated(size, spatial))
        return g.apply("mul", means, area / divisor) if divisor else means

    return lower


for _spatial in (2, 3):
    lowers(f"max_pool{_spatial}d")(_max_pool(_spatial, False))
    lowers(f"max_pool{_spatial}d_with_indices")(_max_pool(_spatial, True))
    lowers(f"avg_pool{_spatial}d")(_average_pool(_spatial))


@lowers("adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(g: Builder, x: Value, wanted: Sequence[Size]) -> Value:
    axes = range(x.rank - len(wanted), x.rank)
    if all(size == 1 for size in wanted):
        return g.reduce(x, "mean", axes)
    # Along each axis, every output gathers as many pixels as the widest window has.
    for axis, count in zip(axes, wanted, strict=True):
        pixels = x.shape[axis]
        if pixels == count:
            continue
        widest = sizes.floor_divide(pixels + 2 * count - 2, count)
        starts = g.apply("mul", g.arange(count, 0, 2), pixels)
        first = g.apply("floor_div", starts, count)
        end = g.apply("floor_div", g.apply("add", starts, pixels + count - 1), count)
        taps = g.apply("add", first, g.arange(widest, 1, 2))
        after = (1,) * (x.rank - axis - 1)
        values = g.take(x, axis, g.apply("minimum", taps, pixels - 1))
        values = g.reshape(values, replaced(x.shape, axis, count, widest))
        values = g.apply(
            "where", g.reshape(g.apply("less", taps, end), (count, widest, *after)), values, 0
        )
        widths = g.reshape(g.cast(g.apply("sub", end, first), x.dtype), (count, 1, *after))
        means = g.apply("div", g.reduce(values, "sum", [axis + 1]), widths)
        x = g.reshape(means, replaced(x.shape, axis, count))
    return x


# Resizing.


def _ratio(
    g: Builder, pixels: Size, count: Size, factor: float | None, dtype: torch.dtype
) -> Value:
    """How many input pixels an output pixel covers. PyTorch goes by the factor, if it has one."""
    fixed(factor)
    return g.number(1 / factor, dtype) if factor else g.apply("div", g.number(pixels, dtype), count)


@lowers("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(g: Builder, x: Value, _: Any, factors: Sequence[float] | None) -> Value:
    for axis in range(2, x.rank):
        pixels, count = x.shape[axis], g.shape[axis]
        ratio = _ratio(g, pixels, count, factors[axis - 2] if factors else None, torch.float32)
        sources = g.cast(g.apply("mul", g.cast(g.arange(count), torch.float32), ratio), torch.int64)
        x = x if pixels == count else g.take(x, axis, g.apply("minimum", sources, pixels - 1))
    return x


@lowers("upsample_bilinear2d.vec")
def _bilinear(
    g: Builder, x: Value, _: Any, align_corners: bool, factors: Sequence[float] | None
) -> Value:
    require_float32(x)
    fixed(*factors or ())
    if align_corners or not factors or all(factor == int(factor) for factor in factors):
        return g.add(
            "resize", [x], x.dtype, g.shape, sizes=g.shape[2:], align_corners=align_corners
        )
    for axis, factor in enumerate(factors, 2):
        if x.shape[axis] == g.shape[axis]:
            continue
        centres = g.apply("add", g.cast(g.arange(g.shape[axis], axis, 4), x.dtype), 0.5)
        places = g.apply("maximum", g.apply("sub", g.apply("mul", centres, 1 / factor), 0.5), 0)
        first = g.cast(places, torch.int64)
        low, high = (
            g.gather(x, axis, g.apply("minimum", index, x.shape[axis] - 1))
            for index in (first, g.apply("add", first, 1))
        )
        share = g.apply("sub", places, g.cast(first, x.dtype))
        x = g.apply("add", low, g.apply("mul", g.apply("sub", high, low), share))
    return x
