"""What each rank does in the tests where one of them fails, is interrupted or dies."""

import contextlib
import ctypes
import functools
import os
import resource
import signal
import threading
import time
from pathlib import Path

import torch

import opsmith
from opsmith.nn import ColumnParallelLinear, QuantizedLinear, RowParallelLinear


def _outcome(call):
    try:
        call()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return "returned"


@contextlib.contextmanager
def _memory_limit(spare):
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


class _Hostile(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise KeyError("nothing can be done with this tensor")


def one_rank_fails(rank, labels):
    """By name, the outcomes of calls that fail on one rank. The ranks take turns at that."""
    group = opsmith.Communicator(host=labels[rank], timeout=30)
    size, linear = group.size, torch.nn.Linear(8 * group.size, 8 * group.size)
    row = RowParallelLinear.from_float(linear, group)
    column = ColumnParallelLinear.from_float(
        torch.nn.Linear(8, 8 * size), group, gather_output=True
    )
    layer = QuantizedLinear.from_float(torch.nn.Linear(8, 4), "int8")
    fused = functools.partial(opsmith.matmul_all_reduce, communicator=group)
    collectives = {
        "all_reduce": group.all_reduce,
        "reduce_scatter": group.reduce_scatter,
        "all_gather": group.all_gather,
        "matrix": lambda x: fused(x, torch.ones(8, 4)),
        "layer": lambda x: fused(x, layer),
        "row": row,
        "column": column,
    }
    spoilers = {
        "not a tensor": lambda x: None,
        "sparse": lambda x: x.to_sparse(),
        "mkldnn": lambda x: x.to_mkldnn(),
        "hostile": lambda x: x.as_subclass(_Hostile),
        "freed": _freed,
        "too large": lambda x: x[:1].expand(size << 44, 8),
    }
    x = torch.ones(size, 8)
    calls = {
        f"{name}, {fault}": (lambda c=call: c(x.clone()), lambda c=call, s=spoil: c(s(x)))
        for name, call in collectives.items()
        for fault, spoil in spoilers.items()
    }
    # A linear layer takes a sparse input, and its result is dense.
    del calls["column, sparse"]
    eights = [x.to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
    deep = [torch.ones(1, 1, dtype=torch.float16).expand(n, 1 << 24) for n in (2, 1)]

    def without_scratch():
        with _memory_limit(32 << 20):
            fused(deep[0], deep[1].T)

    calls |= {
        "dtypes of one size": [functools.partial(group.all_gather, each) for each in eights],
        "overlapping": (lambda: group.all_reduce(x), lambda: group.all_reduce(x[:1].expand_as(x))),
        "leaf": (lambda: group.all_reduce(x), lambda: group.all_reduce(x.clone().requires_grad_())),
        "output type": (lambda: fused(x, layer), lambda: fused(x, layer, y_dtype="half")),
        "vmap": (lambda: group.all_gather(x), lambda: torch.vmap(group.all_gather)(x[None])),
        "grad": (lambda: row(x), lambda: torch.func.grad(lambda x: row(x).sum())(x)),
        "scratch": (lambda: fused(deep[0][:, :8], deep[1].T[:8]), without_scratch),
    }
    outcomes = {}
    for step, (name, (good, bad)) in enumerate(calls.items()):
        outcomes[name] = _outcome(bad if rank == step % size else good)
        if step % 4 > 0:
            assert group.all_gather(torch.tensor([step])).tolist() == [step] * size, name
    assert x.eq(1).all()
    return outcomes


def _signal_soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()


def _timed(call):
    start = time.monotonic()
    return _outcome(call), time.monotonic() - start


def interrupted(rank, labels, joining):
    """Rank 0 gets Ctrl-C while it waits for the last rank."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    join = functools.partial(opsmith.Communicator, host=labels[rank], timeout=30)
    late = rank == len(labels) - 1
    call = join
    if not joining:
        group = join()
        # A handler that does not raise runs at once, and the call goes on.
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(time.monotonic()))
        time.sleep(0.6) if late else _signal_soon(signal.SIGUSR1)
        assert group.all_reduce(torch.ones(1)) == group.size
        assert late or time.monotonic() - handled[0] > 0.1
        call = functools.partial(group.all_reduce, torch.ones(1))
    torch.distributed.barrier()
    if rank == 0:
        _signal_soon(signal.SIGINT)
    time.sleep(1.5 * late)
    first = _timed(call)
    return *first, joining or _outcome(lambda: group.all_reduce(torch.ones(2)))


def interrupted_on_host(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _signal_soon(signal.SIGINT)
    return _timed(lambda: opsmith.Communicator.on_host(str(os.getpid()), rank, 2, timeout=30))


def dies_after_forking(rank, labels):
    """The last rank dies. Within a host, rank 0 is busy meanwhile, and cannot pass the news on."""
    group = opsmith.Communicator(host=labels[rank], timeout=30)
    group.all_reduce(torch.ones(1))
    one_host = len(group.hosts) == 1
    if rank == group.size - 1:
        # Within a host, it must also hold for a fork that Python does not know of.
        if (ctypes.PyDLL(None).fork if one_host else os.fork)() == 0:
            time.sleep(2.5)
            os._exit(0)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(2.5 if one_host and rank == 0 else 0)
    return _timed(lambda: group.all_reduce(torch.ones(1)))
