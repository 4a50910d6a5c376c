"""Fake kernels of the transforms, and the derivatives of `fft`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    apply_to_tangents,
    differentiate,
    fake,
    gives_integers,
    ops,
    push_forward,
    returns_nothing,
)

returns_nothing("fft_in_place", "bfly4", "fftr")
gives_integers("fixed_point_rfft", "filterbank_accumulate", "mel_filterbank")
push_forward("fft")(apply_to_tangents)

# The normalization under which a transform's opposite has the same factor.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@fake("fft")
def _transformed(
    x: Tensor, axes: Sequence[int], inverse: bool, norm: str, real_length: int | None = None
) -> Tensor:
    shape, single = list(x.shape), x.dtype in (torch.float32, torch.complex64)
    if real_length is not None:
        shape[axes[-1]] = real_length if inverse else real_length // 2 + 1
        if inverse:
            return x.new_empty(shape, dtype=torch.float32 if single else torch.float64)
    return x.new_empty(shape, dtype=torch.complex64 if single else torch.complex128)


def _keep_settings(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = inputs[1:]


@differentiate(_keep_settings, "fft")
def _transform_gradient(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    axes, inverse, norm, real_length = ctx.settings

    def weighted(bins: Tensor, factor: float) -> Tensor:
        """A bin that is not its own mirror image stands for two."""
        weights = bins.real.new_ones(bins.size(axes[-1]))
        weights[1 : (real_length + 1) // 2] = factor
        return bins * weights.view(-1, *[1] * (bins.dim() - 1 - axes[-1] % bins.dim()))

    if real_length is not None and not inverse:
        gradient = weighted(gradient, 0.5)
    found = ops.fft(gradient, axes, not inverse, OPPOSITE_NORM[norm], real_length)
    return {0: weighted(found, 2) if real_length is not None and inverse else found}


@fake("fixed_point_rfft")
def _bins(samples: Tensor) -> Tensor:
    return samples.new_empty(samples.size(0), samples.size(1) // 2 + 1, 2)


@fake("filterbank_accumulate")
def _accumulated(x: Tensor, widths: Tensor, weights: Tensor) -> Tensor:
    return x.new_empty(x.size(0), widths.size(0) - 1, dtype=torch.int64)


@fake("mel_filterbank")
def _mel(
    samples: Tensor, rate: int, window: int, step: int, channels: int, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (samples.size(0), max((samples.size(1) - window) // step + 1, 0))
    return samples.new_empty(*shape, channels, dtype=torch.int64), samples.new_empty(
        shape, dtype=torch.int32
    )
