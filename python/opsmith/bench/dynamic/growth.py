"""The steps and the resident memory of a table that only grows, on Linux."""

import json
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

import opsmith
from opsmith.bench import harness
from opsmith.bench.dynamic.trainers import raw_ids
from opsmith.bench.report import Row

ROWS = 50_000_000
_WIDTH = 8
_BATCH = 50_000
_RUNS = 3

LIMITS: dict[str, dict[str, Any]] = {
    "none": {},
    "max_rows and expire_after": {"max_rows": 2 * ROWS, "expire_after": ROWS},
}


def measure(limits: str) -> Row:
    harness.progress(f"growth, limits: {limits}")
    program = f"import {__name__} as m; m._grow({limits!r}, {torch.get_num_threads()})"
    command = [sys.executable, "-c", program]
    times, extra_bytes = zip(
        *(json.loads(subprocess.check_output(command)) for _ in range(_RUNS)), strict=True
    )
    # The table's own stalls come at the same step of every run, and the system's do not.
    least = list(map(min, *times))
    return {
        "limits": limits,
        "median ms": statistics.median(least),
        "longest over median": max(least) / statistics.median(least),
        "the same in the worst run": max(max(run) / statistics.median(run) for run in times),
        "peak bytes a row beyond weights and state": max(extra_bytes),
    }


def _grow(limits: str, threads: int) -> None:
    torch.set_num_threads(threads)
    offsets, gradient = torch.arange(_BATCH + 1), torch.ones(_BATCH, _WIDTH)

    def build() -> opsmith.nn.DynamicEmbedding:
        optimizer = opsmith.optim.RowwiseAdagrad()
        return opsmith.nn.DynamicEmbedding({"t": _WIDTH}, "sum", optimizer, **LIMITS[limits])

    build()(offsets[1:], offsets).backward(gradient)  # It loads the code.
    module, times = build(), []
    before = harness.reset_peak_memory()
    for first in range(0, ROWS, _BATCH):
        ids = raw_ids(offsets[1:] + first)
        start = time.perf_counter()
        module(ids, offsets).backward(gradient)
        times.append(1e3 * (time.perf_counter() - start))
    rows = module.statistics()["t"].rows
    print(json.dumps([times, (harness.peak_memory() - before) / rows - 4 * (_WIDTH + 1)]))
