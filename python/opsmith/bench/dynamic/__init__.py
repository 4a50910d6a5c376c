"""`opsmith bench dynamic`: a step of `DynamicEmbedding`, beside a fixed table's and TorchRec's."""

import gc
from collections.abc import Callable

import torch

from opsmith.bench import harness
from opsmith.bench.dynamic import growth
from opsmith.bench.dynamic.trainers import EVICTION_INTERVAL, Collisions, Dynamic, Stream, raw_ids
from opsmith.bench.embedding.contest import Contest
from opsmith.bench.embedding.trainers import Opsmith
from opsmith.bench.embedding.workloads import DISTRIBUTIONS, WORKLOADS, TableShape, Workload
from opsmith.bench.report import Row, Table

_PATTERNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "random": raw_ids,
    "in sequence": lambda numbers: numbers,
    "same low 32 bits": lambda numbers: numbers << 32,
    "same low 40 bits": lambda numbers: numbers << 40 | 0x5A5A5A5A5A,
    "same high 40 bits": lambda numbers: numbers | 0x5A5A5A5A5A << 24,
}


def _steps(name: str, workload: Workload, eviction: str, seconds: float) -> list[Row]:
    harness.progress(f"{name}, {eviction}")
    gc.collect()
    contest, rows = Contest(workload, seconds), []
    fixed, dynamic = Opsmith(workload, "rowwise_adagrad"), Dynamic(workload, eviction)
    dynamic.require_agreement(fixed, contest.batches["zipf"][0], contest.gradients[0])
    for share in (0, 0.1):
        for distribution in DISTRIBUTIONS:
            stream = Stream(dynamic, contest, distribution, share)
            calls = [stream.call(dynamic), contest.call(fixed, distribution)]
            ours, theirs = harness.median_seconds(calls, seconds, [stream.turn])
            row: Row = {"workload": name, "eviction": eviction, "ids": distribution}
            row |= {"new ids %": stream.percent_admitted(), "dynamic ms": 1e3 * ours}
            rows.append(row | {"fixed ms": 1e3 * theirs, "x fixed": theirs / ours})
    return rows


def _whole_interval(step: harness.Call) -> harness.Call:
    return lambda number: [step(EVICTION_INTERVAL * number + i) for i in range(EVICTION_INTERVAL)]


def _beside_torchrec(name: str, workload: Workload, seconds: float) -> list[Row]:
    harness.progress(f"{name}, TorchRec")
    gc.collect()
    contest, rows = Contest(workload, seconds), []
    dynamic, peer = Dynamic(workload, "lru"), Collisions(workload)
    for share in (0, 0.1):
        stream = Stream(dynamic, contest, "zipf", share)
        calls = [_whole_interval(stream.call(each)) for each in (dynamic, peer)]
        times = harness.median_seconds(calls, seconds, [stream.turn] * 2)
        ours, theirs = (1e3 * time / EVICTION_INTERVAL for time in times)
        row: Row = {"workload": name, "ids": "some new" if share else "known", "dynamic ms": ours}
        rows.append(row | {"MCH ms": theirs, "x MCH": theirs / ours})
    return rows


def _patterns(seconds: float) -> list[Row]:
    harness.progress("patterns of ids")
    # Its rows are narrow, so that finding them is much of the step.
    workload = Workload([TableShape(2_000_000, 8, 20)], 4096)
    contest = Contest(workload, seconds)
    tables = [Dynamic(workload, "lru", pattern) for pattern in _PATTERNS.values()]
    calls = [Stream(each, contest, "uniform", 0).call(each) for each in tables]
    times = harness.median_seconds(calls, 2 * seconds)
    return [
        {"ids": name, "ms": 1e3 * time, "over random": time / times[0]}
        for name, time in zip(_PATTERNS, times, strict=True)
    ]


def run(settings: harness.Settings) -> list[Table]:
    steps = Table(
        "A step with row-wise Adagrad on full dynamic tables, and on fixed ones as large.",
        limits={"x fixed": "Raw ids / fixed tables"},
    )
    peers = Table(
        "The mean step on Zipf ids, beside TorchRec's unsharded MCH with sparse bags and SGD.",
        charted={"x MCH": "Raw ids / TorchRec's MCH"},
    )
    patterns = Table("A step on known ids that follow a pattern.")
    growing = Table(
        f"Growing to {growth.ROWS:,} rows of width 8. A step takes its least time of three runs.",
        name="growing tables",
    )
    for name, workload in settings.select({**WORKLOADS, "patterns": None, "growth": None}).items():
        if name == "patterns":
            patterns.rows += _patterns(settings.seconds)
        elif workload is None:
            growing.rows += [growth.measure(limits) for limits in growth.LIMITS]
        else:
            for eviction in ("lru", "lfu"):
                steps.rows += _steps(name, workload, eviction, settings.seconds)
            if harness.has_package("torchrec"):
                peers.rows += _beside_torchrec(name, workload, settings.seconds)
    return [table for table in (steps, peers, patterns, growing) if table.rows]
