"""When the faults that GPU kernels find are raised, and what a CUDA graph may not capture."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from opsmith._ops.library import ops
from opsmith._torch_private import breaks_the_graph


class _OpenBlocks:
    """One thread's blocks of `deferred_checks`. They may end in any order, so it counts them."""

    def __init__(self) -> None:
        self.count = 0
        self.thread = threading.current_thread()
        self.log = ops._open_fault_log()
        self.autograd_used_threads = torch.autograd.is_multithreading_enabled()


_open_blocks: dict[threading.Thread, _OpenBlocks] = {}


# The compiler would delete these functions' operators, which neither take nor give a tensor.
@breaks_the_graph
def check() -> None:
    """Waits for the GPUs, and raises or warns of the bad indices that this thread's deferred calls,
    or the replays of any graph, have met."""
    refuse_capture("opsmith.gpu.check", "it waits for the GPU. Call it after the replay")
    # All three run even if one raises, so that nothing is left over for the next check.
    with contextlib.ExitStack() as later:
        later.callback(lambda: _warn(ops._check_replays()))
        later.callback(ops._uncount_refused_steps)
        _warn(ops._check_deferred_calls())


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Within it, this thread's calls do not wait for the GPU to learn if their indices were good.

    Kernels still skip bad ones, and a call that works in place then changes nothing. `check` runs
    when the outermost block ends. Backward passes run on this thread, so they are deferred too.
    """
    blocks = _begin_block()
    is_exiting = False
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        is_exiting = True
        raise
    finally:
        _end_block(blocks, is_exiting)


@breaks_the_graph
def _begin_block() -> _OpenBlocks:
    blocks = _open_blocks.get(threading.current_thread())
    if blocks is None:
        blocks = _OpenBlocks()
        _open_blocks[blocks.thread] = blocks
        torch.autograd.set_multithreading_enabled(False)
    blocks.count += 1
    return blocks


@breaks_the_graph
def _end_block(blocks: _OpenBlocks, is_exiting: bool) -> None:
    blocks.count -= 1
    if blocks.count > 0:
        return
    try:
        if blocks.thread is not threading.current_thread():
            ops._uncount_refused_steps()
            raise RuntimeError(
                "opsmith.gpu.deferred_checks: this block began on another thread, so its faults "
                "cannot be checked. Do not yield or await within it."
            )
        torch.autograd.set_multithreading_enabled(blocks.autograd_used_threads)
        # The calls of a block within a capture have not run.
        if not is_capturing():
            check()
    except RuntimeError as fault:
        if not is_exiting:
            raise
        _warn(str(fault))  # A loop that skips bad batches must not swallow Ctrl-C.
    finally:
        ops._close_fault_log(blocks.log)
        del _open_blocks[blocks.thread]


def _warn(message: str) -> None:
    if message:
        warnings.warn(message, stacklevel=2)


def uncount_refused_steps() -> None:
    """Makes the modules' step counts true, before one is saved or replaced."""
    if _open_blocks:
        ops._uncount_refused_steps()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(name: str, reason: str) -> None:
    if not torch.compiler.is_compiling() and is_capturing():
        raise RuntimeError(f"{name}: a graph cannot capture this call, because {reason}.")
