"""`opsmith bench scaling`: how each family's time and memory grow with ten times the work."""

import functools
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import distributed

from opsmith.bench import harness
from opsmith.bench.report import Table
from opsmith.bench.scaling.jobs import CALLS, JOBS, ON_TWO_RANKS


def _measure(name: str, scale: int, folder: Path, threads: int, rank: int) -> tuple[float, int]:
    """The median seconds of a call, and the first call's peak bytes beyond its inputs."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if name in ON_TWO_RANKS:
        distributed.init_process_group(
            "opsmith", (folder / "store").as_uri(), rank=rank, world_size=2
        )
    tempfile.tempdir = str(folder)
    job = JOBS[name](scale)
    before = harness.reset_peak_memory()
    job()
    peak = harness.peak_memory() - before
    times: list[float] = []
    # Ranks must make equally many calls.
    while len(times) < CALLS - 1 and (sum(times) < 3 or name in ON_TWO_RANKS):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times), peak


def _measure_afresh(name: str, scale: int, threads: int) -> tuple[float, int]:
    """In new processes, which hold no scratch memory from an earlier call."""
    ranks = 2 if name in ON_TWO_RANKS else 1
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "opsmith._language.building"])
    with tempfile.TemporaryDirectory() as folder, processes.Pool(ranks) as pool:
        task = functools.partial(_measure, name, scale, Path(folder), max(threads // ranks, 1))
        return max(pool.map(task, range(ranks), chunksize=1))


def run(settings: harness.Settings) -> list[Table]:
    table = Table("Ten times the work. Memory includes the output.", name="ten times the work")
    for name in settings.select(JOBS):
        harness.progress(name)
        (small, small_peak), (large, large_peak) = (
            _measure_afresh(name, scale, settings.threads) for scale in (1, 10)
        )
        table.rows.append(
            {
                "job": name,
                "ms": 1e3 * small,
                "time grows by": large / small,
                "peak MiB": small_peak / 2**20,
                "peak MiB at ten times": large_peak / 2**20,
            }
        )
    return [table]
