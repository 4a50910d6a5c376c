"""A 4 GiB table that is not in the page cache: through a 256 MiB cache, and memory-mapped.

Each run is a fresh process, so that its peak memory is its own.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from opsmith.bench import harness
from opsmith.bench.embedding.workloads import TableShape, Workload
from opsmith.bench.report import Row, Table
from opsmith.nn import DiskEmbedding, QuantizedTable, QuantizedTableBatchedEmbedding

_WIDTH = 128
_ROWS = 2**32 // (_WIDTH + 4)
_CACHE_BYTES = 2**28
_WORKLOAD = Workload([TableShape(_ROWS, _WIDTH, 20)], samples=512)
_COLD_BATCHES = 10
_BATCHES = 600
_ROUNDS = 3


def _write(folder: Path) -> None:
    block = QuantizedTable.from_float(torch.rand(2**16 + 1, _WIDTH), "int8").weight
    weight = block.repeat(_ROWS // len(block) + 1, 1)[:_ROWS]
    table = QuantizedTable(weight, _WIDTH, "int8")
    QuantizedTableBatchedEmbedding({"table": table}).save(folder / "table.safetensors")
    torch.save([tuple(batch) for batch in _WORKLOAD.batches("zipf", _BATCHES)], folder / "ids.pt")


def _measure(folder: Path, cached: bool, threads: int) -> dict[str, float | None]:
    torch.set_num_threads(threads)
    path, batches = folder / "table.safetensors", torch.load(folder / "ids.pt")
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    baseline = harness.reset_peak_memory()
    tables = (
        DiskEmbedding(path, _CACHE_BYTES) if cached else QuantizedTableBatchedEmbedding.open(path)
    )
    times, checksum = [], 0.0
    for batch in batches:
        start = time.perf_counter()
        out = tables(*batch)
        times.append(time.perf_counter() - start)
        checksum += float(out.sum())
    ids = len(batches[0][0])
    return {
        "first batch ms": 1e3 * times[0],
        "cold ids/ms": ids / statistics.mean(times[:_COLD_BATCHES]) / 1e3,
        "whole run ids/ms": ids / statistics.mean(times) / 1e3,
        "last 100 batches ids/ms": ids / statistics.mean(times[-100:]) / 1e3,
        "peak MiB": (harness.peak_memory() - baseline) / 2**20,
        "hit rate": tables.statistics().hit_rate if isinstance(tables, DiskEmbedding) else None,
        "checksum": checksum,
    }


def run() -> Table:
    table = Table(
        f"Tables on disk, with Zipf ids. Cold is the first {_COLD_BATCHES} of {_BATCHES} batches.",
        name="tables on disk",
    )
    runs: dict[bool, list[dict[str, float]]] = {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder:
        harness.progress(f"disk: writing 4 GiB to {folder}, which TMPDIR can move")
        _write(Path(folder))
        for cached in (True, False) * _ROUNDS:
            command = [
                sys.executable,
                "-c",
                f"import {__name__} as m; m._report()",
                folder,
                str(int(cached)),
                str(torch.get_num_threads()),
            ]
            runs[cached].append(json.loads(subprocess.check_output(command)))
    checksums = torch.tensor([run.pop("checksum") for each in runs.values() for run in each])
    harness.require_same("the mapped lookup", checksums, checksums.roll(1))
    for cached, each in runs.items():
        row: Row = {"lookup": "DiskEmbedding" if cached else "memory-mapped"}
        for column, first in each[0].items():
            row[column] = first and statistics.median(run[column] for run in each)
        table.rows.append(row)
    return table


def _report() -> None:
    print(json.dumps(_measure(Path(sys.argv[1]), bool(int(sys.argv[2])), int(sys.argv[3]))))
