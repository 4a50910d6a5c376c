"""The shared memory of one host's ranks."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opsmith._collective import signals
from opsmith._ops.library import ops
from opsmith._torch_private import native_call

_all_reduce, _reduce_scatter, _all_gather, _broadcast, _exchange, _all_to_all, _barrier, _arrive = (
    native_call(operator.default)
    for operator in (
        ops._all_reduce,
        ops._reduce_scatter,
        ops._all_gather,
        ops._broadcast,
        ops._exchange,
        ops._all_to_all,
        ops._barrier,
        ops._others_arrive_within,
    )
)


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

    def run(self, collective: Callable[..., Any], *arguments: Any) -> Any:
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

    # `Hosts` has the same collectives. There, only an all-reduce or an all-to-all may have gaps.

    def all_reduce(self, tensor: Tensor) -> None:
        _all_reduce(self.handle, tensor, None)

    def reduce_scatter(self, tensor: Tensor, out: Tensor) -> None:
        _reduce_scatter(self.handle, out, tensor)

    def all_gather(self, tensor: Tensor, out: Tensor) -> None:
        _all_gather(self.handle, out, tensor)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        _broadcast(self.handle, tensor, root)

    def exchange(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """An all-to-all, with a tensor for each rank on each side."""
        _exchange(self.handle, outputs, inputs)

    def all_to_all(
        self, tensor: Tensor, rows: Sequence[int], out: Tensor, out_rows: Sequence[int]
    ) -> None:
        """The same for parts of the first axis, which are equal unless their rows are given."""
        _all_to_all(self.handle, out, tensor, out_rows, rows)

    def barrier(self) -> None:
        _barrier(self.handle)

    def others_arrive_within(self, seconds: float) -> bool:
        """Promises this rank's next call, and says whether the others make or promise theirs."""
        return bool(_arrive(self.handle, seconds))
