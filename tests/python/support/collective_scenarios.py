"""What each rank does in the tests that need real processes."""

import ctypes
import functools
import os
import resource
import signal
import stat
import time
import warnings
from pathlib import Path

import torch
from torch import distributed

import opsmith
from support import products
from support.ranks import error_of


def _values(rank, shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)).mul(50).to(dtype)


def check_collectives(communicator, shape, dtype):
    """Sums are in rank order within a host, and then in the order of the hosts."""
    shape = (shape[0] * communicator.size, *shape[1:])
    each = [_values(rank, shape, dtype) for rank in range(communicator.size)]
    wide = torch.float32 if dtype.itemsize == 2 else dtype
    total = sum(sum(each[rank].to(wide) for rank in host) for host in communicator.hosts).to(dtype)
    own = each[communicator.rank]
    assert torch.equal(communicator.all_gather(own), torch.cat(each))
    share = total.tensor_split(communicator.size)[communicator.rank]
    assert torch.equal(communicator.reduce_scatter(own), share)
    for tensor in (own.clone(), torch.stack([own, own], dim=-1)[..., 0]):
        assert communicator.all_reduce(tensor) is tensor
        assert torch.equal(tensor, total)


def everything(rank, labels, rows):
    communicator = opsmith.Communicator(host=labels[rank], timeout=120)
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64):
        for shape in ((0, 3), (1,), (3, 1000), (1, 100_001)):
            check_collectives(communicator, shape, dtype)
    for number, row in enumerate(rows):
        products.check_row(communicator, row, number % len(products.VARIANTS))
    for x1 in ("int8", *products.FP8):
        products.check_compression(communicator, x1)
        products.check_compression(communicator, x1, leading=(1,), n=8)
    return communicator.hosts


def enter_namespace(names, rank):
    with open(f"/run/netns/{names[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    return names[rank]


def in_a_subgroup(rank):
    group = distributed.new_group([0, 2])
    if rank == 1:
        return error_of(lambda: opsmith.Communicator(group))
    both = (opsmith.Communicator(group), opsmith.Communicator(group, host=str(rank)))
    return [each.all_reduce(torch.tensor(rank + 1)).item() for each in both]


def one_goes_missing(rank, labels, missing, how):
    if how == "never joins":
        if rank == missing:
            return time.sleep(3)
        call = functools.partial(opsmith.Communicator, timeout=1)
    else:
        communicator = opsmith.Communicator(host=labels[rank], timeout=60 if how == "dies" else 1.5)
        communicator.all_reduce(torch.ones(1))
        if rank == missing:
            time.sleep(4.5 if how == "is late" else 0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        call = functools.partial(communicator.all_reduce, torch.ones(1 << 20))
    start = time.monotonic()
    return error_of(call), time.monotonic() - start, how == "never joins" or error_of(call)


def disagreements(rank, labels):
    communicator = opsmith.Communicator(host=labels[rank], timeout=60)
    odd = rank == len(labels) - 1
    x, w, codes = torch.ones(2, 8), torch.ones(8, 4), torch.ones(8, 8, dtype=torch.int8)
    fused = functools.partial(opsmith.matmul_all_reduce, communicator=communicator)
    integers = functools.partial(fused, codes, codes, dequant_scale=torch.ones(1))
    scales = {"comm_quant_scale_1": torch.ones(8), "comm_quant_scale_2": torch.ones(8) + odd}
    calls = {
        "shape": lambda: communicator.all_reduce(x.T if odd else x),
        "size": lambda: communicator.all_reduce(torch.ones(0 if odd else 1 << 20)),
        "dtype": lambda: communicator.all_reduce(x.int() if odd else x),
        "call": lambda: (communicator.all_gather if odd else communicator.all_reduce)(x),
        "bad dtype": lambda: communicator.all_reduce(x.bool() if odd else x),
        "device": lambda: communicator.all_reduce(x.to("meta") if odd else x),
        "rows": lambda: fused(x[:1] if odd else x, w),
        "bad K": lambda: fused(x, w[1:] if odd else w),
        "bad bias": lambda: fused(x, w, bias=torch.ones(4).double() if odd else None),
        "scales": lambda: integers(**scales),
        "compression": lambda: integers(**scales if odd else {}),
    }
    errors = {}
    for name, call in calls.items():
        errors[name] = error_of(call)
        assert x.eq(1).all()
        assert communicator.all_reduce(torch.ones(1)) == len(labels)
    return errors


def without_room_for_shared_memory(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        communicator = opsmith.Communicator(timeout=60)
    check_collectives(communicator, (1000,), torch.float32)
    return communicator.hosts, str(caught[0].message)


def socket_names():
    """The name of each of this machine's local sockets that has one, by its link in /proc."""
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {f"socket:[{row[6]}]": row[7] for row in rows if len(row) > 7}


_open_until_killed = []


def footprint(rank):
    """Checks that the segment has no name, and returns the names of this rank's sockets."""
    _open_until_killed.append(communicator := opsmith.Communicator(timeout=60))
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "rw-s" in line]
    ours = [line.split() for line in mapped if "opsmith" in line or "/dev/shm" in line]
    assert [fields[5:] for fields in ours] == [["/memfd:opsmith", "(deleted)"]]
    if os.access(link := f"/proc/self/map_files/{ours[0][0]}", os.R_OK):
        assert (stat.S_IMODE(os.stat(link).st_mode), os.stat(link).st_nlink) == (0o600, 0)
    communicator.all_reduce(torch.ones(1))
    files = {file.resolve().name for file in Path("/proc/self/fd").iterdir()}
    return {name for file, name in socket_names().items() if file in files and "opsmith" in name}


def many_calls(rank, count):
    communicator = opsmith.Communicator(timeout=60)
    return sum(communicator.all_reduce(torch.tensor(rank + i)).item() for i in range(count))


def after_a_fork(rank):
    communicator = opsmith.Communicator(timeout=60)
    if (child := os.fork()) == 0:
        os._exit("forked" in error_of(lambda: communicator.all_reduce(torch.ones(1))))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), communicator.all_reduce(
        torch.ones(1)
    )
