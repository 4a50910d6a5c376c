"""Layer, RMS and group norms.

With a `residual`, each normalizes `x + residual`, and returns the result and that sum.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith.functional._operands import floats

_NORMALIZE = direct(ops.normalize.default)


def _of_rows(
    kind: str,
    x: Tensor,
    shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
) -> Any:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"x has shape {list(x.shape)}, which does not end in {list(shape)}")
    if len(shape) == 1:
        out, total = _NORMALIZE(floats(x), kind, weight, bias, residual, eps, 1)
        return out if residual is None else (out, total)
    for name, given, wanted in (
        ("weight", weight, shape),
        ("bias", bias, shape),
        ("residual", residual, x.shape),
    ):
        if given is not None and given.shape != wanted:
            raise ValueError(f"{name} must have shape {list(wanted)}, got {list(given.shape)}")
    rows, weight, bias, added = (
        None if each is None else each.flatten(-len(shape)) for each in (x, weight, bias, residual)
    )
    found = _of_rows(kind, rows, math.prod(shape), weight, bias, eps, added)  # type: ignore[arg-type]
    return found.view(x.shape) if residual is None else tuple(each.view(x.shape) for each in found)


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    return _of_rows("layer", x, normalized_shape, weight, bias, eps, residual)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Any:
    """By default `eps` is float32's, as in PyTorch."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _of_rows("rms", x, normalized_shape, weight, None, eps, residual)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """For [batch, channels, ...]. Channels-last images need no copy."""
    out, total = _NORMALIZE(floats(x), "group", weight, bias, residual, eps, num_groups)
    return out if residual is None else (out, total)
