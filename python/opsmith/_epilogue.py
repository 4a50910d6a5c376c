"""What follows a layer's product, for the calls that autograd or the compiler must see into."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Clamp = tuple[float | None, float | None]
Activation = Literal["gelu", "gelu_tanh", "silu", "hardswish", "sigmoid", "tanh"] | None

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def finished(
    out: Tensor,
    residual: Tensor | None,
    clamp: Clamp,
    dtype: torch.dtype,
    activation: Activation = None,
    gated: bool = False,
) -> Tensor:
    """The steps that a plain call fuses, one by one."""
    if activation not in _FUNCTIONS:
        raise ValueError(
            f"an activation must be one of {list(_FUNCTIONS)}; got {activation!r}. ReLU is a clamp"
        )
    if gated:
        if out.size(-1) % 2:
            raise ValueError(f"a gated layer needs an even number of outputs, got {out.size(-1)}")
        half = out.size(-1) // 2
        out, activation = _FUNCTIONS[activation](out[..., :half]) * out[..., half:], None
    out = _FUNCTIONS[activation](out if residual is None else out + residual)
    return (out if clamp == (None, None) else out.clamp(*clamp)).to(dtype)
