"""One rank's end of a group."""

import datetime
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from opsmith._collective.hosts import Hosts, open_link
from opsmith._collective.network import Network
from opsmith._collective.term import Term
from opsmith._ops.library import ops

_all_reduce = ops._all_reduce.default
_linear_all_reduce = ops._linear_all_reduce.default
_MOST_AXES = 8


class Communicator:
    """Ranks on one host exchange through shared memory, and hosts through the process group.

    All ranks build one together, and then make the same calls in the same order. If they disagree,
    or one's arguments are refused, all raise, and the communicator stays usable. If a rank dies or
    is late by more than the timeout, the others raise, and so does every later call.

    Args:
        process_group: One that can send CPU tensors, such as gloo's. By default the world, or just
            this process if torch.distributed is not initialised.
        timeout: In seconds.
        host: Ranks that give different labels do not share memory, even if they could.

    Attributes:
        hosts: The ranks of each host.
    """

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
        network = Network(group, seconds)
        hosts = Hosts(network, seconds, host)
        self.rank, self.size, self.hosts = network.rank, network.size, hosts.ranks
        self._link = hosts.link
        self._across = hosts if len(hosts.ranks) > 1 else None

    @classmethod
    def on_host(cls, name: str, rank: int, size: int, *, timeout: float = 300) -> "Communicator":
        """Joins processes or threads of one host, with no torch.distributed.

        `name`, of at most 80 bytes, tells the group from any other that is forming.
        """
        communicator = cls.__new__(cls)
        communicator._join(name, rank, size, timeout)
        return communicator

    def _join(self, name: str, rank: int, size: int, timeout: float) -> None:
        self._link, self._across = open_link(name, rank, size, timeout), None
        self.rank, self.size, self.hosts = rank, size, [list(range(size))]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place, and returns `tensor`. Every rank gets the same bits.

        float32, float16 and bfloat16 are summed in float32; float64, int32 and int64 as they are.
        """
        self._check("all_reduce", tensor, 0)
        if self._across is None:
            _all_reduce(self._link, tensor)
        else:
            tensor.detach().copy_(self._across.all_reduce(tensor.detach()))
        return tensor

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """This rank's equal part, along the first axis, of the sum."""
        self._check("reduce_scatter", tensor, 1)
        rows, rest = divmod(tensor.size(0), self.size)
        if rest:
            self._fail(f"reduce_scatter: {tensor.size(0)} rows do not divide by {self.size} ranks")
        if self._across is not None:
            total = self._across.all_reduce(tensor.detach(), "reduce_scatter")
            return total.narrow(0, self.rank * rows, rows).clone()
        out = tensor.new_empty((rows, *tensor.shape[1:]))
        ops._reduce_scatter.default(self._link, out, tensor)
        return out

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, of any dtype, joined along the first axis."""
        self._check("all_gather", tensor, 1)
        out = tensor.new_empty((self.size * tensor.size(0), *tensor.shape[1:]))
        if self._across is None:
            ops._all_gather.default(self._link, out, tensor)
        else:
            self._across.all_gather(tensor.detach(), out)
        return out

    def _sum_products(self, term: Term, out: Tensor) -> None:
        if self._across is None:
            _linear_all_reduce(self._link, out, *term.arguments())
        else:
            self._across.sum_products(term, out)

    def _check(self, call: str, tensor: object, least_axes: int) -> None:
        """For what would be refused before the core could tell the other ranks."""
        if not isinstance(tensor, Tensor):
            self._fail(f"{call}: expected a tensor, got {type(tensor).__name__}")
        if not tensor.is_cpu or tensor.layout != torch.strided:
            self._fail(
                f"{call}: expected a dense CPU tensor, got {tensor.layout} on {tensor.device}"
            )
        if not least_axes <= tensor.dim() <= _MOST_AXES:
            self._fail(f"{call}: expected {least_axes} to {_MOST_AXES} axes, got {tensor.dim()}")

    def _fail(self, reason: str) -> NoReturn:
        self._refuse(reason)
        raise ValueError(reason)

    def _refuse(self, reason: str) -> None:
        """In place of a call that this rank cannot make, so that the others raise too."""
        if self._across is None:
            ops._refuse(self._link, reason)
        else:
            self._across.refuse(reason)

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size}, hosts={self.hosts})"

    def __deepcopy__(self, _: Any) -> "Communicator":
        """A copy of a model stays in the same group."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled; save a model's state_dict instead")
