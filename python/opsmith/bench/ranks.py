"""Timing calls that two ranks make together."""

import contextlib
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from opsmith.bench import harness

_TURN_SECONDS = 0.02


def seconds_in_step(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    conditions: Sequence[harness.Condition] = (),
) -> list[float]:
    """As `harness.median_seconds`, but all ranks make as many calls, and the slower one counts."""

    def turn(call: Callable[[], object], count: int, condition: harness.Condition | None) -> float:
        with (condition or contextlib.nullcontext)():
            distributed.barrier()
            call()  # Brings the ranks closer together than gloo's barrier does.
            times = []
            for _ in range(count):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
        # Not the mean: some of gloo's calls wait milliseconds for its own thread to get a core.
        taken = torch.tensor(statistics.median(times))
        distributed.all_reduce(taken, distributed.ReduceOp.MAX)
        return float(taken)

    def round_of(counts: Sequence[int]) -> list[float]:
        return list(itertools.starmap(turn, itertools.zip_longest(calls, counts, conditions)))

    first = round_of([5] * len(calls))
    counts = [max(int(_TURN_SECONDS / each), 3) for each in first]
    rounds = max(int(seconds / max(_TURN_SECONDS, *first)), 7)
    times = [round_of(counts) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def _rank(rank: int, folder: Path, threads: int, body: Callable[..., Any], *arguments: Any) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(body(*arguments)))
    distributed.barrier()
    distributed.destroy_process_group()


def on_two_ranks(threads: int, body: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `body` in two processes that gloo joins, and returns the first one's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), threads, body, *arguments), 2)  # type: ignore[attr-defined]
        return json.loads((Path(folder) / "0.json").read_text())
