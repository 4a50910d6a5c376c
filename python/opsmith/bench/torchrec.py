"""`opsmith bench torchrec`: FBGEMM's training module and a DLRM, with the plug-in on and off."""

import gc
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from opsmith.bench import harness
from opsmith.bench.embedding.contest import Contest
from opsmith.bench.embedding.trainers import Fbgemm
from opsmith.bench.embedding.workloads import WORKLOADS, Workload
from opsmith.bench.report import Row, Table

_FEATURES = [f"feature_{i}" for i in range(26)]
_ROWS, _WIDTH, _SAMPLES, _DENSE_FEATURES = 200_000, 64, 2048, 13
_BAG_LENGTHS = (8, 1)


def _row(names: Row, ours: float, stock: float) -> Row:
    return {**names, "plug-in ms": ours, "stock ms": stock, "speed-up": stock / ours}


def _module_rows(name: str, workload: Workload, seconds: float) -> list[Row]:
    contest = Contest(workload, seconds)
    rows = []
    for optimizer in ("sgd", "adagrad", "rowwise_adagrad"):
        harness.progress(f"{name}, {optimizer}")
        # Two modules, because the plug-in moves its tables to huge pages.
        modules = [Fbgemm(workload, optimizer) for _ in range(2)]
        contest.require_agreement(modules[0], modules[1], our_condition=harness.plugged_in)
        for ids, times in contest.race(modules, [harness.plugged_in]).items():
            rows.append(_row({"workload": name, "optimizer": optimizer, "ids": ids}, *times))
        del modules
        gc.collect()
    return rows


class _Dlrm:
    def __init__(self) -> None:
        import torchrec
        from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
        from torchrec.distributed import embeddingbag, sharding_plan, types
        from torchrec.models.dlrm import DLRM
        from torchrec.optim.optimizers import in_backward_optimizer_filter

        torch.manual_seed(0)
        tables = [
            torchrec.EmbeddingBagConfig(_ROWS, _WIDTH, f, feature_names=[f]) for f in _FEATURES
        ]
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        model = DLRM(bags, _DENSE_FEATURES, [256, _WIDTH], [256, 128, 1])
        _apply_optimizer_in_backward(
            torch.optim.Adagrad, bags.parameters(), {"lr": 0.01, "eps": 1e-4}
        )
        sharder = embeddingbag.EmbeddingBagCollectionSharder()
        placements = {name: sharding_plan.table_wise(rank=0) for name in _FEATURES}
        plan = sharding_plan.construct_module_sharding_plan(
            bags, placements, sharder, local_size=1, world_size=1, device_type="cpu"
        )
        self.model = torchrec.distributed.DistributedModelParallel(
            model,
            device=torch.device("cpu"),
            plan=types.ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
            sharders=[sharder],
        )
        dense = [p for _, p in in_backward_optimizer_filter(self.model.named_parameters())]
        self.optimizer = torch.optim.Adagrad(dense, 0.01, eps=1e-4)
        self.make_sparse = torchrec.KeyedJaggedTensor

    def step(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        dense, ids, lengths, labels = batch
        logits = self.model(dense, self.make_sparse(_FEATURES, ids, lengths=lengths)).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def _dlrm_row(models: Sequence[_Dlrm], bag_length: int, seconds: float) -> Row:
    harness.progress(f"DLRM, bag length {bag_length}")
    bags = len(_FEATURES) * _SAMPLES
    batches = [
        (
            torch.rand(_SAMPLES, _DENSE_FEATURES),
            torch.randint(_ROWS, (bags * bag_length,)),
            torch.full((bags,), bag_length, dtype=torch.int32),
            torch.rand(_SAMPLES).round(),
        )
        for _ in range(15)
    ]

    def call(model: _Dlrm) -> Any:
        return lambda number: model.step(batches[number % len(batches)])

    ours, stock = map(call, models)
    with harness.plugged_in():
        losses = torch.stack([ours(0) for _ in range(3)])
    harness.require_same("stock loss", losses, torch.stack([stock(0) for _ in range(3)]), 1e-3)
    times = harness.median_seconds([ours, stock], 5 * seconds, [harness.plugged_in])
    return _row({"bag length": str(bag_length)}, 1e3 * times[0], 1e3 * times[1])


def _dlrm_rows(seconds: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            return [_dlrm_row([_Dlrm(), _Dlrm()], length, seconds) for length in _BAG_LENGTHS]
        finally:
            dist.destroy_process_group()


def run(settings: harness.Settings) -> list[Table]:
    modules = Table("A step of FBGEMM's training module.")
    summary = Table("The same, as geometric means.")
    dlrm = Table(
        "A whole step of TorchRec's DLRM on one rank.",
        charted={"speed-up": "DLRM step / stock TorchRec"},
    )
    workloads = {name: workload for name, workload in WORKLOADS.items() if workload.target}
    for name, workload in settings.select({**workloads, "dlrm": None}).items():
        if workload is None:
            dlrm.rows = _dlrm_rows(settings.seconds)
        else:
            modules.rows += _module_rows(name, workload, settings.seconds)
    timed: list[dict[str, Any]] = modules.rows
    for name in (*workloads, "all"):
        if ratios := [row["speed-up"] for row in timed if name in (row["workload"], "all")]:
            summary.rows.append({"workload": name, "speed-up": harness.geometric_mean(ratios)})
    return [modules, summary, dlrm]
