"""Collectives that span hosts. Where all ranks get the same result, each host's first rank speaks
for it, and then tells the rest. Otherwise data goes straight to the rank that needs it.

A collective first allocates all that it needs, and takes its step within the host. Then all ranks
agree on the call through the network. A failure up to there leaves the group usable. After it
nothing but the transport should fail, and anything that does breaks the group.
"""

import functools
import hashlib
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from opsmith._collective import signals
from opsmith._collective.link import Link, reason_of
from opsmith._collective.network import Network
from opsmith._collective.term import Term
from opsmith._ops.library import direct, ops
from opsmith._torch_private import never_compiled, storage_id

_all_reduce = direct(ops._all_reduce.default)
_TILE_COLUMNS, _TILE_BYTES = 128, 132


def _identity(label: str | None) -> str:
    """Ranks can meet if they have one kernel, one namespace of sockets, and one user."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = (boot, os.stat("/proc/self/ns/net").st_ino, os.geteuid(), label)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def summed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class Hosts:
    """Attributes:
    ranks: Those of each host.
    link: This host's shared memory.
    """

    def __init__(self, group: distributed.ProcessGroup, timeout: float, label: str | None) -> None:
        self.link = self._alone = Link("", 0, 1, timeout)
        self._network = network = Network(group, timeout)
        self._process, self._in_use, self._agreed = os.getpid(), threading.Lock(), False
        try:
            self.ranks = self._meet(timeout, label)
            if len(self.ranks) > 1:
                network.keep_from_children()
        except BaseException as error:
            network.close(reason_of(error))
            raise
        self._leaders = [ranks[0] for ranks in self.ranks]
        self._leads = network.rank in self._leaders
        self._local = next(ranks for ranks in self.ranks if network.rank in ranks)

    def _meet(self, timeout: float, label: str | None) -> list[list[int]]:
        network = self._network
        texts = network.gather_texts(f"{_identity(label)} {secrets.token_hex(16)}")
        by_identity: dict[str, list[int]] = {}
        for rank, text in enumerate(texts):
            by_identity.setdefault(text.split()[0], []).append(rank)
        local = by_identity[texts[network.rank].split()[0]]
        fault = ""
        try:
            name = texts[local[0]].split()[1]
            self.link = Link(name, local.index(network.rank), len(local), timeout)
        except RuntimeError as error:
            fault = str(error)
        faults = network.gather_texts(fault)
        hosts = []
        for ranks in by_identity.values():
            cause = next(filter(None, (faults[rank] for rank in ranks)), None)
            hosts += [ranks] if cause is None else [[rank] for rank in ranks]
            if cause is not None and ranks is local:
                warnings.warn(f"{cause}; using the process group, which is slower", stacklevel=4)
                self.link = self._alone
        return hosts

    @never_compiled
    def run(self, collective: Callable[..., Any], *arguments: Any) -> Any:
        """Runs all of one collective, from its first check on, so that any failure reaches all."""
        if os.getpid() != self._process:
            raise RuntimeError("a communicator cannot be used in a forked process")
        if not self._in_use.acquire(blocking=False):
            self.abort("two threads of a rank used it at once")
            raise RuntimeError("another thread is using this communicator")
        calls, rounds = self.link.calls.value, self._network.rounds
        try:
            return collective(*arguments)
        except BaseException as error:
            try:
                self._report(error, self.link.calls.value > calls, self._network.rounds > rounds)
            except BaseException as cause:
                self.abort(f"rank {self._network.rank} failed: {reason_of(cause)}")
                raise
            raise
        finally:
            self._agreed = False
            self._in_use.release()

    def _report(self, error: BaseException, host_knows: bool, network_knows: bool) -> None:
        """Refuses the steps that this rank has not taken, or raises if it cannot."""
        signals.raise_caught()
        # A refusal through the network waits for all ranks, which an interrupted one must not.
        if self._agreed or self._network.fault or not isinstance(error, Exception):
            raise error
        if not host_knows:
            self.link.refuse(reason_of(error))
            signals.raise_caught()
        if not network_knows:
            self._network.refuse(reason_of(error))

    def abort(self, reason: str) -> None:
        self.link.abort(reason)
        self._network.close(reason)

    def _agree(self, call: str, tensor: Tensor) -> None:
        self._network.agree(f"{call} of {tensor.dtype} {list(tensor.shape)}")
        self._agreed = True

    def all_reduce(self, tensor: Tensor) -> None:
        partial = tensor.new_empty(tensor.shape, dtype=summed_as(tensor.dtype))
        total = partial if partial.dtype == tensor.dtype else tensor.new_empty(tensor.shape)
        finish = self._sum_of_hosts(partial, total)
        _all_reduce(self.link.handle, partial, tensor)
        # This changes no value, and finds out in time whether the sum can be written back.
        tensor.mul_(1)
        self._agree("all_reduce", tensor)
        finish()
        tensor.copy_(total)

    def reduce_scatter(self, tensor: Tensor, out: Tensor) -> None:
        """Each rank sums its host's terms of its own part, and of a few other hosts' ranks' parts.
        So a part crosses the network once from each other host."""
        rank, size = self._network.rank, self._network.size

        def duties(host: list[int]) -> dict[int, list[int]]:
            others = [each for each in range(size) if each not in host]
            return {own: [own, *others[i :: len(host)]] for i, own in enumerate(host)}

        local = duties(self._local)
        most = len(local[self._local[0]])
        # A rank with fewer duties than the first sums its own part again, in the place of padding.
        order = [part for own, parts in local.items() for part in [*parts, own][:most]]
        parts = tensor.reshape(size, out.numel()).index_select(0, torch.tensor(order, device="cpu"))
        sums = parts.new_empty((most, out.numel()), dtype=summed_as(tensor.dtype))
        sends = dict(zip(local[rank], sums, strict=False))
        senders = (own for host in self.ranks for own, due in duties(host).items() if rank in due)
        terms = {sender: torch.empty_like(sums[0]) for sender in senders}
        self.link.reduce_scatter(parts, sums)
        self._agree("reduce_scatter", tensor)
        self._network.exchange(sends, terms)
        out.copy_(functools.reduce(Tensor.add_, terms.values()).view(out.shape))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        rank = self._network.rank
        if not 0 <= root < self._network.size:
            raise ValueError(f"broadcast: root must be below {self._network.size}, got {root}")
        speakers = [root if root in host else host[0] for host in self.ranks]
        speaker = next(each for each in speakers if each in self._local)
        self.link.barrier()
        self._agree(f"broadcast from rank {root}", tensor)
        if rank == root:
            self._network.exchange(dict.fromkeys(set(speakers) - {root}, tensor), {})
        elif rank == speaker:
            self._network.exchange({}, {root: tensor})
        self.link.broadcast(tensor, self._local.index(speaker))

    def exchange(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        size = self._network.size
        dtypes = {t.dtype for t in (*inputs, *outputs) if t.numel()}
        if len(inputs) != size or len(outputs) != size or len(dtypes) > 1:
            raise ValueError(
                f"all_to_all: it needs an input and an output of one dtype for each of {size} "
                f"ranks, got {len(inputs)} and {len(outputs)} of {sorted(map(str, dtypes))}"
            )
        remote = [rank for rank in range(size) if rank not in self._local]
        sends = {rank: inputs[rank].contiguous() for rank in remote}
        # What arrives waits in a copy if its place has gaps, or may hold what is still to be sent.
        sources = {storage_id(t) for t in inputs}
        arrivals = {
            rank: t if t.is_contiguous() and storage_id(t) not in sources else t.new_empty(t.shape)
            for rank, t in ((rank, outputs[rank]) for rank in remote)
        }
        self.link.barrier()
        sizes = [t.nbytes for t in (*inputs, *outputs)]
        self._network.agree_on_pairs(sizes, "".join(map(str, dtypes)).removeprefix("torch."))
        self._agreed = True
        self._network.exchange(sends, arrivals)
        self.link.exchange([inputs[r] for r in self._local], [outputs[r] for r in self._local])
        for rank, tensor in arrivals.items():
            if tensor is not outputs[rank]:
                outputs[rank].copy_(tensor)

    def all_to_all(
        self, tensor: Tensor, rows: Sequence[int], out: Tensor, out_rows: Sequence[int]
    ) -> None:
        def parts(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
            size = self._network.size
            return whole.split_with_sizes(list(sizes) or [whole.size(0) // size] * size)

        self.exchange(parts(tensor, rows), parts(out, out_rows))

    def barrier(self) -> None:
        self.link.barrier()
        self._network.agree("barrier")

    def all_gather(self, tensor: Tensor, out: Tensor) -> None:
        own = tensor.new_empty((len(self._local), tensor.numel()))
        hosts = self.ranks if self._leads else []
        parts = {ranks[0]: own.new_empty((len(ranks), own.size(1))) for ranks in hosts}
        ops._all_gather(self.link.handle, own, tensor.reshape(1, tensor.numel()))
        self._agree("all_gather", tensor)
        if self._leads:
            self._network.exchange(dict.fromkeys(parts, own), parts)
            by_rank = out.view(self._network.size, own.size(1))
            for ranks in self.ranks:
                for rank, part in zip(ranks, parts[ranks[0]], strict=True):
                    by_rank[rank] = part
        self.link.broadcast(out)

    def sum_products(self, term: Term, out: Tensor) -> None:
        partial = out.new_empty(out.shape, dtype=torch.float32)
        rows = out.view(out.shape[:-1].numel(), out.size(-1))
        if term.compression[0] != "float32":
            return self._sum_compressed(term, partial, rows)
        finish = self._sum_of_hosts(partial, out)
        ops._matmul_all_reduce(self.link.handle, partial, *term)
        self._agree("matmul_all_reduce", rows)
        return finish()

    def _sum_compressed(self, term: Term, partial: Tensor, out: Tensor) -> None:
        """Each rank's term is quantized by itself, so here a host cannot sum its own first."""
        format, *scales = term.compression
        tiles = out.new_empty(
            (len(out) * -(-out.size(1) // _TILE_COLUMNS), _TILE_BYTES), dtype=torch.uint8
        )
        ranks, rank = range(self._network.size), self._network.rank
        shares = dict(zip(ranks, tiles.tensor_split(len(ranks)), strict=True))
        terms = tiles.new_empty((len(ranks), *shares[rank].shape))
        # The host's other ranks may have made some other call, and be waiting there.
        self.link.barrier()
        ops._matmul_all_reduce(self._alone.handle, partial, *term, compress=False)
        ops._compress_partial(tiles, partial.view(out.shape), *term.compression)
        values = [None if each is None else each.tolist() for each in scales]
        digest = hashlib.sha256(repr(values).encode()).hexdigest()[:16]
        self._agree(f"matmul_all_reduce, sent as {format} with scales {digest},", out)
        self._network.exchange(shares, dict(enumerate(terms)))
        first = sum(len(shares[earlier]) for earlier in range(rank))
        ops._sum_compressed(shares[rank], terms, first, out.size(1), *term.compression)
        self._network.exchange(dict.fromkeys(ranks, shares[rank]), shares)
        ops._expand_sum(out, tiles, *term.compression)

    def _sum_of_hosts(self, partial: Tensor, out: Tensor) -> Callable[[], None]:
        """Allocates for the step that it returns, in which each leader sums a share in the order
        of the hosts, and rounds it."""
        if not self._leads:
            return lambda: self.link.broadcast(out)
        shares, results = (
            dict(zip(self._leaders, t.view(-1).tensor_split(len(self._leaders)), strict=True))
            for t in (partial, out)
        )
        own = results[self._network.rank]
        terms = {leader: partial.new_empty(len(own)) for leader in self._leaders}

        def finish() -> None:
            self._network.exchange(shares, terms)
            total = functools.reduce(Tensor.add_, terms.values())
            self._network.exchange(dict.fromkeys(self._leaders, own.copy_(total)), results)
            self.link.broadcast(out)

        return finish
