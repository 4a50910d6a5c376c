"""Fourier transforms with the names, arguments and gradients of `torch.fft`.

float16, bfloat16, complex32 and integers are computed, and returned, in single precision.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

# These only make or move numbers, so they are PyTorch's own.
from torch.fft import fftfreq, fftshift, ifftshift, rfftfreq

from opsmith._contract.storage import whole
from opsmith._ops.library import direct, ops
from opsmith._ops.signal import OPPOSITE_NORM

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2",
    "ifftn", "ifftshift", "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2",
    "rfftfreq", "rfftn",
]  # fmt: skip

_forward, _in_place = direct(ops.fft.default), direct(ops.fft_in_place.default)

Sizes = Sequence[int] | None
Kind = Literal["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


class _AlongOneAxis(Protocol):
    def __call__(
        self,
        input: Tensor,
        n: int | None = None,
        dim: int = -1,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor: ...


class _AlongAxes(Protocol):
    def __call__(
        self,
        input: Tensor,
        s: Sizes = None,
        dim: Sizes | int = ...,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor: ...


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    if size <= x.size(axis):
        return x if size == x.size(axis) else x.narrow(axis, 0, size)
    return torch.nn.functional.pad(
        whole("fft", x), [0, 0] * (x.dim() - 1 - axis % x.dim()) + [0, size - x.size(axis)]
    )


def _transform(
    kind: Kind, x: Tensor, sizes: Sizes, axes: Sequence[int], norm: str | None, out: Tensor | None
) -> Tensor:
    norm = "backward" if norm is None else norm
    if norm not in OPPOSITE_NORM:
        raise ValueError(f"{kind}: norm must be one of {list(OPPOSITE_NORM)}, got {norm!r}")
    from_reals, to_reals = kind in ("rfft", "ihfft"), kind in ("irfft", "hfft")
    if from_reals and x.is_complex():
        raise TypeError(f"{kind} takes real numbers, got {x.dtype}")
    double = x.dtype in (torch.float64, torch.complex128)
    dtype = (
        (torch.float64 if double else torch.float32)
        if from_reals
        else (torch.complex128 if double else torch.complex64)
    )
    if x.dtype != dtype:
        x = whole(kind, x).to(dtype)

    real_length = None
    if sizes is not None or from_reals or to_reals:
        if not axes or (sizes is not None and len(sizes) != len(axes)):
            raise ValueError(
                f"{kind}: s and dim must name the same one or more axes, got {sizes} and {axes}"
            )
        lengths = [
            x.size(axis) if n == -1 else n
            for axis, n in zip(axes, sizes or [-1] * len(axes), strict=True)
        ]
        if to_reals and (sizes is None or sizes[-1] == -1):
            lengths[-1] = 2 * (lengths[-1] - 1)
        if min(lengths) < 1:
            raise ValueError(f"{kind}: each length must be at least 1, got {lengths}")
        if from_reals or to_reals:
            real_length = lengths[-1]
            lengths[-1] = real_length // 2 + 1 if to_reals else real_length
        for axis, length in zip(axes, lengths, strict=True):
            x = _resized(x, axis, length)

    # A Hermitian signal's transform is the opposite one of its conjugate.
    norm = OPPOSITE_NORM[norm] if kind in ("hfft", "ihfft") else norm
    if out is not None and x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{kind}: a transform with out= has no gradient")
    # Inductor cannot compile an operator that writes to a complex argument.
    if out is x and real_length is None and not torch.compiler.is_compiling():
        _in_place(x, axes, kind == "ifft", norm)
        return x
    result: Tensor = _forward(
        x.conj() if kind == "hfft" else x, axes, to_reals or kind == "ifft", norm, real_length
    )
    if kind == "ihfft":
        result = result.conj().resolve_conj()
    if out is not None and not (out.is_complex() or (to_reals and out.is_floating_point())):
        raise TypeError(f"{kind}: out is {out.dtype}, but the result is {result.dtype}")
    if out is None:
        return result
    if out.shape != result.shape:
        return out.resize_(result.shape).copy_(result)
    return whole(kind, out).copy_(result)


def _along_one_axis(kind: Kind) -> _AlongOneAxis:
    def function(
        input: Tensor,
        n: int | None = None,
        dim: int = -1,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        return _transform(kind, input, None if n is None else (n,), (dim,), norm, out)

    function.__name__ = function.__qualname__ = kind
    return function


def _along_axes(kind: Kind, usual: Sizes = None) -> _AlongAxes:
    def function(
        input: Tensor,
        s: Sizes = None,
        dim: Sizes | int = usual,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if dim is None:
            dim = list(range(-(input.dim() if s is None else len(s)), 0))
        return _transform(kind, input, s, (dim,) if isinstance(dim, int) else dim, norm, out)

    function.__name__ = function.__qualname__ = kind + ("n" if usual is None else "2")
    return function


_KINDS: tuple[Kind, ...] = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
fft, ifft, rfft, irfft, hfft, ihfft = map(_along_one_axis, _KINDS)
fft2, ifft2, rfft2, irfft2, hfft2, ihfft2 = (_along_axes(kind, (-2, -1)) for kind in _KINDS)
fftn, ifftn, rfftn, irfftn, hfftn, ihfftn = map(_along_axes, _KINDS)
