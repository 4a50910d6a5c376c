"""Moving elements of any type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith.functional._operands import Quantized, Real, move, quantize

_COPY_INTO = direct(ops.copy_into.default)
_GATHER = direct(ops.gather.default)
_PAD = direct(ops.pad.default)
_SHUFFLE = direct(ops.shuffle.default)


def copy_(out: Tensor, x: Tensor) -> Tensor:
    """`x` broadcasts, so one element fills `out`."""
    _COPY_INTO(x, out)
    return out


def gather(x: Real, dim: int, index: Tensor) -> Real:
    """As `torch.take_along_dim`, so the other axes broadcast: `index[:, None]` picks whole rows of
    a matrix. A negative index is refused."""
    return move(x, lambda elements: _GATHER(elements, dim, index))


def _contiguous(x: Tensor) -> Tensor:
    return copy_(torch.empty_like(x, memory_format=torch.contiguous_format), x)


def permute(x: Real, dims: Sequence[int]) -> Real:
    """A contiguous copy, where PyTorch's gives a view."""
    # The compiler takes a starred `range` for its start, stop and step, so this passes a list.
    return move(x, lambda codes: _contiguous(codes.permute(list(dims))))


def pad(x: Real, pad: Sequence[int], value: float = 0) -> Real:
    """`pad` has the amounts before and after the last axis, then the one before it, and so on."""
    if isinstance(x, Quantized):
        element = quantize(torch.tensor(float(value)), x.scale, x.zero_point, x.codes.dtype).codes
    else:
        element = x.new_full((), value)

    def padded(codes: Tensor) -> Tensor:
        if len(pad) % 2 or len(pad) > 2 * codes.dim():
            raise ValueError(
                f"pad must have a pair for each of up to {codes.dim()} axes, got {pad}"
            )
        whole = [*pad, *[0] * (2 * codes.dim() - len(pad))]
        out: Tensor = _PAD(codes, whole[-2::-2], whole[::-2], element)
        return out

    return move(x, padded)


def _shuffle(x: Real, kind: str, factor: int) -> Real:
    return move(x, lambda codes: _SHUFFLE(codes, kind, factor))


def channel_shuffle(x: Real, groups: int) -> Real:
    return _shuffle(x, "channels", groups)


def pixel_shuffle(x: Real, upscale_factor: int) -> Real:
    return _shuffle(x, "depth_to_space", upscale_factor)


def pixel_unshuffle(x: Real, downscale_factor: int) -> Real:
    return _shuffle(x, "space_to_depth", downscale_factor)
