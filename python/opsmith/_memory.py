"""Large tensors on huge pages, and on pages that are already mapped."""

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


def keep_freed_memory() -> None:
    """Makes glibc keep 62 MiB of freed memory, so that a step does not fault its tensors in again.

    It keeps twice the largest block, of up to 32 MiB, that the process has ever freed. So this sets
    no option: it frees one such block, whose pages were never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
