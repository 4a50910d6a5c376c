"""Ranks that save a sharded model together. Each scenario checks the files against the ranks' own
forward pass."""

import functools
import os
import resource

import pytest
import torch
import torchrec
from torch import distributed
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import opsmith
from opsmith.nn import QuantizedTableBatchedEmbedding
from support import recommenders, torchrec_models
from support.plugin import plugged_in
from support.recommenders import Ranker, assert_agree, raw_tables
from support.sharded_scenarios import CPU, SHARDINGS


def sharded(model, sharding, tables):
    pooled = hasattr(model.sparse, "embedding_bags")
    if sharding != "data_parallel":
        apply_optimizer_in_backward(torch.optim.SGD, model.sparse.parameters(), {"lr": 0.1})
    sharder = EmbeddingBagCollectionSharder() if pooled else EmbeddingCollectionSharder()
    per_table = {name: SHARDINGS[sharding](number) for number, name in enumerate(tables)}
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, per_table, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    return torchrec.distributed.DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )


def publishes(model, make_request, step, folder, rank):
    """Float tables must give the model's results, and int8 ones the bits of a fresh file."""
    publishers = {
        t: opsmith.Publisher(model, make_request(), tables=t) for t in ("float32", "int8")
    }
    step()
    programs = {}
    for row_type, publisher in publishers.items():
        publisher.save(f"{folder}/{row_type}")
        programs[row_type] = opsmith.load(f"{folder}/{row_type}")
    for _ in range(2):
        step()
        for row_type, publisher in publishers.items():
            assert publisher.save_delta(f"{folder}/delta of {row_type}").rows > 0
            programs[row_type].apply_delta(f"{folder}/delta of {row_type}")
    publishers["int8"].save(f"{folder}/fresh")
    arguments = make_request(100)
    assert torch.equal(
        *(first(p(*arguments)) for p in (programs["int8"], opsmith.load(f"{folder}/fresh")))
    )
    assert_agree(programs["float32"], model.eval(), make_request)
    distributed.barrier()


def first(result):
    return result if isinstance(result, torch.Tensor) else torch.cat([*result[1].values()])


def collection(rank, folder, sharding, pooled):
    torch.manual_seed(7)  # TorchRec leaves it to the seed to make the replicas of a table alike.
    kind = torchrec_models.Pooled if pooled else torchrec_models.Unpooled
    sparse = torchrec_models.bags(["t1"]) if pooled else torchrec_models.sequences()
    model = sharded(kind(sparse), sharding, torchrec_models.TABLES)
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

    def step():
        first(model(*torchrec_models.request())).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with plugged_in():
        publishes(model, torchrec_models.request, step, folder, rank)
    if pooled:
        return
    served = QuantizedTableBatchedEmbedding.from_float(model.module.sparse, "float32")
    _, features = torchrec_models.request()
    with plugged_in():
        rows = model.module.sparse(features).wait()
    features = features.permute([features.keys().index(key) for key in "abcd"])
    expected = torch.cat([rows[key].values() for key in "abcd"])
    torch.testing.assert_close(
        served(features.values(), features.offsets()), expected, rtol=0, atol=0
    )


def raw_ids(rank, folder):
    model = Ranker(raw_tables(process_group=distributed.group.WORLD, max_rows=80))
    wrapper = DistributedDataParallel(model)
    make_request = functools.partial(recommenders.request, raw=True, ids_below=150)

    def step():
        for _ in range(4):
            wrapper(*make_request()).sin().sum().backward()

    publishes(wrapper, make_request, step, folder, rank)
    served = QuantizedTableBatchedEmbedding.from_float(model.tables, "float32")
    assert_agree(served, model.tables, lambda *sizes: make_request(*sizes)[1:])


def one_ranks_error_is_every_ranks(rank, folder):
    model = sharded(
        torchrec_models.Pooled(torchrec_models.bags()), "table_wise", torchrec_models.TABLES
    )
    with pytest.raises(ValueError, match=r"opsmith\.Publisher"):
        opsmith.compile(model.eval(), torchrec_models.request())
    publisher = opsmith.Publisher(model, torchrec_models.request(), tables="int8")
    with pytest.raises((RuntimeError, OSError), match="No such file"):
        publisher.save(f"{folder}/absent/base")
    for shard in model.state_dict()["sparse.embedding_bags.t1.weight"].local_shards():
        shard.tensor.detach()[3] = torch.nan
    with pytest.raises(ValueError, match=r"table 't1'.*on rank 1"):
        publisher.save(f"{folder}/base")
    assert not os.path.exists(f"{folder}/base")


def no_rank_holds_a_whole_table(rank, folder):
    """It runs first, while the peak of the process's memory is still that of its shard."""

    class Lookup(torch.nn.Module):
        def forward(self, dense, features):
            return self.sparse(features).values()

    rows, model = 1_000_000, Lookup()
    config = torchrec.EmbeddingBagConfig(rows, 128, "t", feature_names=["a"])
    model.sparse = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    model = sharded(model, "column_wise", ["t"])
    publisher = opsmith.Publisher(model, torchrec_models.request(keys=["a"]), tables="int8")
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    publisher.save(f"{folder}/large")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # KiB
    assert os.path.getsize(f"{folder}/large") > rows * 132


SCENARIOS = {
    "memory": no_rank_holds_a_whole_table,
    **{
        f"{'pooled' if pooled else 'sequence'} {name}": functools.partial(
            collection, sharding=name, pooled=pooled
        )
        for pooled in (True, False)
        for name in SHARDINGS
    },
    "raw ids": raw_ids,
    "errors": one_ranks_error_is_every_ranks,
}


def run_all(rank, folder):
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(rank)
        try:
            scenario(rank, folder)
        except Exception as error:
            raise AssertionError(f"in the scenario {name!r}") from error
    return list(SCENARIOS)
