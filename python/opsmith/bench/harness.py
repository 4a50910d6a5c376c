"""Timing rivals fairly: in one run, taking turns, on inputs that rotate."""

import contextlib
import importlib.util
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from opsmith import fbgemm

T = TypeVar("T")

# A call takes a number that only grows, and picks its input by it.
Call = Callable[[int], object]
Condition = Callable[[], contextlib.AbstractContextManager[object]]

_TURN_SECONDS = 0.02
_LEAST_ROUNDS = 7


@dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float
    only: Sequence[str] = ()

    def select(self, workloads: Mapping[str, T]) -> dict[str, T]:
        for name in self.only:
            if name not in workloads:
                raise ValueError(f"there is no workload {name!r}; choose from {list(workloads)}")
        return {name: w for name, w in workloads.items() if not self.only or name in self.only}


def median_seconds(
    calls: Sequence[Call], seconds: float, conditions: Sequence[Condition] = ()
) -> list[float]:
    return [statistics.median(times) for times in all_seconds(calls, seconds, conditions)]


def all_seconds(
    calls: Sequence[Call], seconds: float, conditions: Sequence[Condition] = ()
) -> list[list[float]]:
    """The times of each call. They take short turns, so drift hits all of them alike.

    Each call's turns run under its entry in `conditions`, if it has one.
    """
    numbers = itertools.count()
    samples: list[list[float]] = [[] for _ in calls]
    turn_seconds = min(_TURN_SECONDS, seconds / _LEAST_ROUNDS)
    deadline = time.perf_counter() + seconds
    for turn in itertools.count():
        if turn > _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for call, times, condition in itertools.zip_longest(calls, samples, conditions):
            with (condition or contextlib.nullcontext)():
                timed = _time_turn(call, numbers, turn_seconds)
            if turn > 0:  # The first only warms up.
                times += timed
    return samples


def _time_turn(call: Call, numbers: Iterator[int], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        number = next(numbers)
        start = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - start)
    return times


@contextlib.contextmanager
def plugged_in() -> Iterator[None]:
    fbgemm.enable()
    try:
        yield
    finally:
        fbgemm.disable()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def others_asleep() -> Iterator[None]:
    """Each library's idle threads spin for a while, which would slow the other's."""
    time.sleep(0.03)
    yield
    time.sleep(0.03)


ALL_AND_ONE_THREAD: Sequence[Condition] = (contextlib.nullcontext, lambda: threads(1))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known else None


def require_same(what: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float = 0) -> None:
    """Refuses to time two programs that disagree."""
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, tolerance, tolerance):
        raise RuntimeError(f"{what} differs from opsmith's, so their times cannot be compared")


def reset_peak_memory() -> int:
    """Returns the resident bytes, and starts `peak_memory` again from there. Needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def peak_memory() -> int:
    return _status_bytes("VmHWM")


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def has_package(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
