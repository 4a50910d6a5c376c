"""Runs a process group's collectives one at a time, in the order in which they were asked for.

A collective runs on its caller's thread, since handing it over would cost more than most take. The
exception is an asynchronous one that the other ranks have not reached. Waiting for them could
deadlock, if they are waiting for something that this rank does next, so that one goes to a thread.
"""

import concurrent.futures
import datetime
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, distributed

Outcome = concurrent.futures.Future[None]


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
        """It waits first. A future's callbacks may start collectives, as DDP's hooks do. Only on
        the caller's thread are those sure to come in the same order on all ranks."""
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future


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
        self._jobs: SimpleQueue[tuple[Outcome, Callable[[], object]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Outcome | None = None

    def take(self, collective: Callable[[], object], results: list[Tensor], is_async: bool) -> Work:
        with self._asking:
            if self._last is not None and self._last.done():
                self._last = None
            if is_async and (self._last is not None or not self._others_are_there()):
                return Work(results, self._hand_over(collective))
            if self._last is not None:
                # It gets its place in the queue first, so that it keeps that if the wait is ended.
                work = Work(results, self._hand_over(collective))
                work.wait()
                return work
            try:
                collective()
            except Exception as error:
                if not is_async:
                    raise
                failed = Outcome()
                failed.set_exception(error)
                return Work(results, failed)
            return Work(results)

    def _hand_over(self, collective: Callable[[], object]) -> Outcome:
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
            self._thread.start()
        self._last = Outcome()
        self._jobs.put((self._last, collective))
        return self._last

    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def finish(self) -> None:
        """Waits for what has been asked for, and ends the thread."""
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join()
            self._thread = None


def _serve(jobs: SimpleQueue[tuple[Outcome, Callable[[], object]] | None]) -> None:
    while (job := jobs.get()) is not None:
        _settle(*job)
        # The job holds the collective's tensors.
        del job
