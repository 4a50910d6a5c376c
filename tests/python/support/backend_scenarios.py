"""What each rank runs in the tests of the torch.distributed backend."""

import copy
import datetime
import functools
import gc
import itertools
import os
import signal
import threading
import time
import weakref

import torch
import torch.distributed._functional_collectives as functional
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.testing import assert_close

import opsmith
from opsmith._collective.network import Network
from support.ranks import error_of

same = functools.partial(assert_close, rtol=0, atol=0)


def enter(labels, rank):
    os.environ["OPSMITH_HOST"] = labels[rank]
    return "lo"


def numbers(rank, shape, dtype=torch.float32):
    """Small and whole, so that their sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-9, 9, shape, generator=generator).to(dtype)


def finished(is_async, call, *arguments, **options):
    work = call(*arguments, async_op=is_async, **options)
    assert not is_async or (work.wait() and work.is_completed())


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def sums(rank, size, run, shape, dtype, lay):
    inputs = [numbers(r, (size, *shape), dtype) for r in range(size)]
    total = sum(inputs)
    run(dist.all_reduce, own := lay(inputs[rank].clone()))
    same(own, total)
    run(dist.reduce_scatter_tensor, part := lay(total[:1] * 0), lay(inputs[rank]))
    same(part[0], total[rank])
    uneven = [each.flatten()[r:] for r, each in enumerate(inputs[rank])]
    run(dist.reduce_scatter, part := lay(uneven[rank] * 0), uneven)
    same(part, total[rank].flatten()[rank:])
    if dtype.is_floating_point:
        run(dist.all_reduce, own := inputs[rank].clone(), dist.ReduceOp.AVG)
        same(own, total / size)


def moves(rank, size, run, shape, dtype, lay):
    inputs = [numbers(r, shape, dtype) for r in range(size)]

    def blank(like=inputs[0]):
        return lay(torch.ones_like(like))

    run(dist.all_gather, parts := [blank() for _ in range(size)], lay(inputs[rank]))
    same(parts, inputs)
    run(dist.all_gather_into_tensor, whole := blank(torch.stack(inputs)), lay(inputs[rank]))
    same(whole, torch.stack(inputs))
    for root in (0, size - 1):
        run(dist.broadcast, own := lay(inputs[rank].clone()), root)
        same(own, inputs[root])
        parts = [blank() for _ in range(size)] if rank == root else None
        run(dist.gather, lay(inputs[rank]), parts, root)
        same(parts, inputs if rank == root else None)
        run(dist.scatter, own := blank(), parts, root)
        same(own, inputs[rank])

    def sent(source, target, even):
        return numbers(
            source * size + target, (1 if even else (source + 2 * target) % 3, *shape), dtype
        )

    for even in (True, False):
        outgoing = [sent(rank, other, even) for other in range(size)]
        incoming = [sent(other, rank, even) for other in range(size)]
        splits = [] if even else [list(map(len, incoming)), list(map(len, outgoing))]
        whole, given = blank(torch.cat(incoming)), lay(torch.cat(outgoing))
        run(dist.all_to_all_single, given if even else whole, given, *splits)
        same(given if even else whole, torch.cat(incoming))
        run(dist.all_to_all, parts := list(map(blank, incoming)), list(map(lay, outgoing)))
        same(parts, incoming)
    run(dist.barrier)


def every_collective(rank):
    size = dist.get_world_size()
    for number, (shape, dtype) in enumerate(
        [
            ((), torch.int64),
            ((0, 3), torch.float32),
            ((5, 7), torch.bfloat16),
            ((90_001,), torch.float64),
        ]
    ):
        for lay in (torch.clone, with_gaps):
            run = functools.partial(finished, number % 2 == 0)
            sums(rank, size, run, shape, dtype, lay)
            moves(rank, size, run, shape, dtype, lay)
    for dtype in (torch.bool, torch.uint16, torch.complex64):
        moves(rank, size, functools.partial(finished, False), (4,), dtype, torch.clone)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": r} for r in range(size)]
    world, own = dist.group.WORLD, torch.full((size,), rank + 1.0)
    total = size * (size + 1) / 2
    same(functional.all_reduce(own, "sum", world).wait(), torch.full((size,), total))
    same(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), torch.tensor([total]))
    same(functional.all_gather_tensor(own[:1], 0, world).wait(), torch.arange(size) + 1.0)
    same(functional.all_to_all_single(own, None, None, world).wait(), torch.arange(size) + 1.0)
    return dist.get_backend(), world.hosts


def our_calls():
    return sum(torch.ops.opsmith._call_counts()[1])


def the_rest_goes_to_gloo(rank):
    before = our_calls()
    dist.all_reduce(largest := torch.tensor([rank]), dist.ReduceOp.MAX)
    dist.all_reduce(small := torch.tensor([rank + 1], dtype=torch.uint8))
    dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse())
    dist.reduce(at_root := torch.ones(1), 0)
    dist.reduce_scatter_tensor(
        least := torch.ones(1), torch.full((2,), 5.0 + rank), dist.ReduceOp.MIN
    )
    (dist.send if rank else dist.recv)(passed := torch.tensor([7 * rank]), 1 - rank)
    assert our_calls() == before
    dist.all_reduce(torch.ones(1))
    assert our_calls() == before + 1
    found = (largest, small, sparse.to_dense().sum(), least, passed, at_root if rank == 0 else 2)
    return [int(each) for each in found]


def autograd_hears_nothing(rank):
    weight = torch.full((3,), rank + 1.0, requires_grad=True)
    loss = weight.square().sum()
    dist.all_reduce(weight), dist.broadcast(weight, 0)
    loss.backward()
    with torch.inference_mode():
        frozen = torch.ones(2)
    dist.all_reduce(frozen)
    return weight.grad.tolist(), frozen.tolist()


def asynchronous_calls_do_not_block(rank):
    """Each rank starts with a call that the other makes only after it has finished its own."""
    other = dist.new_group()
    groups = [None, other] if rank else [other, None]
    first, second = (torch.full((3,), rank + 1.0) for _ in range(2))
    works = [dist.all_reduce(first, group=groups[0], async_op=True) for _ in range(2)]
    for _ in range(2):
        dist.all_reduce(second, group=groups[1])
    assert works[-1].get_future().wait()[0] is first
    if rank == 0:
        late = dist.all_reduce(first, async_op=True)
        assert not late.is_completed()
        assert "within 0.05" in error_of(lambda: late.wait(datetime.timedelta(seconds=0.05)))
        future = late.get_future()
        dist.send(torch.ones(1), 1)
        assert future.then(lambda done: done.value()[0] + 1).wait()[0] == 13
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(first)
    dist.barrier()
    return first.tolist(), second.tolist()


def train_replicas(rank):
    results = []
    for group in (None, dist.new_group(backend="gloo")):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600), nn.Linear(600, 600))
        if group is None:
            opsmith.accelerate_(model)
        replica = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            replica(torch.randn(80, 600)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(copy.deepcopy(model.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-5)

    # This hook starts collectives from the callbacks of others.
    replica = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    replica.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(5):
        time.sleep(0.02 * (step % 2 == rank))
        replica(torch.randn(8, 600)).square().mean().backward()
    return float(model[0].weight.grad.sum())


def uneven_inputs(rank):
    results = []
    for group, unused in itertools.product((None, dist.new_group(backend="gloo")), (False, True)):
        torch.manual_seed(rank)
        replica = nn.parallel.DistributedDataParallel(
            nn.Linear(4, 4), process_group=group, find_unused_parameters=unused
        )
        with replica.join(divide_by_initial_world_size=False):
            for _ in range(2 + 2 * rank):
                replica(torch.randn(3, 4)).square().sum().backward()
        results.append(replica.module.weight.grad)
    assert_close(results[:2], results[2:])
    return True


def spelled_differently(rank):
    """One rank calls the group's own methods, in their short forms."""
    group, own = dist.group.WORLD, torch.full((2, 3), rank + 1.0)
    parts = [torch.zeros(2, 3) for _ in range(2)]
    pairs = [
        (lambda: group.allreduce(own), lambda: dist.all_reduce(own)),
        (
            lambda: group.allreduce([own], dist.ReduceOp.AVG),
            lambda: dist.all_reduce(own, dist.ReduceOp.AVG),
        ),
        (
            lambda: group.allreduce(own, op=dist.ReduceOp.MAX),
            lambda: dist.all_reduce(own, dist.ReduceOp.MAX),
        ),
        (lambda: group.allgather(parts, own), lambda: dist.all_gather(parts, own)),
        (lambda: group.reduce_scatter(own, parts), lambda: dist.reduce_scatter(own, parts)),
        (lambda: group.gather(parts, own, 0), lambda: dist.gather(own + 1, None, 0)),
        (lambda: group.scatter(own, parts, root=0), lambda: dist.scatter(own, None, 0)),
        (lambda: group.broadcast(own, 1), lambda: dist.broadcast(own.flatten(), 1)),
        (lambda: group.barrier(datetime.timedelta(seconds=30)), dist.barrier),
    ]
    for short, usual in pairs:
        usual() if rank else short().wait()
    return own.unique().tolist()


def later_than_the_calls_timeout(rank):
    time.sleep(1.5 * rank)
    return error_of(lambda: dist.group.WORLD.barrier(datetime.timedelta(seconds=0.2)).wait())


def a_replica_dies(rank):
    replica = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    loss = replica(torch.ones(4)).sum()
    if rank == 1:
        time.sleep(0.2)
        os._exit(0)
    return error_of(loss.backward)


def disagreements(rank):
    size, odd = dist.get_world_size(), rank == 1
    kept = torch.full((size,), 5.0)

    def exchange(given, *splits):
        return dist.all_to_all_single(kept, given, *splits)

    uneven = [2, 0, *[1] * (size - 2)]
    calls = {
        "disagree on the call": lambda: dist.barrier() if odd else dist.broadcast(kept, 0),
        "disagree on the root": lambda: dist.broadcast(kept, int(odd)),
        "disagree on sizes": lambda: exchange(torch.ones(size), None, uneven if odd else None),
        "disagree on the dtype": lambda: dist.all_gather(
            [torch.ones(1, dtype=torch.int32 if odd else torch.float32) for _ in range(size)],
            torch.ones(1, dtype=torch.int32 if odd else torch.float32),
        ),
        "disagree at the wait": lambda: dist.all_reduce(kept[odd:], async_op=True).wait(),
        "disagree on a part": lambda: dist.reduce_scatter(
            kept[: rank + 1], [torch.ones(1 + r + (odd and r == 0)) for r in range(size)]
        ),
        "root": lambda: dist.group.WORLD.scatter(kept[0], list(kept), size if odd else 0).wait(),
        "split": lambda: exchange(torch.ones(size), None, [7] * size if odd else None),
        "parts": lambda: dist.all_gather_into_tensor(kept[odd:], torch.ones(1)),
    }
    errors = {}
    for name, call in calls.items():
        errors[name] = error_of(call)
        dist.all_reduce(usable := torch.ones(1))
        assert [*usable, *kept] == [size, *[5] * size], name
    return errors


def one_goes_missing(rank, how, is_async):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2 if how == "is late" else 60))
    dist.barrier()
    if rank == 1:
        time.sleep(0.2 if how == "dies" else 3.5)
        if how == "dies":
            os._exit(0)
    start, given = time.monotonic(), torch.ones(dist.get_world_size())

    def call():
        finished(is_async, dist.all_to_all_single, given.clone(), given, group=group)

    return error_of(call), time.monotonic() - start, error_of(lambda: dist.barrier(group))


def interrupted(rank):
    if rank == 1:
        time.sleep(1.5)
        return None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    try:
        dist.barrier()
    except KeyboardInterrupt:
        return time.monotonic() - start
    return None


def bytes_of_reduce_scatter(rank):
    exchange, sent = Network.exchange, []

    def counting(network, sends, receives):
        sent.extend(t.nbytes for to, t in sends.items() if to != rank and t.dtype != torch.uint8)
        exchange(network, sends, receives)

    Network.exchange = counting
    dist.reduce_scatter_tensor(torch.empty(1000), torch.ones(1000 * dist.get_world_size()))
    return sum(sent)


def groups_leave_nothing_behind(rank):
    def once():
        group = dist.new_group()
        time.sleep(0.02 * rank)
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        dist.barrier()
        dist.destroy_process_group(group)
        return weakref.ref(group)

    def held():
        gc.collect()
        time.sleep(0.3)
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    once()
    before, groups = held(), [once() for _ in range(3)]
    return held() == before and not any(group() for group in groups)
