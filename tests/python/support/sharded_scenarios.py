"""Run by each of two ranks, which start and end alone, as worlds of one. Writes, for each
scenario, the kernels that ran or what went wrong."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.testing import assert_close
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from support import evictions, resharding, sharded_features
from support.bags import random_bags
from support.plugin import plugged_in

CPU = torch.device("cpu")
TABLES = {"t0": (41, ["a", "b"]), "t1": (20, ["c"]), "t2": (33, ["d"])}
KEYS = {"d": 33, "a": 41, "c": 20, "b": 41}
WIDTH = 16
RATE = 0.05
RELEASED = Path(__file__).parents[1] / "plugin" / "adam_checkpoints_0.1.0"
SHARDINGS = {
    "table_wise": lambda table: sharding_plan.table_wise(rank=table % 2),
    "one_rank_empty": lambda table: sharding_plan.table_wise(rank=0),
    "column_wise": lambda table: sharding_plan.column_wise(ranks=[table % 2, 1 - table % 2]),
    "row_wise": lambda table: sharding_plan.row_wise(),
    "data_parallel": lambda table: sharding_plan.data_parallel(),
}


class Model(torch.nn.Module):
    def __init__(self, pooled):
        super().__init__()
        torch.manual_seed(0)
        config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        self.sparse = collection(
            [config(r, WIDTH, name, feature_names=f) for name, (r, f) in TABLES.items()]
        )
        self.head = torch.nn.Linear(WIDTH, 1)
        self.pooled = pooled

    def forward(self, batch):
        out = self.sparse(batch)
        rows = torch.cat([out[key] if self.pooled else out[key].values() for key in KEYS])
        # Each position has its own target, so rows in the wrong order change the loss.
        return (self.head(rows).squeeze(1) - torch.arange(len(rows)).sin()).square().mean()


def make_batch(step, rank, variable=False):
    torch.manual_seed(100 * step + rank)
    sizes = [2 + rank, 4 - rank, 1, 3] if variable else [6] * len(KEYS)
    ids, offsets = random_bags(list(KEYS.values()), sizes)
    options = {}
    if variable:
        samples = torch.stack([torch.randint(size, (6,)) for size in sizes])
        options = {
            "stride_per_key_per_rank": [[n] for n in sizes],
            "inverse_indices": (list(KEYS), samples),
        }
    return torchrec.KeyedJaggedTensor(list(KEYS), ids, lengths=offsets.diff(), **options)


def shard(pooled, sharding, optimizer_class):
    model = Model(pooled)
    if sharding != "data_parallel":
        apply_optimizer_in_backward(optimizer_class, model.sparse.parameters(), {"lr": RATE})
    sharder = EmbeddingBagCollectionSharder() if pooled else EmbeddingCollectionSharder()
    per_table = {name: SHARDINGS[sharding](number) for number, name in enumerate(TABLES)}
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, per_table, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    sharded = torchrec.distributed.DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    initial = Model(pooled).state_dict()
    for name, tensor in sharded.state_dict().items():
        for part, place in local_parts(tensor):
            part.detach().copy_(initial[name][place])
    return sharded


def train(model, steps, variable=False):
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.SGD(dense, RATE)
    losses = []
    for step in steps:
        loss = model(make_batch(step, dist.get_rank(), variable))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, {
        name: [part for part, _ in local_parts(t)] for name, t in model.state_dict().items()
    }


def local_parts(tensor):
    """This rank's parts of a tensor, each with its place in the whole."""
    if not hasattr(tensor, "local_shards"):
        return [(tensor, ...)]
    return [
        (
            s.tensor,
            tuple(
                slice(o, o + n)
                for o, n in zip(s.metadata.shard_offsets, s.tensor.shape, strict=True)
            ),
        )
        for s in tensor.local_shards()
    ]


def train_unsharded(pooled, steps):
    model, losses = Model(pooled), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in steps:
        by_rank = torch.stack([model(make_batch(step, rank)) for rank in range(2)])
        by_rank.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(by_rank[dist.get_rank()].detach())
    return losses, {name: [tensor] for name, tensor in model.state_dict().items()}


def matches_oracle(pooled, sharding, variable=False):
    optimizer = torchrec.optim.RowWiseAdagrad if variable else torch.optim.Adagrad
    if not pooled and sharding == "data_parallel":  # Stock FBGEMM cannot run this.
        expected = train_unsharded(pooled, range(3))
    else:
        expected = train(shard(pooled, sharding, optimizer), range(3), variable)
    with plugged_in() as ran:
        actual = train(shard(pooled, sharding, optimizer), range(3), variable)
    return ran, actual, expected, {"rtol": 1e-4, "atol": 1e-4}


def adam_resumes(folder, sharding):
    def state(model):
        return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}

    with plugged_in() as ran:
        model, resumed = (shard(True, sharding, torch.optim.Adam) for _ in "ab")
        train(model, range(3))
        checkpoint.save(state(model), checkpoint_id=folder / sharding)
        train(resumed, range(10, 11))
        loaded = state(resumed)
        checkpoint.load(loaded, checkpoint_id=folder / sharding)
        resumed.load_state_dict(loaded["model"])
        resumed.fused_optimizer.load_state_dict(loaded["optimizer"])
        return ran, train(resumed, range(3, 6)), train(model, range(3, 6)), {"rtol": 0, "atol": 0}


def matches_stock(feature):
    expected = feature()
    with plugged_in() as ran:
        return ran, feature(), expected, {}


def adam_resumes_from(folders, sharding, rowwise_correction):
    actual, expected = {}, {}
    with plugged_in() as ran:
        model = resharding.build(sharding, rowwise_correction)
        for folder in folders:
            actual[folder.name] = resharding.resume(model, folder)
            expected[folder.name] = resharding.next_losses(folder)
    return ran, actual, expected, {"rtol": 1e-5, "atol": 0}


def save_each_sharding(folder, rowwise_correction):
    with plugged_in():
        for sharding in resharding.SHARDINGS:
            name = f"{rowwise_correction} {sharding} on {dist.get_world_size()}"
            resharding.save(folder / name, sharding, rowwise_correction)


def resumptions(folder, rowwise_correction):
    """Into each sharding, from every checkpoint of this world, the other one and the release."""
    folders = sorted(folder.glob(f"{rowwise_correction} *"))
    assert len(folders) == 2 * len(resharding.SHARDINGS)
    folders.append(RELEASED / ("column_wise" if rowwise_correction else "row_wise"))
    return {
        f"resumed {sharding}, {rowwise_correction=}": functools.partial(
            adam_resumes_from, folders, sharding, rowwise_correction
        )
        for sharding in resharding.SHARDINGS
    }


def compared_with_stock(features):
    return {name: functools.partial(matches_stock, run) for name, run in features.items()}


def with_its_own_oracle(scenario):
    with plugged_in() as ran:
        return ran, *scenario(), {}


EVICTIONS = {n: functools.partial(with_its_own_oracle, s) for n, s in evictions.SCENARIOS.items()}


def scenarios(folder):
    found = compared_with_stock(sharded_features.FEATURES) | EVICTIONS
    found |= resumptions(folder, False) | resumptions(folder, True)
    for sharding in SHARDINGS:
        found[f"pooled {sharding}"] = functools.partial(matches_oracle, True, sharding)
        found[f"sequence {sharding}"] = functools.partial(matches_oracle, False, sharding)
    for sharding in ("table_wise", "column_wise", "row_wise"):
        found[f"variable {sharding}"] = functools.partial(matches_oracle, True, sharding, True)
        found[f"adam {sharding}"] = functools.partial(adam_resumes, folder, sharding)
    return found


def outcomes_of(found):
    outcomes = {}
    for name, scenario in found.items():
        # Compared after the collectives, so that one rank's mismatch cannot strand the other.
        ran, actual, expected, tolerance = scenario()
        outcomes[name] = {"ran": ran, "mismatch": None}
        try:
            assert_close(actual, expected, **tolerance)
        except AssertionError as error:
            outcomes[name]["mismatch"] = str(error)
    return outcomes


@contextlib.contextmanager
def world(backend="gloo", **options):
    dist.init_process_group(backend, **options)
    yield
    dist.barrier()
    dist.destroy_process_group()


def main(folder, backend):
    rank = int(os.environ["RANK"])
    # On their own, the two processes share the work: one of them corrects the bias by row.
    with world(store=dist.HashStore(), rank=0, world_size=1):
        save_each_sharding(folder, bool(rank))
    with world(backend):
        for rowwise_correction in (False, True):
            save_each_sharding(folder, rowwise_correction)
        dist.barrier()
        outcomes = outcomes_of(scenarios(folder))
    with world(store=dist.HashStore(), rank=0, world_size=1):
        found = resumptions(folder, bool(rank)) | compared_with_stock(sharded_features.COLLISIONS)
        found |= EVICTIONS
        outcomes |= {f"{name}, alone": outcome for name, outcome in outcomes_of(found).items()}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
