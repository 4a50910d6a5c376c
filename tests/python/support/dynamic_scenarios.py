"""`DynamicEmbedding` on several ranks, beside one process that trains on the whole batch."""

import contextlib
import copy

import pytest
import torch
from torch import distributed, nn, tensor
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support.bags import offsets_of
from support.dictionary import build, raw_batch, rows_by_id

RANKS = 3


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tables, self.head = build(**options), nn.Linear(8, 1)
        nn.init.ones_(self.head.weight), nn.init.zeros_(self.head.bias)

    def forward(self, ids, offsets, skip=False):
        return self.head(torch.zeros(0, 8) if skip else self.tables(ids, offsets)).sin().sum()


def batch_of(ranks, step):
    """The batches of these ranks as one. They differ in size, and one of them is empty."""
    batches = [raw_batch(10 * step + rank, (rank + step) % RANKS * 2, 40) for rank in ranks]
    lengths = [offsets.diff().view(2, len(offsets) // 2) for _, offsets in batches]
    ids = [own.split(n.sum(1).tolist()) for (own, _), n in zip(batches, lengths, strict=True)]
    joined = torch.cat([own[feature] for feature in range(2) for own in ids])
    return joined, offsets_of(torch.cat(lengths, 1).flatten())


def train(model, wrapper, ranks, steps=range(8), skips=False):
    for step in steps:
        ids, offsets = batch_of(ranks, step)
        (wrapper(ids, offsets, skips and len(offsets) == 1) / len(ranks)).backward()


def accumulate(model, wrapper, ranks):
    for step in range(0, 8, 2):
        with getattr(wrapper, "no_sync", contextlib.nullcontext)():
            train(model, wrapper, ranks, [step])
        train(model, wrapper, ranks, [step + 1])
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        model.tables.optimizer.step(), model.zero_grad()


def merged(model, group=None):
    states = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(states, model.state_dict(), group)
    return {key: value for state in states for key, value in state.items()}, states


def assert_same_rows(state, whole):
    for field in ("weight", "sum"):
        assert_close(*(rows_by_id(each, "tables.", field) for each in (state, whole.state_dict())))


def replicated(rank, loop=train, wrapping=(), **options):
    ours, whole = Model(seed=7 + rank, **options), Model(**options)
    if rank > 0:  # The wrapper must replace these rows with rank 0's, which are none.
        ours(*raw_batch(0))
    loop(ours, DistributedDataParallel(ours, **dict(wrapping)), [rank])
    loop(whole, whole, range(RANKS))
    for state in (states := merged(ours)[1]):
        assert_close(state, states[0], rtol=0, atol=0)
    assert_same_rows(states[0], whole)
    assert ours.tables.statistics() == whole.tables.statistics()


def sharded(rank, loop=train, **options):
    ours, whole = Model(process_group=distributed.group.WORLD, **options), Model(**options)
    loop(ours, DistributedDataParallel(ours), [rank])
    loop(whole, whole, range(RANKS))
    assert_same_rows(merged(ours)[0], whole)
    assert 0 < ours.tables.statistics()["user"].rows < whole.tables.statistics()["user"].rows
    ids, offsets = raw_batch(rank, ids=80)
    scales = [torch.ones(len(ids), requires_grad=True) for _ in "ab"]
    outputs = [m.tables.eval()(ids, offsets, s) for m, s in zip((ours, whole), scales, strict=True)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(o.sum(), s) for o, s in zip(outputs, scales, strict=True)))


def sharded_with_evictions(rank):
    model, resumed = (Model(process_group=distributed.group.WORLD, max_rows=27) for _ in "ab")
    train(model, model, [rank], range(12))
    resumed.load_state_dict(model.state_dict())
    for each in (model, resumed):
        train(each, each, [rank], range(12, 20))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    films = model.tables.statistics()["film"]
    assert films.rows == 9 == films.admissions - films.evictions < films.admissions


def resumes_on_other_ranks(rank, folder):
    model, whole = Model(process_group=distributed.group.WORLD, min_count=2), Model(min_count=2)
    train(model, model, [rank], range(4)), train(whole, whole, range(RANKS), range(4))
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "saved")
    dcp_to_torch_save(folder / "saved", folder / f"{rank}.pt")
    alone, pair = Model(min_count=2), distributed.new_group([1, 2])
    alone.load_state_dict(state := torch.load(folder / f"{rank}.pt"))
    model.load_state_dict(whole.state_dict())
    for each, ranks in (
        (alone, range(RANKS)),
        (model, [rank]),
        (later := copy.deepcopy(whole), range(RANKS)),
    ):
        train(each, each, ranks, range(4, 8))
    assert_same_rows(alone.state_dict(), later)
    assert_same_rows(merged(model)[0], later)
    if rank > 0:
        two = Model(process_group=pair, min_count=2)
        with pytest.raises(RuntimeError, match="Merge the ranks' state_dicts"):
            two.load_state_dict(model.state_dict())
        two.load_state_dict(state)
        train(two, two, [rank], range(4, 8)), train(whole, whole, [1, 2], range(4, 8))
        assert_same_rows(merged(two, pair)[0], whole)


def one_ranks_error_is_every_ranks(rank):
    tables = build(process_group=distributed.group.WORLD, max_rows=6)
    with pytest.raises(RuntimeError, match="DynamicEmbedding: the last offset is 2"):
        tables(tensor([1]), tensor([0, 0, 1 + (rank == 1)]))
    many = 30 * (rank == 2)
    with pytest.raises(RuntimeError, match="distinct ids for table 'film'"):
        tables(torch.arange(many), tensor([0, 0, many]))
    assert tables(tensor([1]), tensor([0, 0, 1])).any()
    with pytest.raises(ValueError, match="rank 0 has eviction lru, but rank 1 has lfu"):
        build(process_group=distributed.group.WORLD, eviction="lfu" if rank else "lru")


def ranks_that_disagree(rank):
    first, second = (Model(process_group=distributed.group.WORLD) for _ in "ab")
    with pytest.raises(RuntimeError, match="at different lookups"):
        (second if rank == 1 else first)(*raw_batch(rank))
    losses = [model(*raw_batch(rank)) for model in (first, second)]
    with pytest.raises(RuntimeError, match="at different lookups"):
        losses[rank == 1].backward()
    wrapper = DistributedDataParallel(first)
    with pytest.raises(RuntimeError, match="has joined"), wrapper.join():
        wrapper(*raw_batch(rank))

    wrapper, other = DistributedDataParallel(Model()), Model()
    other(*raw_batch(0))
    if rank == 0:
        wrapper.module.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="its replicas differ"):
        wrapper(*raw_batch(rank))


def whole_state_on_one_rank(rank):
    model, resumed = (Model(process_group=distributed.group.WORLD) for _ in "ab")
    train(model, wrapper := DistributedDataParallel(model), [rank])
    state = get_model_state_dict(wrapper, options=StateDictOptions(True, cpu_offload=True))
    assert bool(state) == (rank == 0)
    options = StateDictOptions(True, broadcast_from_rank0=True)
    set_model_state_dict(DistributedDataParallel(resumed), state, options=options)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def skipping(model, wrapper, ranks):
    train(model, wrapper, ranks, skips=True)


def run_all(rank, folder):
    replicated(rank)
    replicated(rank, max_rows=14, min_count=2, eviction="lfu", expire_after=4)
    replicated(rank, accumulate, deferred=True, max_rows=20)
    replicated(rank, skipping, {"find_unused_parameters": True}, max_rows=14)
    sharded(rank, pooling="mean", min_count=2, expire_after=4)
    sharded(rank, accumulate, deferred=True)
    sharded_with_evictions(rank)
    resumes_on_other_ranks(rank, folder)
    one_ranks_error_is_every_ranks(rank)
    whole_state_on_one_rank(rank)
    ranks_that_disagree(rank)
    return True
