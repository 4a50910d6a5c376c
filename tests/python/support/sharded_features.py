"""TorchRec's other sharded modules. Each function gives this rank's results, with or without the
plug-in, on any number of ranks."""

import functools

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

META = torch.device("meta")
ROWS = {"x": 120, "y": 48}


def configs(kind=torchrec.EmbeddingBagConfig, **options):
    return [kind(rows, 8, name, feature_names=[name], **options) for name, rows in ROWS.items()]


def sharded(module, tables, placement):
    size = dist.get_world_size()
    apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    plan = sharding_plan.construct_module_sharding_plan(
        module, dict.fromkeys(ROWS, placement), local_size=size, world_size=size, device_type="cpu"
    )
    torch.manual_seed(dist.get_rank())
    return torchrec.distributed.DistributedModelParallel(
        torch.nn.Sequential(module), device=torch.device("cpu"), plan=ShardingPlan({"0": plan})
    )


def batches(samples=4, largest=48, dtype=torch.int64, weighted=False):
    """The third has no ids at all."""
    for step in range(4):
        torch.manual_seed(10 * step + dist.get_rank())
        lengths = torch.randint(1 if step == 2 else 4, (len(ROWS) * samples,))
        ids = torch.randint(largest, (int(lengths.sum()),), dtype=dtype)
        weights = torch.rand(len(ids)) if weighted else None
        yield torchrec.KeyedJaggedTensor(list(ROWS), ids, weights, lengths)


def outputs(model, inputs, pick=lambda out: out):
    results = []
    for batch in inputs:
        out = pick(model(batch)).wait()
        parts = [out[name] for name in ROWS]
        results.append(torch.cat([p if torch.is_tensor(p) else p.values() for p in parts]))
        if model.training:
            results[-1].sin().sum().backward()
    return [result.detach() for result in results]


def managed_collision(pooled, training):
    tables = configs(torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig)
    remappers = {
        name: mc_modules.MCHManagedCollisionModule(rows, META, mc_modules.LFU_EvictionPolicy(), 50)
        for name, rows in ROWS.items()
    }
    collisions = mc_modules.ManagedCollisionCollection(remappers, tables)
    if pooled:
        inner = torchrec.EmbeddingBagCollection(tables, device=META)
        module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(inner, collisions)
    else:
        inner = torchrec.EmbeddingCollection(tables, device=META)
        module = mc_embedding_modules.ManagedCollisionEmbeddingCollection(inner, collisions)
    model = sharded(module, inner, sharding_plan.row_wise()).train(training)
    return outputs(model, batches(largest=2**63 - 1), lambda out: out[0])


def position_weighted(placement):
    bags = torchrec.EmbeddingBagCollection(configs(), is_weighted=True, device=META)
    positions = PositionWeightedModuleCollection(dict.fromkeys(ROWS, 4))
    model = sharded(FeatureProcessedEmbeddingBagCollection(bags, positions), bags, placement)
    results = outputs(model, batches())
    return results, [p.grad for name, p in model.named_parameters() if "position" in name]


def weighted_mean(placement):
    bags = torchrec.EmbeddingBagCollection(
        configs(pooling=torchrec.PoolingType.MEAN), is_weighted=True, device=META
    )
    return outputs(sharded(bags, bags, placement), batches(weighted=True))


def uneven_batches(pooled, samples):
    """Rank 0 has `samples`, and the others three."""
    if pooled:
        tables = torchrec.EmbeddingBagCollection(configs(), device=META)
    else:
        tables = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig), device=META)
    model = sharded(tables, tables, sharding_plan.table_wise(rank=0))
    return outputs(model, batches(3 if dist.get_rank() else samples, dtype=torch.int32))


COLLISIONS = {
    "collisions in bags": functools.partial(managed_collision, True, True),
    "collisions in bags, evaluated": functools.partial(managed_collision, True, False),
    "collisions in sequences": functools.partial(managed_collision, False, True),
    "collisions in sequences, evaluated": functools.partial(managed_collision, False, False),
}
FEATURES = {
    **COLLISIONS,
    "positions table_wise": functools.partial(position_weighted, sharding_plan.table_wise(rank=0)),
    "positions row_wise": functools.partial(position_weighted, sharding_plan.row_wise()),
    "weighted mean row_wise": functools.partial(weighted_mean, sharding_plan.row_wise()),
    "weighted mean table_row_wise": functools.partial(
        weighted_mean, sharding_plan.table_row_wise(host_index=0)
    ),
    "uneven bags": functools.partial(uneven_batches, True, 5),
    "uneven sequences": functools.partial(uneven_batches, False, 5),
    "a rank with no bags": functools.partial(uneven_batches, True, 0),
}
