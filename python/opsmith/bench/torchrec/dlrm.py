"""A whole step of TorchRec's DLRM: stock, with the plug-in, and with all of opsmith."""

import contextlib
import gc
import itertools
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import opsmith
from opsmith.bench import harness, ranks
from opsmith.bench.report import Row

FEATURES = [f"feature_{i}" for i in range(26)]
ROWS, _WIDTH, _SAMPLES, DENSE_FEATURES = 200_000, 64, 2048, 13
BAG_LENGTH = 8
_CROSS_LAYERS, _CROSS_RANK = 3, 64


class Case(NamedTuple):
    model: str = "DLRM"
    bag_length: int = BAG_LENGTH
    autocast: bool = False


PLAIN = (Case(bag_length=1), Case())
VARIANTS = (Case(autocast=True), Case("DLRM_DCN"), Case("DLRM_DCN", autocast=True))


def dlrm_of(kind: str, tables_device: str) -> Any:
    import torchrec
    from torchrec.models import dlrm

    tables = [torchrec.EmbeddingBagConfig(ROWS, _WIDTH, f, feature_names=[f]) for f in FEATURES]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device(tables_device))
    cross = (_CROSS_LAYERS, _CROSS_RANK) if kind == "DLRM_DCN" else ()
    return getattr(dlrm, kind)(bags, DENSE_FEATURES, [256, _WIDTH], [256, 128, 1], *cross)


class Trainer:
    """Its tables are dealt out among the group's ranks, and its dense layers are under DDP."""

    def __init__(self, case: Case, group: Any, accelerated: bool) -> None:
        import torchrec
        from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
        from torchrec.distributed import embeddingbag, sharding_plan, types
        from torchrec.optim.optimizers import in_backward_optimizer_filter

        torch.manual_seed(0)
        model = dlrm_of(case.model, "meta")
        bags = model.sparse_arch.embedding_bag_collection
        opsmith.accelerate_(model, accelerated)
        _apply_optimizer_in_backward(
            torch.optim.Adagrad, bags.parameters(), {"lr": 0.01, "eps": 1e-4}
        )
        sharder, size = embeddingbag.EmbeddingBagCollectionSharder(), group.size()
        placements = {f: sharding_plan.table_wise(rank=i % size) for i, f in enumerate(FEATURES)}
        plan = sharding_plan.construct_module_sharding_plan(
            bags, placements, sharder, local_size=size, world_size=size, device_type="cpu"
        )
        self.model = torchrec.distributed.DistributedModelParallel(
            model,
            types.ShardingEnv.from_process_group(group),
            device=torch.device("cpu"),
            plan=types.ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
            sharders=[sharder],
        )
        dense = [p for _, p in in_backward_optimizer_filter(self.model.named_parameters())]
        self.optimizer = torch.optim.Adagrad(dense, 0.01, eps=1e-4)
        self.make_sparse, self.autocast = torchrec.KeyedJaggedTensor, case.autocast

    def step(self, batch: Sequence[Tensor]) -> Tensor:
        dense, ids, lengths, labels = batch
        with torch.autocast("cpu") if self.autocast else contextlib.nullcontext():
            logits = self.model(dense, self.make_sparse(FEATURES, ids, lengths=lengths))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def batches_of(case: Case, samples: int) -> list[tuple[Tensor, ...]]:
    torch.manual_seed(dist.get_rank())
    bags = len(FEATURES) * samples
    return [
        (
            torch.rand(samples, DENSE_FEATURES),
            torch.randint(ROWS, (bags * case.bag_length,)),
            torch.full((bags,), case.bag_length, dtype=torch.int32),
            torch.rand(samples).round(),
        )
        for _ in range(15)
    ]


def _row(case: Case, our_group: Any, seconds: float) -> Row:
    world: Any = dist.group.WORLD
    if world.rank() == 0:
        harness.progress(f"{case} on {world.size()}")
    gc.collect()
    batches = batches_of(case, _SAMPLES // world.size())
    trainers = [Trainer(case, our_group, True), *(Trainer(case, world, False) for _ in range(2))]
    conditions: list[harness.Condition] = [harness.plugged_in] * 2 + [contextlib.nullcontext]
    losses = []
    for trainer, condition in zip(trainers, conditions, strict=True):
        with condition():
            losses.append(torch.stack([trainer.step(batches[0]) for _ in range(3)]))
    for theirs in losses[1:]:
        harness.require_same("stock loss", losses[0], theirs, 2e-2 if case.autocast else 1e-3)

    def call(trainer: Trainer, rotating: Iterator[Sequence[Tensor]]) -> Any:
        return lambda *_: trainer.step(next(rotating))

    calls = [call(trainer, itertools.cycle(batches)) for trainer in trainers]
    measure = harness.median_seconds if world.size() == 1 else ranks.seconds_in_step
    ours, plugged_in, stock = measure(calls, 10 * seconds, conditions)
    return {
        "model": case.model + (", bfloat16 autocast" if case.autocast else ""),
        "ranks": str(world.size()),
        "bag length": str(case.bag_length),
        "opsmith ms": 1e3 * ours,
        "plug-in alone ms": 1e3 * plugged_in,
        "stock ms": 1e3 * stock,
        "x stock": stock / ours,
    }


def _rows(cases: Sequence[Case], seconds: float) -> list[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        group = dist.new_group(backend="opsmith")
        return [_row(case, group, seconds) for case in cases]


def on_one_rank(cases: Sequence[Case], seconds: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            return _rows(cases, seconds)
        finally:
            dist.destroy_process_group()


def on_two_ranks(settings: harness.Settings) -> list[Row]:
    """The ranks share the batch and the threads."""
    threads = max(settings.threads // 2, 1)
    return list(ranks.on_two_ranks(threads, _rows, PLAIN, settings.seconds))
