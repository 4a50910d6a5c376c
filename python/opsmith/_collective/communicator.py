"""One rank's end of a group."""

import datetime
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from opsmith._collective.gradients import without_gradient
from opsmith._collective.hosts import Hosts
from opsmith._collective.link import Link
from opsmith._collective.term import Term
from opsmith._ops.library import direct, ops

_all_reduce = direct(ops._all_reduce.default)
_reduce_scatter = direct(ops._reduce_scatter.default)
_all_gather = direct(ops._all_gather.default)
_matmul_all_reduce = direct(ops._matmul_all_reduce.default)
_MOST_AXES = 8


def _check(call: str, tensor: object, least_axes: int) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{call}: expected a tensor, got {type(tensor).__name__}")
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise ValueError(
            f"{call}: expected a dense CPU tensor, got {tensor.layout} on {tensor.device}"
        )
    if not least_axes <= tensor.dim() <= _MOST_AXES:
        raise ValueError(f"{call}: expected {least_axes} to {_MOST_AXES} axes, got {tensor.dim()}")


class Communicator:
    """Ranks on one host exchange through shared memory, and hosts through the process group.

    All ranks build one together, and then make the same calls in the same order. If they disagree,
    or a call fails on one for any reason, all raise, and the communicator stays usable. If a rank
    dies or is late by more than the timeout, the others raise, and so does every later call.
    There is no gradient: a backward pass through a collective raises.

    Args:
        process_group: One that can send CPU tensors, such as gloo's. By default the world, or just
            this process if torch.distributed is not initialised.
        timeout: In seconds.
        host: Ranks that give different labels do not share memory, even if they could.

    Attributes:
        hosts: The ranks of each host.
    """

    _together: Callable[..., Tensor]
    """Calls a function that makes one collective, and tells all ranks if any part of it fails."""

    def __init__(
        self,
        process_group: distributed.ProcessGroup | None = None,
        *,
        timeout: float | datetime.timedelta = 300,
        host: str | None = None,
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
        if process_group is None and not distributed.is_initialized():
            self._join("", 0, 1, seconds)
            return
        group = distributed.group.WORLD if process_group is None else process_group
        if not isinstance(group, distributed.ProcessGroup):
            raise ValueError(f"process_group must be one that this rank is in, got {group!r}")
        hosts = Hosts(group, seconds, host)
        self.rank, self.size, self.hosts = group.rank(), group.size(), hosts.ranks
        self._use(hosts.link, hosts if len(hosts.ranks) > 1 else None)

    @classmethod
    def on_host(cls, name: str, rank: int, size: int, *, timeout: float = 300) -> "Communicator":
        """Joins processes or threads of one host, with no torch.distributed.

        `name`, of at most 80 bytes, tells the group from any other that is forming.
        """
        communicator = cls.__new__(cls)
        communicator._join(name, rank, size, timeout)
        return communicator

    def _join(self, name: str, rank: int, size: int, timeout: float) -> None:
        self._use(Link(name, rank, size, timeout), None)
        self.rank, self.size, self.hosts = rank, size, [list(range(size))]

    def _use(self, link: Link, across: Hosts | None) -> None:
        self._handle, self._across, self._together = link.handle, across, (across or link).run

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place, and returns `tensor`. Every rank gets the same bits.

        float32, float16 and bfloat16 are summed in float32; float64, int32 and int64 as they are.
        """
        return self._together(self._sum_in_place, tensor)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """This rank's equal part, along the first axis, of the sum."""
        return self._together(self._scatter, tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, of any dtype, joined along the first axis."""
        return self._together(self._gather, tensor)

    def _sum_in_place(self, tensor: Tensor) -> Tensor:
        _check("all_reduce", tensor, 0)
        if tensor.requires_grad and torch.is_grad_enabled():
            if tensor.is_leaf:
                raise ValueError(
                    "all_reduce: a leaf that requires a gradient is changed in place only under "
                    "torch.no_grad()"
                )
            # This copies nothing. It ends the tensor's history before any rank is involved.
            tensor.copy_(without_gradient(tensor.detach, [tensor]))
            with torch.no_grad():
                return self._sum_in_place(tensor)
        if self._across is None:
            _all_reduce(self._handle, tensor)
        else:
            self._across.all_reduce(tensor)
        return tensor

    def _scatter(self, tensor: Tensor) -> Tensor:
        _check("reduce_scatter", tensor, 1)
        if tensor.requires_grad and torch.is_grad_enabled():
            return without_gradient(lambda: self._scatter(tensor), [tensor])
        rows, rest = divmod(tensor.size(0), self.size)
        if rest:
            raise ValueError(
                f"reduce_scatter: {tensor.size(0)} rows do not divide by {self.size} ranks"
            )
        out = tensor.new_empty((rows, *tensor.shape[1:]))
        if self._across is None:
            _reduce_scatter(self._handle, out, tensor)
        else:
            self._across.reduce_scatter(tensor, out)
        return out

    def _gather(self, tensor: Tensor) -> Tensor:
        _check("all_gather", tensor, 1)
        if tensor.requires_grad and torch.is_grad_enabled():
            return without_gradient(lambda: self._gather(tensor), [tensor])
        out = tensor.new_empty((self.size * tensor.size(0), *tensor.shape[1:]))
        if self._across is None:
            _all_gather(self._handle, out, tensor)
        else:
            self._across.all_gather(tensor, out)
        return out

    def _sum_products(self, term: Term, out: Tensor) -> None:
        if self._across is None:
            _matmul_all_reduce(self._handle, out, *term)
        else:
            self._across.sum_products(term, out)

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size}, hosts={self.hosts})"

    def __deepcopy__(self, _: Any) -> "Communicator":
        """A copy of a model stays in the same group."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled; save a model's state_dict instead")
