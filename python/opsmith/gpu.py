"""GPU packs, and when the faults that GPU kernels find are raised."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from opsmith._ops.library import ops

__all__ = ["Pack", "check", "deferred_checks", "packs"]


class Pack(NamedTuple):
    architecture: str
    folder: str
    problem: str
    """Why this library cannot use it. Empty if it can."""


def packs() -> list[Pack]:
    """The packs in the folders that are searched, in that order. It needs no GPU."""
    return [Pack(*fields) for fields in zip(*ops._find_packs(), strict=True)]


def check() -> None:
    """Waits for the GPUs, and raises or warns of bad indices that deferred calls have met."""
    ops._check_deferred()


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Within it, no call on any thread waits for the GPU to learn whether its indices were good.

    Kernels still skip bad ones, and a call that works in place then changes nothing. `check` runs
    when the outermost block ends.
    """
    nested = ops._defer_gpu_checks(True)
    try:
        yield
    finally:
        ops._defer_gpu_checks(nested)
        if not nested:
            check()


def _search_installed_packs() -> None:
    # Their wheels share one namespace package, which may be spread over several site folders.
    spec = importlib.util.find_spec("opsmith_packs")
    for folder in (spec and spec.submodule_search_locations) or ():
        ops._add_pack_folder(os.fsencode(folder))


_search_installed_packs()
