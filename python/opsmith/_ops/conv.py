"""Fake kernels of convolution, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.elementwise import image_like
from opsmith._ops.library import fake, gives_integers

gives_integers("convolve_static")


def _output_size(
    x: Tensor, window: Sequence[int], output_padding: Sequence[int] | None, ceil_mode: bool = False
) -> list[int]:
    sizes = []
    for axis, pixels in enumerate(x.shape[2:]):
        taps, stride, dilation, before, after = window[axis::2]
        shrinks = (taps - 1) * dilation + 1 - before - after
        if output_padding is not None:
            sizes.append((pixels - 1) * stride + shrinks + output_padding[axis])
        elif ceil_mode:
            sizes.append((pixels - 1 + min(stride - shrinks, before)) // stride + 1)
        else:
            sizes.append((pixels - shrinks) // stride + 1)
    return sizes


@fake("convolve")
def _convolved(
    x: Tensor, packed: Tensor, bias: Any, channels: int, window: Sequence[int], *rest: Any
) -> Tensor:
    return image_like(x, channels, _output_size(x, window, rest[1] if len(rest) > 1 else None))


@fake("convolve_static")
def _convolved_static(
    x: Tensor, packed: Tensor, bias: Any, channels: int, window: Sequence[int], *rest: Any
) -> Tensor:
    return image_like(x, channels, _output_size(x, window, rest[1]), channels_last=True)


@fake("convolve_sparse")
def _convolved_sparse(x: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return image_like(x, offsets.size(0) - 1, x.shape[2:])


@fake("max_pool", "average_pool")
def _pooled(x: Tensor, window: Sequence[int], ceil_mode: bool = False, *_: Any) -> Tensor:
    return image_like(x, x.size(1), _output_size(x, window, None, ceil_mode))


@fake("argmax_pool")
def _pooled_with_indices(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out = _pooled(x, *rest)
    return out, torch.empty_like(out, dtype=torch.int32)


@fake("resize_bilinear")
def _resized(x: Tensor, height: int, width: int, *_: Any) -> Tensor:
    return image_like(x, x.size(1), (height, width))


@fake("unpool")
def _unpooled(x: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
    return _resized(x, height, width)
