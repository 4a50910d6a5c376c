"""Collectives that span hosts. Each host's first rank speaks for it, and then tells the rest."""

import contextlib
import hashlib
import os
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from opsmith._collective.network import Network
from opsmith._collective.term import Term
from opsmith._ops.library import ops

_TILE_COLUMNS, _TILE_BYTES = 128, 132


def open_link(name: str, rank: int, size: int, timeout: float) -> Tensor:
    handle: Tensor = ops._open_communicator(name, rank, size, timeout)
    return handle


def _identity(label: str | None) -> str:
    """Ranks can meet if they have one kernel, one namespace of sockets, and one user."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = (boot, os.stat("/proc/self/ns/net").st_ino, os.geteuid(), label)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Hosts:
    """Attributes:
    ranks: Those of each host.
    link: The handle of this host's shared memory.
    """

    def __init__(self, network: Network, timeout: float, label: str | None) -> None:
        self._network = network
        self._alone = open_link("", 0, 1, timeout)
        texts = network.gather_texts(f"{_identity(label)} {secrets.token_hex(16)}")
        by_identity: dict[str, list[int]] = {}
        for rank, text in enumerate(texts):
            by_identity.setdefault(text.split()[0], []).append(rank)
        local = by_identity[texts[network.rank].split()[0]]
        fault = ""
        try:
            name = texts[local[0]].split()[1]
            self.link = open_link(name, local.index(network.rank), len(local), timeout)
        except RuntimeError as error:
            fault = str(error)
        faults = network.gather_texts(fault)
        self.ranks: list[list[int]] = []
        for ranks in by_identity.values():
            cause = next(filter(None, (faults[rank] for rank in ranks)), None)
            self.ranks += [ranks] if cause is None else [[rank] for rank in ranks]
            if cause is not None and ranks is local:
                warnings.warn(f"{cause}; using the process group, which is slower", stacklevel=3)
                self.link = self._alone
        self._leaders = [ranks[0] for ranks in self.ranks]
        self._local_size = next(len(ranks) for ranks in self.ranks if network.rank in ranks)

    def refuse(self, reason: str) -> None:
        ops._refuse(self.link, reason)
        self._network.refuse(reason)

    def all_reduce(self, tensor: Tensor, call: str = "all_reduce") -> Tensor:
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        partial = tensor.new_empty(tensor.shape, dtype=torch.float32 if narrow else tensor.dtype)
        with self._agreeing(call, tensor):
            ops._all_reduce(self.link, partial, tensor)
        out = tensor.new_empty(tensor.shape) if narrow else partial
        self._sum_hosts(partial, out)
        return out

    def all_gather(self, tensor: Tensor, out: Tensor) -> None:
        own = tensor.new_empty((self._local_size, tensor.numel()))
        with self._agreeing("all_gather", tensor):
            ops._all_gather(self.link, own, tensor.reshape(1, tensor.numel()))
        with self._leading(out) as leads:
            if leads:
                parts = {ranks[0]: own.new_empty((len(ranks), own.size(1))) for ranks in self.ranks}
                self._network.exchange(dict.fromkeys(parts, own), parts)
                by_rank = out.view(self._network.size, own.size(1))
                for ranks in self.ranks:
                    for rank, part in zip(ranks, parts[ranks[0]], strict=True):
                        by_rank[rank] = part

    def sum_products(self, term: Term, out: Tensor) -> None:
        partial = out.new_empty(out.shape, dtype=torch.float32)
        format, *scales = term.compression
        if format == "float32":
            with self._agreeing("matmul_all_reduce", out):
                ops._linear_all_reduce(self.link, partial, *term.arguments())
            return self._sum_hosts(partial, out)

        # Each rank's term is quantized by itself, so here a host cannot sum its own first.
        tiles = out.new_empty(
            (len(out) * -(-out.size(1) // _TILE_COLUMNS), _TILE_BYTES), dtype=torch.uint8
        )
        values = [None if each is None else each.tolist() for each in scales]
        digest = hashlib.sha256(repr(values).encode()).hexdigest()[:16]
        with self._agreeing(f"matmul_all_reduce, sent as {format} with scales {digest},", out):
            # The host's other ranks may have made some other call, and be waiting there.
            ops._all_reduce(self.link, out.new_empty(0))
            plain = term._replace(compression=("float32", None, None))
            ops._linear_all_reduce(self._alone, partial, *plain.arguments())
            ops._compress_partial(tiles, partial, *term.compression)
        ranks, rank = range(self._network.size), self._network.rank
        shares = dict(zip(ranks, tiles.tensor_split(len(ranks)), strict=True))
        terms = tiles.new_empty((len(ranks), *shares[rank].shape))
        self._network.exchange(shares, dict(enumerate(terms)))
        first = sum(len(shares[earlier]) for earlier in range(rank))
        ops._sum_compressed(shares[rank], terms, first, out.size(1), *term.compression)
        self._network.exchange(dict.fromkeys(ranks, shares[rank]), shares)
        ops._expand_sum(out, tiles, *term.compression)
        return None

    def _sum_hosts(self, partial: Tensor, out: Tensor) -> None:
        """Each leader sums a share in the order of the hosts, and rounds it."""
        with self._leading(out) as leads:
            if not leads:
                return
            shares, results = (
                dict(zip(self._leaders, t.view(-1).tensor_split(len(self._leaders)), strict=True))
                for t in (partial, out)
            )
            own = results[self._network.rank]
            terms = {leader: partial.new_empty(len(own)) for leader in self._leaders}
            self._network.exchange(shares, terms)
            total, *rest = terms.values()
            for each in rest:
                total += each
            self._network.exchange(dict.fromkeys(self._leaders, own.copy_(total)), results)

    @contextlib.contextmanager
    def _agreeing(self, call: str, tensor: Tensor) -> Iterator[None]:
        """Around the step within a host, so that the other hosts hear of its failure."""
        try:
            yield
        except RuntimeError as error:
            self._network.refuse(str(error))
            raise
        self._network.agree(f"{call} of {tensor.dtype} {list(tensor.shape)}")

    @contextlib.contextmanager
    def _leading(self, out: Tensor) -> Iterator[bool]:
        """Around the leaders' step. The rest of a host then get `out`, or the leader's error."""
        try:
            yield self._network.rank in self._leaders
        except RuntimeError as error:
            ops._refuse(self.link, str(error))
            raise
        ops._broadcast(self.link, out)
