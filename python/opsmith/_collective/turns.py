"""Runs a process group's collectives one at a time, in the order in which they were asked for.

A collective runs on its caller's thread, since handing it over would cost more than most take. The
exception is an asynchronous one that the other ranks have not reached. Waiting for them could
deadlock, if they are waiting for something that this rank does next, so that one goes to a thread.

A future's callback may start collectives, as some of DDP's hooks do. On a rank that ran the first
collective at once, those come right after it. So on the thread too they go before all that waits.
"""

import collections
import concurrent.futures
import datetime
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, distributed

Outcome = concurrent.futures.Future[None]
_Job = tuple[Outcome, Callable[[], object]]


class Work(distributed.Work):
    """Attributes:
    outcome: None if the collective has already succeeded.
    """

    def __init__(self, results: list[Tensor], outcome: Outcome | None = None) -> None:
        super().__init__()
        self.results, self.outcome = results, outcome

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self.outcome is not None:
            seconds = timeout.total_seconds() if timeout else None
            if not concurrent.futures.wait([self.outcome], seconds).done:
                raise RuntimeError(f"the collective did not finish within {seconds:g} seconds")
            self.outcome.result()
        return True

    def is_completed(self) -> bool:
        return self.outcome is None or self.outcome.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        return self.outcome.exception() if self.outcome and self.outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        first: torch.futures.Future[Any] = torch.futures.Future()
        if self.outcome is None:
            first.set_result(self.results)
            return first
        results = self.results

        # C++ sees an error only if a callback raised it, and crashes on one from `set_exception`.
        def results_or_error(finished: torch.futures.Future[Any]) -> list[Tensor]:
            if (error := finished.value()) is not None:
                raise RuntimeError(error)
            return results

        second = first.then(results_or_error)
        self.outcome.add_done_callback(
            lambda outcome: first.set_result(outcome.exception() and str(outcome.exception()))
        )
        return second

    def unless_finished_within(self, seconds: float, give_up: Callable[[], None]) -> None:
        if self.outcome is not None and not self.outcome.done():
            timer = threading.Timer(seconds, give_up)
            timer.daemon = True
            timer.start()
            self.outcome.add_done_callback(lambda _: timer.cancel())


def _run_here(collective: Callable[[], object], results: list[Tensor], is_async: bool) -> Work:
    try:
        collective()
    except Exception as error:
        if not is_async:
            raise
        failed = Outcome()
        failed.set_exception(error)
        return Work(results, failed)
    return Work(results)


def _serve(signals: SimpleQueue[bool], jobs: collections.deque[_Job]) -> None:
    while signals.get():
        _settle(*jobs[0])
        jobs.popleft()


def _settle(outcome: Outcome, collective: Callable[[], object]) -> None:
    try:
        collective()
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


class Turns:
    """Args:
    others_are_there: Whether the next collective can start without waiting for another rank.
    """

    def __init__(self, others_are_there: Callable[[], bool]) -> None:
        self._others_are_there = others_are_there
        self._asking = threading.Lock()
        # A job stays here until its callbacks have run. The thread gets a signal for each.
        self._jobs: collections.deque[_Job] = collections.deque()
        self._signals: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def take(self, collective: Callable[[], object], results: list[Tensor], is_async: bool) -> Work:
        if self._jobs and threading.current_thread() is self._thread:
            return _run_here(collective, results, is_async)
        with self._asking:
            if not self._jobs and (not is_async or self._others_are_there()):
                return _run_here(collective, results, is_async)
            work = Work(results, self._hand_over(collective))
        if not is_async:
            work.wait()
        return work

    def _hand_over(self, collective: Callable[[], object]) -> Outcome:
        if self._thread is None:
            arguments = (self._signals, self._jobs)
            self._thread = threading.Thread(target=_serve, args=arguments, daemon=True)
            self._thread.start()
        self._jobs.append((outcome := Outcome(), collective))
        self._signals.put(True)
        return outcome

    def is_busy(self) -> bool:
        return bool(self._jobs)

    def finish(self) -> None:
        """Waits for what has been asked for, and ends the thread."""
        if self._thread is not None:
            self._signals.put(False)
            self._thread.join()
            self._thread = None
