"""The fixed-point kernels of TensorFlow Lite Micro's audio front end, bit for bit.

A complex number is a last axis of two int16. Any axes before those named are a batch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops

__all__ = [
    "MelEnergies",
    "bfly4",
    "fftr",
    "filterbank_accumulate",
    "mel_filterbank",
    "rfft",
    "twiddles",
]

_bfly4, _fftr = direct(ops.bfly4.default), direct(ops.fftr.default)


def _as_rows(x: Tensor, axes: int) -> Tensor:
    if x.dim() < axes:
        raise ValueError(f"expected at least {axes} axes, got shape {list(x.shape)}")
    return x.reshape(math.prod(x.shape[:-axes]), *x.shape[-axes:])


def twiddles(length: int) -> Tensor:
    """The table `[3 * length / 4, 2]` for the passes of a transform of this length."""
    angles = torch.arange(3 * length // 4, dtype=torch.float64) * (-2 * math.pi / length)
    return (0.5 + 32767 * torch.stack([angles.cos(), angles.sin()], -1)).floor().to(torch.int16)


def bfly4(data: Tensor, twiddles: Tensor, stride: int) -> Tensor:
    """One forward radix-4 pass over `[4 * m, 2]`, scaled by 1/4."""
    rows = _as_rows(data, 2).clone(memory_format=torch.contiguous_format)
    _bfly4(rows, twiddles, stride)
    return rows.view(data.shape)


def fftr(data: Tensor) -> Tensor:
    """From the transform `[M, 2]` of pairs of samples to their bins `[M + 1, 2]`."""
    rows = torch.nn.functional.pad(_as_rows(data, 2), (0, 0, 0, 1))
    _fftr(rows)
    return rows.view(*data.shape[:-2], *rows.shape[1:])


def rfft(samples: Tensor) -> Tensor:
    """About `torch.fft.rfft(samples, norm="forward")`, for 8, 32, 128, 512... int16 samples."""
    bins: Tensor = ops.fixed_point_rfft(_as_rows(samples, 1))
    return bins.view(*samples.shape[:-1], *bins.shape[1:])


def filterbank_accumulate(x: Tensor, widths: Tensor, weights: Tensor) -> Tensor:
    """Overlapping triangular filters over uint32 `x`, which uint8 `widths` cut into bands.

    Output r sums `x * weights[:, 1]` over band r, and `x * weights[:, 0]` over band r + 1.
    `weights` is uint16, and the result holds 64 unsigned bits as int64.
    """
    if x.dtype != torch.uint32 or weights.dtype != torch.uint16:
        raise TypeError(f"x must be uint32 and weights uint16, got {x.dtype} and {weights.dtype}")
    out: Tensor = ops.filterbank_accumulate(
        _as_rows(x.view(torch.int32), 1), widths, weights.view(torch.int16)
    )
    return out.view(*x.shape[:-1], out.size(1))


class MelEnergies(NamedTuple):
    """What `mel_filterbank` returns."""

    energies: Tensor
    """int64 `[frames, channels]`, of samples that were shifted left."""
    shifts: Tensor
    """int32 `[frames]`: by how many bits."""

    def magnitudes(self) -> Tensor:
        """The square roots as float32, with the shifts undone."""
        return self.energies.float().sqrt() / (1 << self.shifts[..., None])


def mel_filterbank(
    samples: Tensor,
    sample_rate: int = 16000,
    *,
    window_ms: float = 25,
    step_ms: float = 10,
    channels: int = 32,
    low_hz: float = 125,
    high_hz: float = 7500,
) -> MelEnergies:
    """The energy in each mel band, for each whole window of int16 `samples`."""
    window, step = (int(sample_rate * ms / 1000) for ms in (window_ms, step_ms))
    both = ops.mel_filterbank(
        _as_rows(samples, 1), sample_rate, window, step, channels, low_hz, high_hz
    )
    return MelEnergies(*(x.view((*samples.shape[:-1], *x.shape[1:])) for x in both))
