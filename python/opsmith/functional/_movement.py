"""Moving elements of any type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith._ops.library import ops
from opsmith.functional._operands import Quantized, Real, inference_only, move, quantize


def copy_(out: Tensor, x: Tensor) -> Tensor:
    """`x` broadcasts, so one element fills `out`. The two must not overlap."""
    ops.copy_into.default(inference_only(x), inference_only(out))
    return out


def _contiguous(x: Tensor) -> Tensor:
    return copy_(torch.empty_like(x, memory_format=torch.contiguous_format), x)


def permute(x: Real, dims: Sequence[int]) -> Real:
    """A contiguous copy, where PyTorch's gives a view."""
    return move(x, lambda codes: _contiguous(codes.permute(*dims)))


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
        out: Tensor = ops.pad.default(codes, whole[-2::-2], whole[::-2], element)
        return out

    return move(x, padded)


def _new_image(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    last = like.stride(1) == 1 and not like.is_contiguous()
    order = (0, 2, 3, 1) if last else (0, 1, 2, 3)
    return torch.empty_permuted(
        (len(like), channels, height, width), order, dtype=like.dtype, device=like.device
    )


def _sizes(x: Tensor, name: str, factor: int, *divided: int) -> torch.Size:
    if x.dim() != 4 or factor < 1 or any(x.size(axis) % factor for axis in divided):
        raise ValueError(f"{name} of {factor} does not suit images of shape {list(x.shape)}")
    return x.shape[1:]


def channel_shuffle(x: Real, groups: int) -> Real:
    def shuffled(codes: Tensor) -> Tensor:
        out = _new_image(codes, *_sizes(codes, "groups", groups, 1))
        each = codes.size(1) // groups
        copy_(out.unflatten(1, (each, groups)), codes.unflatten(1, (groups, each)).transpose(1, 2))
        return out

    return move(x, shuffled)


def _as_blocks(deep: Tensor, wide: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Views of an image before and after `pixel_shuffle` that have their elements in one order."""
    shape = (len(deep), wide.size(1), side, side, *deep.shape[2:])
    blocks = wide.unflatten(3, (shape[5], side)).unflatten(2, (shape[4], side))
    return deep.unflatten(1, shape[1:4]), blocks.permute(0, 1, 3, 5, 2, 4)


def pixel_shuffle(x: Real, upscale_factor: int) -> Real:
    """Depth to space."""
    side = upscale_factor

    def spread(deep: Tensor) -> Tensor:
        channels, height, width = _sizes(deep, "upscale_factor squared", side * abs(side), 1)
        wide = _new_image(deep, channels // side**2, height * side, width * side)
        copy_(*reversed(_as_blocks(deep, wide, side)))
        return wide

    return move(x, spread)


def pixel_unshuffle(x: Real, downscale_factor: int) -> Real:
    """Space to depth."""
    side = downscale_factor

    def gathered(wide: Tensor) -> Tensor:
        channels, height, width = _sizes(wide, "downscale_factor", side, 2, 3)
        deep = _new_image(wide, channels * side**2, height // side, width // side)
        copy_(*_as_blocks(deep, wide, side))
        return deep

    return move(x, gathered)
