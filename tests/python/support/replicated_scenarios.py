"""Fused tables under DistributedDataParallel. Each scenario runs on every rank, beside one process
that trains PyTorch's own tables on the whole batch, and returns tables that must be identical."""

import contextlib
import copy
import importlib.util
import pickle
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opsmith
from opsmith.nn import TableBatchedEmbedding
from support.twins import EPS, RATE, Model, batch

RANKS = 3


def batch_of(rank, step):
    """Ranks have batches of different sizes, and one of them is empty."""
    return batch(10 * step + rank, samples=(rank + step) % RANKS * 3)


def train(model, wrapper, ranks, steps=3):
    for step in range(steps):
        (sum(wrapper(*batch_of(rank, step)).sum() for rank in ranks) / len(ranks)).backward()
        model.step()


def compare(rank, build, loop=train, wrap=lambda ddp: ddp, kind="fused", oracle="plain", **options):
    # Each rank starts from other weights, which the wrapper must replace with rank 0's.
    ours, whole = build(kind, rank), build(oracle, 0)
    loop(ours, wrap(DistributedDataParallel(ours, **options)), [rank])
    loop(whole, whole, range(RANKS))
    assert_close(ours.rows(), whole.rows())
    assert_close(ours.head.weight.grad, whole.head.weight.grad)
    return ours.state_dict()


class Tied(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.output = nn.Linear(3, 7, bias=False)
        self.output.weight = self.tables.weights["film"]

    def forward(self, *bags):
        return self.output(super().forward(*bags)).tanh()


class Checkpointed(Model):
    def forward(self, *bags):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: x * Model.forward(self, *bags), one, use_reentrant=True)


class SkipsEmptyBatches(Model):
    def forward(self, ids, offsets):
        return super().forward(ids, offsets) if len(offsets) > 1 else self.head(torch.zeros(0, 7))


def accumulate(model, wrapper, ranks):
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(3):
        model.zero_grad()
        for part in range(3):
            local = part == 1 and wrapper is not model
            with wrapper.no_sync() if local else contextlib.nullcontext():
                # Only one rank overflows, and all must skip the step.
                loss = sum(
                    wrapper(*batch_of(rank, step + part)).sum()
                    * (float("inf") if (step, part, rank) == (1, 1, 0) else 1)
                    for rank in ranks
                )
                scaler.scale(loss / len(ranks)).backward()
        scaler.unscale_(model.optimizer)
        nn.utils.clip_grad_norm_(model.tables.parameters(), 0.2)
        scaler.step(model.optimizer), scaler.update()
    assert scaler.get_scale() == 32


def around_the_wrapper(model, wrapper, ranks):
    """A call of the inner model stays on its rank, until the wrapper's next pass."""
    for step in range(3):
        if 0 in ranks:
            (model(*batch(step)).sum() / len(ranks)).backward()
        if step == 1:
            model.zero_grad()
        train(model, wrapper, ranks, steps=1)


def with_a_frozen_head(*arguments):
    (model := Model(*arguments)).head.requires_grad_(False)
    return model


def several_passes(model, wrapper, ranks):
    """Tables average all of these passes. For dense layers, PyTorch averages only the first."""
    first, second = (
        sum(wrapper(*batch_of(rank, step)).sum() for rank in ranks) / len(ranks) for step in (0, 1)
    )
    first.backward(retain_graph=True), first.backward(), second.backward()
    model.step()


def every_optimizer(rank):
    states = []
    for make in (
        lambda: opsmith.optim.SGD(0.1),
        lambda: opsmith.optim.RowwiseAdagrad(
            0.1, weight_decay=1, weight_decay_mode="decoupled_global"
        ),
        lambda: opsmith.optim.Adam(0.1, state_dtype=torch.bfloat16, rowwise_bias_correction=True),
    ):
        torch.manual_seed(rank)
        tables = TableBatchedEmbedding({"u": (9, 5), "f": (7, 3)}, "mean", make(), dtype=torch.half)
        wrapper = DistributedDataParallel(tables)
        for step in range(3):
            wrapper(*batch_of(rank, step)).sum().backward()
        assert tables.step == 3
        states.append(tables.state_dict())
    return states


def only_rows_travel(rank):
    tables = TableBatchedEmbedding({"u": (5000, 8), "f": (5000, 8)}, "sum", opsmith.optim.Adagrad())
    wrapper = DistributedDataParallel(nn.Sequential(tables))
    assert not wrapper.modules_buffers
    with mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as gather:
        wrapper.module.forward = tables.forward
        wrapper(*batch_of(rank, 0)).sum().backward()
    assert 0 < sum(call.args[1].nbytes for call in gather.call_args_list) < 1000
    assert wrapper._get_ddp_logging_data()["total_parameter_size_bytes"] == 4
    return tables.state_dict()


def copied_wrappers(rank):
    states = []
    for duplicate in (copy.deepcopy, lambda wrapper: pickle.loads(pickle.dumps(wrapper))):
        wrapper = duplicate(DistributedDataParallel(Model("fused", rank)))
        train(wrapper.module, wrapper, [rank])
        states.append(wrapper.module.state_dict())
    return states


def refusals(rank):
    tables = TableBatchedEmbedding({"t": (4 + (rank == 2), 2)}, optimizer=opsmith.optim.SGD())
    with pytest.raises(RuntimeError, match=r"rank 0 has a tensor of \(\[4, 2\].* rank 2 has"):
        DistributedDataParallel(tables)
    wrapper = DistributedDataParallel(Model("fused"))
    with pytest.raises(RuntimeError, match="joined"), wrapper.join():
        wrapper(*batch(0))
    wrapper = DistributedDataParallel(Model("fused"))
    wrapper.register_comm_hook(None, debugging_hooks.noop_hook)
    with pytest.raises(RuntimeError, match=r"communication hook .*noop_hook"):
        wrapper(*batch(0))
    with pytest.raises(RuntimeError, match="replicated without its module"):
        replicate(Model("fused"), find_unused_parameters=True)(*batch(0))


def with_an_averaging_hook(wrapper):
    wrapper.register_comm_hook(None, default_hooks.allreduce_hook)
    return wrapper


def ignored_tables_stay_local(rank):
    model, alone = Model("fused", rank), Model("plain", rank)
    names = [name for name in model.state_dict() if name.startswith("tables.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    wrapper = DistributedDataParallel(model)
    alone.head.load_state_dict(model.head.state_dict())
    train(model, wrapper, [rank]), train(alone, alone, [rank])
    assert_close(model.rows(), alone.rows())


def fused_collection(rank):
    if importlib.util.find_spec("torchrec") is None:
        return None
    import torchrec

    def build(seed):
        torch.manual_seed(seed)
        poolings = {"u": torchrec.PoolingType.SUM, "f": torchrec.PoolingType.MEAN}
        return torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(9, 4, n, feature_names=[n], pooling=p)
                for n, p in poolings.items()
            ]
        )

    def loss(model, rank, step):
        ids, offsets = batch(10 * step + rank)
        return (
            model(torchrec.KeyedJaggedTensor(["u", "f"], ids, offsets=offsets)).values().sin().sum()
        )

    ours, whole = opsmith.torchrec.fuse(build(rank), opsmith.optim.Adagrad(RATE, EPS)), build(0)
    wrapper = DistributedDataParallel(ours)
    optimizer = torch.optim.Adagrad(whole.parameters(), RATE, eps=EPS)
    for step in range(3):
        loss(wrapper, rank, step).backward()
        (sum(loss(whole, other, step) for other in range(RANKS)) / RANKS).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_close(ours.state_dict(), whole.state_dict())
    with pytest.raises(ValueError, match="before wrapping"):
        opsmith.torchrec.fuse(DistributedDataParallel(whole), opsmith.optim.SGD())
    return ours.state_dict(), opsmith.torchrec.optimizer_state(ours)


def limited(kind, seed):
    return Model(kind, seed, max_gradient=0.05)


SCENARIOS = {
    "fused": lambda rank: compare(rank, Model),
    "deferred": lambda rank: compare(rank, Model, kind="deferred"),
    "accumulated, scaled and clipped": lambda rank: compare(
        rank, Model, accumulate, kind="deferred"
    ),
    "around the wrapper": lambda rank: compare(rank, Model, around_the_wrapper, kind="deferred"),
    "several passes": lambda rank: compare(
        rank, with_a_frozen_head, several_passes, kind="deferred"
    ),
    "static graph": lambda rank: compare(rank, Model, static_graph=True, broadcast_buffers=False),
    "tied": lambda rank: compare(rank, Tied),
    "checkpointed": lambda rank: compare(rank, Checkpointed),
    "unused on a rank": lambda rank: compare(rank, SkipsEmptyBatches, find_unused_parameters=True),
    "max_gradient": lambda rank: compare(rank, limited, oracle="fused"),
    "communication hook": lambda rank: compare(rank, Model, wrap=with_an_averaging_hook),
    "compiled": lambda rank: compare(rank, Model, wrap=torch.compile(backend="aot_eager")),
    **{
        scenario.__name__: scenario
        for scenario in (
            every_optimizer,
            only_rows_travel,
            copied_wrappers,
            ignored_tables_stay_local,
            fused_collection,
            refusals,
        )
    },
}


def run_all(rank):
    return {name: scenario(rank) for name, scenario in SCENARIOS.items()}
