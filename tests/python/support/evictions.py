"""TorchRec's managed collisions through many evictions, against dictionaries of rows.

The oracle takes each id's row number from the model. It trains that row with row-wise Adagrad,
and starts it afresh when another id is given it.
"""

import functools
import itertools

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import hash_mc_evictions, hash_mc_modules, mc_embedding_modules, mc_modules

ROWS, WIDTH, FIRST, RATE, EPS = 16, 4, 0.5, 0.25, 0.125
# The second table's number differs from that of its first feature.
FEATURES = {"x": ["a", "b"], "y": ["c"]}
TABLE_OF = {feature: table for table, features in FEATURES.items() for feature in features}
_start = functools.partial(torch.nn.init.constant_, val=FIRST)


def remapper(kind, device):
    if kind == "MCH":
        return mc_modules.MCHManagedCollisionModule(
            ROWS, device, mc_modules.LRU_EvictionPolicy(), 1
        )
    return hash_mc_modules.HashZchManagedCollisionModule(
        ROWS,
        device,
        total_num_buckets=2,
        eviction_policy_name=hash_mc_evictions.HashZchEvictionPolicyName.LRU_EVICTION,
        eviction_config=hash_mc_evictions.HashZchEvictionConfig(list(TABLE_OF), single_ttl=-1),
    )


def collection(kind, pooled, device=None):
    device = torch.device(device or "cpu")
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    tables = [config(ROWS, WIDTH, t, feature_names=f, init_fn=_start) for t, f in FEATURES.items()]
    remappers = {table: remapper(kind, device) for table in FEATURES}
    collisions = mc_modules.ManagedCollisionCollection(remappers, tables)
    if pooled:
        inner = torchrec.EmbeddingBagCollection(tables, device=device)
        return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(inner, collisions, True)
    inner = torchrec.EmbeddingCollection(tables, device=device)
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(inner, collisions, True)


def batch(seed):
    """Each bag has one id."""
    generator = torch.Generator().manual_seed(seed)
    ids = (torch.randint(12, (6,), generator=generator) + seed // 2) * 0x123456789ABCD
    return torchrec.KeyedJaggedTensor(list(TABLE_OF), ids, lengths=torch.ones(6, dtype=torch.int32))


def rows_of(out):
    return torch.cat(
        [own if torch.is_tensor(own) else own.values() for own in map(out.__getitem__, TABLE_OF)]
    )


class Oracle:
    def __init__(self):
        self.weights, self.squares, self.waiting, self.resets = {}, {}, {}, 0

    def evict(self, table, rows):
        for row in rows:
            self.resets += self.weights.pop((table, row), None) is not None
            self.squares.pop((table, row), None), self.waiting.pop((table, row), None)

    def look_up(self, remapped):
        """The rows' values. Their sum is the loss."""
        places = [
            (TABLE_OF[key], row) for key in TABLE_OF for row in remapped[key].values().tolist()
        ]
        for place in places:
            self.waiting[place] = self.waiting.get(place, 0) + 1
        return torch.tensor([[self.weights.get(place, FIRST)] * WIDTH for place in places])

    def step(self, scale=1):
        for place, count in self.waiting.items():
            self.squares[place] = self.squares.get(place, 0) + (scale * count) ** 2
            move = RATE * scale * count / (self.squares[place] ** 0.5 + EPS)
            self.weights[place] = self.weights.get(place, FIRST) - move
        self.waiting.clear()


def watch_evictions(model):
    """The list gets each table's name and its evicted rows, as the remappers report them."""
    seen = []

    def evict(table, stock):
        if (rows := stock()) is not None:
            seen.append((table, rows.tolist()))
        return rows

    for table, module in model._managed_collision_collection._managed_collision_modules.items():
        module.evict = functools.partial(evict, table, module.evict)
    return seen


def _shard(module, tables, sharder=None):
    size = dist.get_world_size()
    apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": RATE, "eps": EPS}
    )
    placements = dict.fromkeys(FEATURES, sharding_plan.row_wise())
    plan = sharding_plan.construct_module_sharding_plan(
        module, placements, sharder, size, size, "cpu"
    )
    return torchrec.distributed.DistributedModelParallel(
        torch.nn.Sequential(module),
        device=torch.device("cpu"),
        plan=ShardingPlan({"0": plan}),
        sharders=sharder and [sharder],
    )


def _gathered(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def sharded(kind, pooled):
    """Returns what this rank read in each step, and what it should have."""
    module, rank = collection(kind, pooled, "meta"), dist.get_rank()
    model, oracle = _shard(module, module._embedding_module), Oracle()
    evictions, actual, expected = watch_evictions(model.module[0]), [], []
    for step in range(40):
        out, remapped = model(batch(2 * step + rank))
        actual.append(rows_of(out.wait()))
        actual[-1].sum().backward()
        for evicted in itertools.chain(*_gathered(evictions)):
            oracle.evict(*evicted)
        evictions.clear()
        expected.append(
            [oracle.look_up(each) for each in _gathered(remapped.wait().to_dict())][rank]
        )
        oracle.step(1 / dist.get_world_size())
    assert oracle.resets > 20
    return actual, expected


def deduplicated():
    def run(sharder):
        tables = collection("MCH", False, "meta")._embedding_module
        model, results = _shard(tables, tables, sharder), []
        for step in range(5):
            ids = batch(2 * step + dist.get_rank())
            ids.values().remainder_(ROWS)
            results.append(rows_of(model(ids).wait()))
            (results[-1] * torch.arange(6)[:, None]).sum().backward()
        return results

    return run(EmbeddingCollectionSharder(use_index_dedup=True)), run(EmbeddingCollectionSharder())


SCENARIOS = {
    **{
        f"evictions by {kind} in {name}": functools.partial(sharded, kind, name == "bags")
        for kind in ("MCH", "HashZch")
        for name in ("bags", "sequences")
    },
    "deduplicated ids": deduplicated,
}
