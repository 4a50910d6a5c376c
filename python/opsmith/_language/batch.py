"""The core's generator, shared by all the calls and threads that use one model."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opsmith._language.ranks import Ranks
from opsmith._language.text import Spelling
from opsmith._ops.library import ops

_NOT_YET, _STOP_TOKEN, _LENGTH, _NOT_FINITE = range(4)
"""As the core's `Finish`."""


@dataclass
class Answer:
    """One sample of a request."""

    spelling: Spelling | None
    ids: deque[int] = field(default_factory=deque)
    texts: deque[str] = field(default_factory=deque)
    is_done: bool = False
    failure: str | None = None

    def add(self, token: int, finish: int) -> None:
        self.is_done = finish != _NOT_YET
        if finish == _NOT_FINITE:
            self.failure = (
                "the model's logits have a NaN or an infinity. Its weights may have one, or its "
                "keys and values may be too large for a float16 cache"
            )
            return
        self.ids.append(token)
        if self.spelling is not None:
            self.texts.append(self.spelling.add([token] * (finish != _STOP_TOKEN), self.is_done))
            self.is_done |= self.spelling.stopped


class Batch:
    """Whichever caller needs a token takes the next step, and hands the others theirs."""

    def __init__(self, generator: Tensor, ranks: Ranks) -> None:
        self._generator, self._ranks = generator, ranks
        self._answers: dict[int, Sequence[Answer]] = {}
        self._ended: deque[int] = deque()
        # Unlike a plain lock, these know their owner.
        self._lock = threading.RLock()
        self._queue = threading.RLock()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A thread that has just stepped would take the lock again before any other woke up. So
        the next in line holds `_queue` while it waits."""
        try:
            with self._queue:
                self._lock.acquire()
            while self._ended:
                ops._cancel_request(self._generator, self._ended[0], None)
                self._ended.popleft()
            yield
        finally:
            # Ctrl-C may come just before the lock is taken, or just after.
            with contextlib.suppress(RuntimeError):
                self._lock.release()

    @contextlib.contextmanager
    def running(self, requests: Sequence[tuple[Sequence[Any], Sequence[Answer]]]) -> Iterator[None]:
        """Each request is the arguments of `_add_request`, and where its tokens go. Whatever is
        left of them at the end is cancelled, before the next step."""
        numbers = []
        try:
            with self._turn():
                for arguments, answers in requests:
                    numbers.append(self._ranks.call(ops._add_request, self._generator, *arguments))
                    self._answers[numbers[-1]] = answers
            yield
        finally:
            # The garbage collector may close a stream anywhere, such as inside a step or a trace,
            # so no operator is called here.
            self._ended.extend(numbers)
            for number in numbers:
                self._answers.pop(number, None)

    def advance(self, answer: Answer) -> bool:
        """Takes a step, unless another caller has finished the answer. Says if it is done."""
        with self._turn():
            if not answer.is_done:
                self._step()
            if answer.failure is not None:
                raise RuntimeError(f"generate: {answer.failure}")
            return answer.is_done

    def _step(self) -> None:
        try:
            fields = self._ranks.call(ops._step_generator, self._generator)
            for first in range(0, len(fields), 4):
                self._hand_over(*fields[first : first + 4])
        except BaseException as error:
            # Tokens may have been lost, so no answer can go on.
            for answer in (
                a for each in list(self._answers.values()) for a in each if not a.is_done
            ):
                answer.is_done, answer.failure = True, f"a step that it shared ended with {error!r}"
            raise

    def _hand_over(self, request: int, sample: int, token: int, finish: int) -> None:
        answers = self._answers.get(request)
        if answers is not None and not answers[sample].is_done:
            answers[sample].add(token, finish)
        if answers is None or answers[sample].is_done:
            ops._cancel_request(self._generator, request, None if answers is None else sample)

    def statistics(self) -> list[int]:
        with self._turn():
            numbers: list[int] = ops._generator_statistics(self._generator)
        return numbers
