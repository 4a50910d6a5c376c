"""Adam's checkpoints, saved under one sharding and resumed under another.

Every rank sees the same batch, so the losses depend on neither the sharding nor the ranks.
"""

import functools
import json

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UserEnabledConfigDefinition
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

ROWS = {"p": 9, "q": 4}
SHARDINGS = {
    "table_wise": lambda first, second: sharding_plan.table_wise(rank=first),
    "one_rank_empty": lambda first, second: sharding_plan.table_wise(rank=0),
    "row_wise": lambda first, second: sharding_plan.row_wise(),
    "column_wise": lambda first, second: sharding_plan.column_wise(ranks=[first, second]),
}


def build(sharding, rowwise_correction):
    ranks = dist.get_world_size()
    tables = [torchrec.EmbeddingBagConfig(n, 8, t, feature_names=[t]) for t, n in ROWS.items()]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    extra = UserEnabledConfigDefinition(use_rowwise_bias_correction=rowwise_correction)
    apply_optimizer_in_backward(torch.optim.Adam, bags.parameters(), {"lr": 0.1})
    sharder = EmbeddingBagCollectionSharder(fused_params={"extra_optimizer_config": extra})
    placements = {"p": SHARDINGS[sharding](ranks - 1, 0), "q": SHARDINGS[sharding](0, ranks - 1)}
    plan = sharding_plan.construct_module_sharding_plan(
        bags, placements, sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    return torchrec.distributed.DistributedModelParallel(
        torch.nn.Sequential(bags),
        device=torch.device("cpu"),
        plan=ShardingPlan({"0": plan}),
        sharders=[sharder],
    )


def losses(model, steps):
    found = []
    for step in steps:
        draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(step))
        ids = torch.cat([draw(rows, (4,)) for rows in ROWS.values()])
        batch = torchrec.KeyedJaggedTensor(list(ROWS), ids, lengths=torch.tensor([1, 3, 2, 2]))
        pooled = model(batch).wait()
        loss = (
            (torch.cat([pooled[table] for table in ROWS], 1) - torch.arange(16).cos())
            .square()
            .sum()
        )
        loss.backward()
        found.append(loss.item())
    return found


def state(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save(folder, *configuration):
    """Also records the losses that a resumed model must have."""
    model = build(*configuration)
    losses(model, range(3))
    checkpoint.save(state(model), checkpoint_id=folder)
    following = losses(model, range(3, 7))
    if dist.get_rank() == 0:
        (folder / "next_losses.json").write_text(json.dumps(following))


def next_losses(folder):
    return json.loads((folder / "next_losses.json").read_text())


def resume(model, folder):
    loaded = state(model)
    checkpoint.load(loaded, checkpoint_id=folder)
    model.load_state_dict(loaded["model"])
    model.fused_optimizer.load_state_dict(loaded["optimizer"])
    return losses(model, range(3, 7))
