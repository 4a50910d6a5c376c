"""The shared memory of one host's ranks."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opsmith._collective import signals
from opsmith._ops.library import ops


def reason_of(error: BaseException) -> str:
    """As the other ranks are told it."""
    return (str(error) or type(error).__name__).encode(errors="replace").decode()


class Link:
    """Attributes:
    handle: What the operators take.
    calls: The core's own count of this rank's calls. Its `value` is always current.
    refuse: Takes a reason, in place of a call that this rank cannot make.
    abort: Takes a reason, and breaks the group.
    """

    def __init__(self, name: str, rank: int, size: int, timeout: float) -> None:
        try:
            # Operators write to the handle, which an inference tensor allows only in that mode.
            with torch.inference_mode(False):
                self.handle: Tensor = ops._open_communicator(name, rank, size, timeout)
        finally:
            signals.raise_caught()
        self.calls = ctypes.c_int64.from_address(ops._count_of_calls(self.handle).data_ptr())
        # These are not methods, whose frames torch.compile would trace instead of running them.
        self.refuse = functools.partial(ops._refuse, self.handle)
        self.abort = functools.partial(ops._abort, self.handle)

    def run(self, collective: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs all of one collective, from its first check on, so that any failure reaches all."""
        before = None if is_dynamo_compiling() else self.calls.value
        try:
            return collective(*arguments)
        except BaseException as error:
            # Once a call has reached the core, the core tells the other ranks.
            if self.calls.value == before:
                self.refuse(reason_of(error))
            signals.raise_caught()
            raise
