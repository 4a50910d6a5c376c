"""`opsmith bench embedding`: a whole training step, beside FBGEMM, PyTorch and memory's limit."""

import gc
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith.bench import harness
from opsmith.bench.embedding import limits, peak_memory
from opsmith.bench.embedding.contest import Contest
from opsmith.bench.embedding.trainers import STATE_PER_WEIGHT, Fbgemm, Opsmith, Pytorch, Trainer
from opsmith.bench.embedding.workloads import DISTRIBUTIONS, WORKLOADS, Workload
from opsmith.bench.report import Row, Table

# Step times in milliseconds by id distribution: opsmith's, then its rival's in the same race.
Race = dict[str, list[float]]


def _race(contest: Contest, optimizer: str, rival: Callable[[], Trainer]) -> Race:
    # One rival at a time: three copies of the largest tables and their state need 20 GB.
    gc.collect()
    ours, peer = Opsmith(contest.workload, optimizer), rival()
    if isinstance(peer, Pytorch):
        peer.prepare([batch for batches in contest.batches.values() for batch in batches])
    half_precision = peer.weights[0].dtype != torch.float32
    contest.require_agreement(ours, peer, 2e-2 if half_precision else 1e-4)
    return contest.race([ours, peer])


def _race_one_thread(contest: Contest, optimizer: str) -> Race:
    gc.collect()
    trainer = Opsmith(contest.workload, optimizer)
    return contest.race([trainer, trainer], harness.ALL_AND_ONE_THREAD)


def _cases(name: str, contest: Contest, optimizer: str, bandwidth: float) -> list[Row]:
    workload = contest.workload
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 2 * workload.table_bytes * (1 + STATE_PER_WEIGHT[optimizer]) > 0.85 * memory:
        harness.progress(f"{name}, {optimizer}: skipped, two copies do not fit in memory")
        return []
    harness.progress(f"{name}, {optimizer}")
    races = {"1 thread": _race_one_thread(contest, optimizer)}
    races["float16"] = _race(contest, optimizer, lambda: Opsmith(workload, optimizer, torch.half))
    if optimizer != "rowwise_adagrad":
        races["PyTorch"] = _race(contest, optimizer, lambda: Pytorch(workload, optimizer))
    if optimizer != "adam" and harness.has_package("fbgemm_gpu"):
        races["FBGEMM"] = _race(contest, optimizer, lambda: Fbgemm(workload, optimizer))

    rows: list[Row] = []
    for distribution in DISTRIBUTIONS:
        ours = races.get("FBGEMM", races["1 thread"])[distribution][0]
        row: Row = {"workload": name, "optimizer": optimizer, "ids": distribution}
        row["opsmith ms"] = ours
        for rival in ("FBGEMM", "PyTorch", "1 thread", "float16"):
            mine, theirs = races[rival][distribution] if rival in races else (None, None)
            if rival in ("FBGEMM", "PyTorch"):
                row[f"{rival} ms"] = theirs
            row[f"x {rival}"] = harness.ratio(theirs, mine)
        moved = limits.step_bytes(workload, contest.batches[distribution][0], optimizer)
        row |= {"GB/s": moved / ours / 1e6, "random-row GB/s": bandwidth / 1e9}
        # A batch of Zipf ids repeats rows, and small tables lie in the cache.
        waits_for_memory = distribution == "uniform" and name != "small"
        rows.append(row | {"share": 1e3 * moved / ours / bandwidth if waits_for_memory else None})
    return rows


def _summary(name: str, cases: Sequence[dict[str, Any]]) -> Row:
    common = [case for case in cases if case["optimizer"] != "adam"]
    adam = [case for case in cases if case["optimizer"] == "adam"]

    def mean(column: str, rows: Sequence[dict[str, Any]] = common) -> float | None:
        return harness.geometric_mean(row[column] for row in rows)

    return {
        "workload": name,
        "x FBGEMM": mean("x FBGEMM"),
        "worst case": min(filter(None, (case["x FBGEMM"] for case in common)), default=None),
        "x PyTorch": mean("x PyTorch"),
        "Adam x SparseAdam": mean("x PyTorch", adam),
        "x 1 thread": mean("x 1 thread"),
        "x float16": mean("x float16"),
        "peak bytes per id": peak_memory.bytes_per_id(name),
    }


def _bandwidth(workload: Workload, seconds: float) -> list[float]:
    weights = Opsmith(workload, "sgd").weights
    largest = max(len(table) for table in weights)
    busiest = [table for table in weights if len(table) == largest]
    return limits.random_row_bandwidth(busiest, 2**20 // len(busiest), seconds)


def run(settings: harness.Settings) -> list[Table]:
    cases = Table(
        "Embedding training step. 'x A' is A's time over opsmith's, in the same race.",
        charted={"x FBGEMM": "Embedding step / FBGEMM", "x PyTorch": "Embedding step / PyTorch"},
        limits={"share": "Embedding step, uniform ids / reading random rows"},
    )
    summary = Table(
        "Geometric means over SGD, both Adagrads, and both id distributions.",
        name="embedding training",
    )
    for name, workload in settings.select(WORKLOADS).items():
        contest = Contest(workload, settings.seconds)
        bandwidth, on_one_thread = _bandwidth(workload, settings.seconds)
        rows = [row for o in STATE_PER_WEIGHT for row in _cases(name, contest, o, bandwidth)]
        cases.rows += rows
        gc.collect()
        scaling = {"random rows x 1 thread": bandwidth / on_one_thread}
        summary.rows.append({**_summary(name, rows), **scaling})
    return [cases, summary]
