"""Large tensors on huge pages."""

from collections.abc import Sequence

import torch

from opsmith._ops.library import ops


def use_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Moves a CPU tensor's memory to huge pages, in place, where the system allows it."""
    if tensor.is_cpu:
        ops._use_huge_pages(tensor)
    return tensor


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None = None
) -> torch.Tensor:
    return use_huge_pages(torch.empty(shape, dtype=dtype, device=device))
