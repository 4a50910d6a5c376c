"""The torch.distributed backend "opsmith": a communicator's collectives, and gloo for the rest.

Each method takes the one form of its arguments that torch.distributed and DDP use. Any other form,
like any other method, goes to gloo.
"""

import atexit
import datetime
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from opsmith import _torch_private as private
from opsmith._collective.hosts import Hosts, summed_as
from opsmith._collective.link import Link
from opsmith._collective.turns import Turns

_SUMMED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)
_MOST_AXES = 8
# Ranks in step arrive within this of each other. Waiting is then cheaper than waking a thread.
_PATIENCE = 0.002


def register() -> None:
    private.register_cpu_backend("opsmith", ProcessGroup)


def _are_plain(*tensors: Tensor) -> bool:
    return all(t.is_cpu and t.layout == torch.strided and t.dim() <= _MOST_AXES for t in tensors)


def _is_sum(options: Any, *tensors: Tensor) -> bool:
    """An average of floats counts, since it is a sum and then a division."""
    if options.reduceOp == distributed.ReduceOp.AVG:
        summed: Sequence[torch.dtype] = _SUMMED[:4]
    else:
        summed = _SUMMED if options.reduceOp == distributed.ReduceOp.SUM else ()
    return all(t.dtype in summed for t in tensors) and _are_plain(*tensors)


class ProcessGroup(distributed.ProcessGroup):
    """Attributes:
    hosts: The ranks of each host.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        gloo: Any = distributed.ProcessGroupGloo(store, rank, size, timeout=timeout)
        self._gloo: Any = distributed.ProcessGroup(store, rank, size)
        private.give_gloo_to(gloo, self, self._gloo)
        hosts = Hosts(gloo, timeout.total_seconds(), os.environ.get("OPSMITH_HOST"))
        self.hosts, self._store = hosts.ranks, store
        self._route: Link | Hosts = hosts.link if len(hosts.ranks) == 1 else hosts
        self._turns = Turns(
            functools.partial(hosts.link.others_arrive_within, _PATIENCE)
            if self._route is hosts.link
            else lambda: False
        )
        _open_groups.add(self)

    def _start(
        self,
        options: Any,
        results: Sequence[Tensor],
        collective: Callable[..., None],
        *calls: tuple[Any, ...],
    ) -> Any:
        """Makes one collective for each of `calls`, which are its arguments."""

        def run() -> None:
            # As with gloo, autograd does not hear of a collective or of what it writes.
            with private.below_versioning():
                for arguments in calls:
                    self._route.run(collective, *arguments)

        return self._turns.take(run, list(results), options.asyncOp)

    # Sums.

    def allreduce(self, *given: Any, **named: Any) -> Any:
        match given:
            case [[tensor], distributed.AllreduceOptions() as options] if _is_sum(options, tensor):
                return self._start(options, [tensor], self._sum, (tensor, options))
        return self._gloo.allreduce(*given, **named)

    def allreduce_coalesced(self, *given: Any, **named: Any) -> Any:
        match given:
            case [tensors, options] if _is_sum(options, *tensors):
                return self._start(options, tensors, self._sum, *((t, options) for t in tensors))
        return self._gloo.allreduce_coalesced(*given, **named)

    def reduce_scatter(self, *given: Any, **named: Any) -> Any:
        match given:
            case [[out], [parts], options] if _is_sum(options, out, *parts):
                return self._start(options, [out], self._sum_parts, (out, parts, options))
        return self._gloo.reduce_scatter(*given, **named)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        options = opts or distributed.ReduceScatterOptions()
        if not _is_sum(options, out, tensor):
            return self._gloo._reduce_scatter_base(out, tensor, options)
        return self._start(options, [out], self._scatter_sum, (out, tensor, options))

    def reduce_scatter_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        options = opts or distributed.ReduceScatterOptions()
        if not _is_sum(options, *outs, *tensors):
            return self._gloo.reduce_scatter_tensor_coalesced(outs, tensors, options)
        calls = ((*pair, options) for pair in zip(outs, tensors, strict=True))
        return self._start(options, outs, self._scatter_sum, *calls)

    def _average(self, total: Tensor, options: Any) -> None:
        if options.reduceOp == distributed.ReduceOp.AVG:
            total.div_(self.size())

    def _sum(self, tensor: Tensor, options: Any) -> None:
        self._route.all_reduce(tensor)
        self._average(tensor, options)

    def _scatter_sum(self, out: Tensor, tensor: Tensor, options: Any) -> None:
        self._check_joined("reduce_scatter", out, tensor)
        flat = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
        self._route.reduce_scatter(tensor.reshape(-1), flat)
        if not out.is_contiguous():
            out.copy_(flat.view(out.shape))
        self._average(out, options)

    def _sum_parts(self, out: Tensor, parts: list[Tensor], options: Any) -> None:
        if len(parts) == self.size() and all(part.shape == out.shape for part in parts):
            return self._scatter_sum(out, torch.stack(parts), options)
        # Parts of different sizes go to their ranks as they are, and are summed there.
        terms = out.new_empty((self.size(), *out.shape)).unbind()
        self._route.exchange(parts, terms)
        out.copy_(functools.reduce(Tensor.add_, terms[1:], terms[0].to(summed_as(out.dtype))))
        return self._average(out, options)

    # Movement.

    def allgather(self, *given: Any, **named: Any) -> Any:
        match given:
            case [[parts], [tensor], options] if _are_plain(tensor, *parts):
                return self._start(options, parts, self._gather_parts, (parts, tensor))
        return self._gloo.allgather(*given, **named)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        options = opts or distributed.ReduceScatterOptions()
        return self._start(options, outs, self._gather, *zip(outs, tensors, strict=True))

    def all_to_all_single(self, *given: Any, **named: Any) -> Any:
        match given:
            case [out, tensor, out_rows, rows, distributed.AllToAllOptions() as options]:
                arguments = (tensor, rows, out, out_rows)
                return self._start(options, [out], self._route.all_to_all, arguments)
        return self._gloo.alltoall_base(*given, **named)

    def alltoall(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        options = opts or distributed.AllToAllOptions()
        return self._start(options, outs, self._route.exchange, (tensors, outs))

    def gather(self, *given: Any, **named: Any) -> Any:
        match given:
            case [lists, [tensor], distributed.GatherOptions() as options] if _are_plain(tensor):
                parts = lists[0] if self.rank() == options.rootRank else self._only(tensor, None)
                arguments = (self._only(tensor, options.rootRank), parts)
                return self._start(options, parts, self._route.exchange, arguments)
        return self._gloo.gather(*given, **named)

    def scatter(self, *given: Any, **named: Any) -> Any:
        match given:
            case [[out], lists, distributed.ScatterOptions() as options] if _are_plain(out):
                parts = lists[0] if self.rank() == options.rootRank else self._only(out, None)
                arguments = (parts, self._only(out, options.rootRank))
                return self._start(options, [out], self._route.exchange, arguments)
        return self._gloo.scatter(*given, **named)

    def broadcast(self, *given: Any, **named: Any) -> Any:
        match given:
            case [[tensor], distributed.BroadcastOptions() as options] if _are_plain(tensor):
                arguments = (tensor, options.rootRank)
                return self._start(options, [tensor], self._route.broadcast, arguments)
        return self._gloo.broadcast(*given, **named)

    def barrier(self, opts: Any = None) -> Any:
        options = (
            opts if isinstance(opts, distributed.BarrierOptions) else distributed.BarrierOptions()
        )
        return self._start(options, [], self._route.barrier, ())

    def _only(self, tensor: Tensor, rank: int | None) -> list[Tensor]:
        """One side of an all-to-all, which is empty for all the other ranks."""
        return [tensor if each == rank else tensor.new_empty(0) for each in range(self.size())]

    def _gather(self, out: Tensor, tensor: Tensor) -> None:
        self._check_joined("all_gather", tensor, out)
        flat = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
        self._route.all_gather(tensor.reshape(-1), flat)
        if not out.is_contiguous():
            out.copy_(flat.view(out.shape))

    def _gather_parts(self, parts: list[Tensor], tensor: Tensor) -> None:
        """As an all-to-all, which writes each part in its place, and lets them differ in size."""
        self._route.exchange([tensor] * self.size(), parts)

    def _check_joined(self, call: str, part: Tensor, whole: Tensor) -> None:
        if whole.numel() != self.size() * part.numel() or whole.dtype != part.dtype:
            raise RuntimeError(
                f"{call}: {whole.dtype} {list(whole.shape)} is not {self.size()} parts of "
                f"{part.dtype} {list(part.shape)}"
            )

    # The names that these have before PyTorch 2.13.
    _allgather_base: Any = all_gather_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    _reduce_scatter_base: Any = reduce_scatter_single
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    alltoall_base: Any = all_to_all_single

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        self._turns.finish()
        super().shutdown()

    def abort(self) -> None:
        self._route.abort(f"rank {self.rank()} aborted its process group")
        self._turns.finish()


_open_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


@atexit.register
def _leave_groups() -> None:
    """A thread that came out of a collective while Python exits would abort the process."""
    for group in list(_open_groups):
        if group._turns.is_busy():
            group.abort()
