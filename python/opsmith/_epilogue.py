"""What follows a layer's product, for the calls that autograd or the compiler must see into."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._torch_private import is_tracing

Clamp = tuple[float | None, float | None]
Activation = Literal["gelu", "gelu_tanh", "silu", "hardswish", "sigmoid", "tanh"] | None

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys((None, "none"), lambda x: x),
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
    """The steps that a plain call fuses, one by one. It refuses what that call would."""
    low, high = clamp
    if low is not None and high is not None and not low <= high:
        raise ValueError(f"a clamp's min must be at most its max, got {low} and {high}")
    # TorchScript's tracer makes each size a tensor, and would warn of the comparisons below.
    checks_sizes = torch.compiler.is_compiling() or not is_tracing()
    if activation not in _FUNCTIONS:
        raise ValueError(
            f"an activation must be one of {list(_FUNCTIONS)}; got {activation!r}. ReLU is a clamp"
        )
    if gated:
        if checks_sizes and out.size(-1) % 2:
            raise ValueError(f"a gated layer needs an even number of outputs, got {out.size(-1)}")
        half = out.size(-1) // 2
        out, activation = _FUNCTIONS[activation](out[..., :half]) * out[..., half:], None
    if checks_sizes and residual is not None and residual.shape != out.shape:
        raise ValueError(f"residual must have shape {list(out.shape)}, got {list(residual.shape)}")
    out = _FUNCTIONS[activation](out if residual is None else out + residual)
    return (out if clamp == (None, None) else out.clamp(*clamp)).to(dtype)
