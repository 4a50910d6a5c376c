"""Pooling and resizing of images `[batch, channels, height, width]`."""

from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith.functional._axes import mean
from opsmith.functional._operands import Output, Pair, Real, apply, floats, pair

_MAX_POOL = direct(ops.max_pool.default)
_ARGMAX_POOL = direct(ops.argmax_pool.default)
_UNPOOL = direct(ops.unpool.default)
_AVERAGE_POOL = direct(ops.average_pool.default)
_RESIZE_BILINEAR = direct(ops.resize_bilinear.default)


def _window(size: Pair, stride: Pair | None, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    stride = size if stride is None or (not isinstance(stride, int) and not stride) else stride
    return (
        *pair("kernel_size", size),
        *pair("stride", stride),
        *pair("dilation", dilation),
        *pair("padding", padding) * 2,
    )


def max_pool2d(
    x: Real,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    *,
    output: Output = None,
) -> Real:
    return apply(_MAX_POOL, x, output, _window(kernel_size, stride, padding, dilation), ceil_mode)


def max_pool2d_with_indices(
    x: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """The indices are int32: row times width, plus column."""
    window = _window(kernel_size, stride, padding, dilation)
    both: tuple[Tensor, Tensor] = _ARGMAX_POOL(floats(x), window, ceil_mode)
    return both


def max_unpool2d(x: Tensor, indices: Tensor, output_size: Pair) -> Tensor:
    out: Tensor = _UNPOOL(x, indices, *pair("output_size", output_size))
    return out


def avg_pool2d(
    x: Real,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    output: Output = None,
) -> Real:
    window = _window(kernel_size, stride, padding, 1)
    return apply(_AVERAGE_POOL, x, output, window, ceil_mode, count_include_pad)


def global_avg_pool2d(x: Real, *, output: Output = None) -> Real:
    return mean(x, (-2, -1), True, output=output)


def resize_bilinear(
    x: Real, size: Pair, align_corners: bool = False, *, output: Output = None
) -> Real:
    return apply(_RESIZE_BILINEAR, x, output, *pair("size", size), align_corners)
