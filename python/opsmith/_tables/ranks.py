"""Lets the first rank of a group call methods on all of them, and tells all how that ended.

Everything that can go wrong then goes wrong on one rank, so no other is left waiting for it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

Result = TypeVar("Result")


class Ranks:
    """`own` is the object whose methods are called on this rank. No group stands for one rank."""

    def __init__(self, group: Any, own: object) -> None:
        self._group, self._own = group, own
        self.size = 1 if group is None else distributed.get_world_size(group)

    def led_by(self, work: Callable[[], Result]) -> Result:
        """All ranks call this. The first does the work, and each gets its result or its error."""
        if self.size > 1 and distributed.get_rank(self._group) > 0:
            served: Result = self._serve()
            return served
        try:
            result = work()
        except BaseException as error:
            self._end((None, _portable(error, 0)))
            raise
        self._end((result, None))
        return result

    def ask(self, rank: int, method: str, *arguments: Any) -> Any:
        if rank == 0:
            return getattr(self._own, method)(*arguments)
        self._send((method, arguments), rank)
        return _outcome(*self._receive(rank))

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The ranks work at the same time."""
        for rank in range(1, self.size):
            self._send((method, arguments), rank)
        try:
            own = self.ask(0, method, *arguments)
        finally:
            others = [self._receive(rank) for rank in range(1, self.size)]
        return [own, *(_outcome(*each) for each in others)]

    def _serve(self) -> Any:
        while True:
            method, arguments = self._receive(0)
            if method is None:
                return _outcome(*arguments)
            answer: tuple[Any, Exception | None]
            try:
                answer = getattr(self._own, method)(*arguments), None
            except Exception as error:  # The first rank reports it to all.
                answer = None, _portable(error, distributed.get_rank(self._group))
            self._send(answer, 0)

    def _end(self, outcome: tuple[Any, Any]) -> None:
        for rank in range(1, self.size):
            self._send((None, outcome), rank)

    def _send(self, message: Any, rank: int) -> None:
        distributed.send_object_list([message], group=self._group, group_dst=rank)

    def _receive(self, rank: int) -> Any:
        box: list[Any] = [None]
        distributed.recv_object_list(box, group=self._group, group_src=rank)
        return box[0]


def _portable(error: BaseException, rank: int) -> Exception:
    """Not every exception can be pickled."""
    kind = next((k for k in (ValueError, TypeError) if isinstance(error, k)), RuntimeError)
    text = str(error) or type(error).__name__
    return kind(text if " (on rank " in text else f"{text} (on rank {rank})")


def _outcome(result: Any, error: Exception | None) -> Any:
    if error is not None:
        raise error
    return result
