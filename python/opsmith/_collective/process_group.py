"""The torch.distributed backend "opsmith": a communicator's collectives, and gloo for the rest.

Each method takes all the forms of arguments that the base class's does, so that ranks which spell
one collective differently still meet.
"""

# The base class has an overload for each form, with other names for the same arguments.
# mypy: disable-error-code="override"

import atexit
import collections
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
from opsmith._collective.turns import Turns, Work

_SUMMED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)
_MOST_AXES = 8
# Ranks in step arrive within this of each other. Waiting is then cheaper than waking a thread.
_PATIENCE = 0.002
_NO_TIMEOUT = datetime.timedelta(0)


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


def _is_one_number(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= 8 and not tensor.requires_grad


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _options(call: str, given: Any, timeout: Any = None, op: Any = None, root: Any = None) -> Any:
    """A call's options. In their place it may have been given its reduction, root or timeout."""
    kind = private.collective_options(call)
    if isinstance(given, kind):
        return given
    options = kind()
    for value in (given, timeout, op, root):
        if isinstance(value, datetime.timedelta):
            options.timeout = value
        elif value is not None:
            setattr(options, "rootRank" if hasattr(options, "rootRank") else "reduceOp", value)
    return options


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
        # Under `join()`, DDP counts its ranks with a sum of one number. Only its C++ keeps the
        # work, whose Python half must live until the backward pass has waited for it.
        self._counts: collections.deque[Work] = collections.deque(maxlen=1024)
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

        if options.timeout <= _NO_TIMEOUT:
            return self._turns.take(run, list(results), options.asyncOp)
        work, seconds = self._turns.take(run, list(results), True), options.timeout.total_seconds()
        late = f"some rank did not arrive within {seconds:g} seconds"
        work.unless_finished_within(seconds, functools.partial(self._route.abort, late))
        if not options.asyncOp:
            work.wait()
        return work

    # Sums.

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, **named: Any) -> Any:
        tensors, options = _listed(tensors), _options("Allreduce", opts, timeout, **named)
        if len(tensors) != 1 or not _is_sum(options, *tensors):
            return self._gloo.allreduce(tensors, options)
        work = self._start(options, tensors, self._sum, (tensors[0], options))
        if options.asyncOp and _is_one_number(tensors[0]):
            self._counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        options = _options("AllreduceCoalesced", opts)
        if not _is_sum(options, *tensors):
            return self._gloo.allreduce_coalesced(tensors, options)
        return self._start(options, tensors, self._sum, *((t, options) for t in tensors))

    def reduce_scatter(
        self, outs: Any, lists: Any, opts: Any = None, timeout: Any = None, **named: Any
    ) -> Any:
        outs, lists = ([outs], [lists]) if isinstance(outs, Tensor) else (outs, lists)
        options = _options("ReduceScatter", opts, timeout, **named)
        if len(outs) != 1 or not _is_sum(options, *outs, *lists[0]):
            return self._gloo.reduce_scatter(outs, lists, options)
        return self._start(options, outs, self._sum_parts, (outs[0], lists[0], options))

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        options = _options("ReduceScatter", opts)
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

    def allgather(self, lists: Any, tensors: Any, opts: Any = None, timeout: Any = None) -> Any:
        lists, tensors = ([lists], [tensors]) if isinstance(tensors, Tensor) else (lists, tensors)
        options = _options("Allgather", opts, timeout)
        if len(tensors) != 1 or not _are_plain(*tensors, *lists[0]):
            return self._gloo.allgather(lists, tensors, options)
        # As an all-to-all, it writes each part in its place, and lets them differ in size.
        arguments = (list(tensors) * self.size(), lists[0])
        return self._start(options, lists[0], self._route.exchange, arguments)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        calls = zip(outs, tensors, strict=True)
        return self._start(_options("Allgather", opts), outs, self._gather, *calls)

    def all_to_all_single(
        self, out: Any, tensor: Any, out_rows: Any, rows: Any, opts: Any = None, timeout: Any = None
    ) -> Any:
        options = _options("AllToAll", opts, timeout)
        return self._start(options, [out], self._route.all_to_all, (tensor, rows, out, out_rows))

    def alltoall(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        return self._start(_options("AllToAll", opts), outs, self._route.exchange, (tensors, outs))

    def gather(
        self, lists: Any, tensors: Any, opts: Any = None, timeout: Any = None, **named: Any
    ) -> Any:
        lists, (tensor,) = ([lists], [tensors]) if isinstance(tensors, Tensor) else (lists, tensors)
        options = _options("Gather", opts, timeout, **named)
        parts = lists[0] if self.rank() == options.rootRank else []
        return self._start(options, parts, self._with_root, ("gather", tensor, parts, options))

    def scatter(
        self, outs: Any, lists: Any, opts: Any = None, timeout: Any = None, **named: Any
    ) -> Any:
        (out,), lists = ([outs], [lists]) if isinstance(outs, Tensor) else (outs, lists)
        options = _options("Scatter", opts, timeout, **named)
        parts = lists[0] if self.rank() == options.rootRank else []
        return self._start(options, [out], self._with_root, ("scatter", out, parts, options))

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, **named: Any) -> Any:
        tensors, options = _listed(tensors), _options("Broadcast", opts, timeout, **named)
        if len(tensors) != 1 or not _are_plain(*tensors):
            return self._gloo.broadcast(tensors, options)
        return self._start(options, tensors, self._broadcast, (tensors[0], options.rootRank))

    def barrier(self, opts: Any = None, timeout: Any = None) -> Any:
        return self._start(_options("Barrier", opts, timeout), [], self._route.barrier, ())

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        # Gloo lets the ranks' shapes differ, and programs send a flat buffer into a shaped one.
        flat = tensor.view(-1) if tensor.is_contiguous() else tensor.flatten().clone()
        self._route.broadcast(flat, root)
        if not tensor.is_contiguous() and self.rank() != root:
            tensor.copy_(flat.view(tensor.shape))

    def _with_root(self, call: str, own: Tensor, parts: list[Tensor], options: Any) -> None:
        """A gather or a scatter, as an all-to-all that is empty between any two other ranks."""
        root, nothing = options.rootRank, [own.new_empty(0)] * self.size()
        if not 0 <= root < self.size():
            raise ValueError(f"{call}: root must be from 0 to {self.size() - 1}, got {root}")
        alone = [*nothing[:root], own, *nothing[root + 1 :]]
        everyone = parts if self.rank() == root else nothing
        self._route.exchange(*((alone, everyone) if call == "gather" else (everyone, alone)))

    def _gather(self, out: Tensor, tensor: Tensor) -> None:
        self._check_joined("all_gather", tensor, out)
        flat = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
        self._route.all_gather(tensor.reshape(-1), flat)
        if not out.is_contiguous():
            out.copy_(flat.view(out.shape))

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
