"""GPU packs, and when the faults that GPU kernels find are raised."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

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


class _OpenBlocks(threading.local):
    """A thread's blocks of `deferred_checks`. They are counted, since coroutines may leave them in
    any order."""

    count = 0
    autograd_used_threads = True


_blocks = _OpenBlocks()


def check() -> None:
    """Waits for the GPUs, and raises or warns of the bad indices that this thread's deferred calls,
    or the replays of any graph, have met."""
    ops._check_deferred_calls()
    # Waiting would spoil a capture, in which no replay runs anyway.
    if not _is_capturing():
        ops._check_replays()


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Within it, this thread's calls do not wait for the GPU to learn if their indices were good.

    Kernels still skip bad ones, and a call that works in place then changes nothing. `check` runs
    when the outermost block ends. Backward passes run on this thread, so they are deferred too.
    """
    if _blocks.count == 0:
        ops._defer_gpu_checks(True)
        _blocks.autograd_used_threads = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
    _blocks.count += 1
    try:
        yield
    finally:
        _blocks.count -= 1
        if _blocks.count == 0:
            torch.autograd.set_multithreading_enabled(_blocks.autograd_used_threads)
            try:
                check()
            finally:
                ops._defer_gpu_checks(False)


def _uncount_refused_steps() -> None:
    """Makes the modules' step counts true, before one is saved or replaced."""
    if _blocks.count > 0:
        ops._uncount_refused_steps()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _search_installed_packs() -> None:
    # Their wheels share one namespace package, which may be spread over several site folders.
    spec = importlib.util.find_spec("opsmith_packs")
    for folder in (spec and spec.submodule_search_locations) or ():
        ops._add_pack_folder(os.fsencode(folder))


_search_installed_packs()
