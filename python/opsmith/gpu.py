"""GPU packs, and when the faults that GPU kernels find are raised."""

import importlib.util
import os
from typing import NamedTuple

from opsmith._gpu_checks import check, deferred_checks
from opsmith._ops.library import ops

__all__ = ["Pack", "check", "deferred_checks", "packs"]


class Pack(NamedTuple):
    """The GPU kernels for one architecture, as `packs` found them."""

    architecture: str
    folder: str
    problem: str
    """Why this library cannot use it. Empty if it can."""


def packs() -> list[Pack]:
    """The packs in the folders that are searched, in that order. It needs no GPU."""
    return [Pack(*fields) for fields in zip(*ops._find_packs(), strict=True)]


def _search_installed_packs() -> None:
    # Their wheels share one namespace package, which may be spread over several site folders.
    spec = importlib.util.find_spec("opsmith_packs")
    for folder in (spec and spec.submodule_search_locations) or ():
        ops._add_pack_folder(os.fsencode(folder))


_search_installed_packs()
