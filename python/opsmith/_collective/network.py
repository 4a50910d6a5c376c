"""Messages between ranks through a process group, none of which waits past a timeout."""

import contextlib
import datetime
import itertools
import threading
import time
import weakref
from collections.abc import Mapping
from queue import SimpleQueue

import torch
from torch import Tensor, distributed

from opsmith._collective import connections

# Apart from the tags of a program's own messages.
_TAG, _UNUSED_TAG = 0x6F7073, 0x6F7074
_TEXT_BYTES = 512
_CALLING, _REFUSING = "c", "r"

_Transfers = list[tuple[int, distributed.Work]]
"""Each with the rank at its other end."""
_Loss = tuple[int, Exception]


def _await_transfers(
    jobs: SimpleQueue[_Transfers | None], outcomes: SimpleQueue[_Loss | None], timeout: float
) -> None:
    """Runs on a thread of its own, because Ctrl-C cannot interrupt a process group's wait."""
    while (transfers := jobs.get()) is not None:
        outcomes.put(_first_loss(transfers, time.monotonic() + timeout))


def _first_loss(transfers: _Transfers, deadline: float) -> _Loss | None:
    while transfers:
        other, work = transfers.pop(0)
        try:
            # A timeout of zero would mean none.
            work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except Exception as error:
            return other, error
    return None


class Network:
    """Attributes:
    rounds: How many times this rank has called `agree` or `refuse`.
    fault: Why it was closed, if it was.
    """

    def __init__(self, group: distributed.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.rounds = 0
        self.fault: str | None = None
        self._group, self._timeout = group, timeout
        self._jobs: SimpleQueue[_Transfers | None] = SimpleQueue()
        self._outcomes: SimpleQueue[_Loss | None] = SimpleQueue()
        self._waiter = threading.Thread(
            target=_await_transfers, args=(self._jobs, self._outcomes, timeout), daemon=True
        )
        self._waiter.start()
        weakref.finalize(self, self._jobs.put, None)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Both are contiguous tensors by rank, and may include this one. Any failure closes it."""
        if self.fault is not None:
            raise RuntimeError(self.fault)
        try:
            loss = self._transfer(sends, receives)
        except BaseException as error:
            self.close(f"rank {self.rank} gave up on {type(error).__name__}")
            raise
        if loss is not None:
            self.close(
                f"rank {loss[0]} has died or given up, or did not arrive within "
                f"{self._timeout:g} seconds ({loss[1]})"
            )
            raise RuntimeError(self.fault)
        if self.rank in receives:
            receives[self.rank].copy_(sends[self.rank])

    def _transfer(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> _Loss | None:
        transfers = []
        for post, tensors in ((self._group.recv, receives), (self._group.send, sends)):
            for other, tensor in tensors.items():
                if other != self.rank and tensor.numel():
                    # One element is contiguous with any stride, but gives its bytes only with 1.
                    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
                    try:
                        transfers.append((other, post([data], other, _TAG)))
                    except RuntimeError as error:
                        return other, error
        self._jobs.put(transfers)
        return self._outcomes.get()

    def close(self, reason: str) -> None:
        """Closes the process group's connections, so that no rank goes on waiting for this one."""
        if self.fault is not None:
            return
        self.fault = f"the communicator is broken: {reason}"
        # Gloo has no call for this, but it closes them all when any wait times out.
        for other in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                never = self._group.recv([torch.empty(1, device="cpu")], other, _UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))
        # A thread that came out of its wait while Python exits would abort the process.
        self._jobs.put(None)
        self._waiter.join(1)

    def keep_from_children(self) -> None:
        """All ranks call this together. Afterwards, a rank's forked child cannot hide its death."""
        own = connections.candidates()
        text = "\n".join(each.ends for each in own)
        longest = max(map(int, self.gather_texts(str(len(text) + 1))))
        texts = self.gather_texts(text, longest)
        del texts[self.rank]
        connections.disown_in_children(own, set("\n".join(texts).splitlines()))

    def gather_texts(self, text: str, room: int = _TEXT_BYTES) -> list[str]:
        encoded = text.encode(errors="replace")[:room].ljust(room, b"\0")
        own = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        texts = [bytearray(room) for _ in range(self.size)]
        self.exchange(
            dict.fromkeys(range(self.size), own),
            {rank: torch.frombuffer(texts[rank], dtype=torch.uint8) for rank in range(self.size)},
        )
        return [each.rstrip(b"\0").decode(errors="replace") for each in texts]

    def agree(self, call: str) -> None:
        """Raises on all ranks unless all describe their call in the same words."""
        self.rounds += 1
        texts = self.gather_texts(_CALLING + call)
        for rank, text in enumerate(texts):
            if text.startswith(_REFUSING):
                raise RuntimeError(f"{call}: rank {rank} could not take part: {text[1:]}")
            if text != texts[0]:
                raise RuntimeError(
                    f"the ranks disagree: rank 0 called {texts[0][1:]}, "
                    f"but rank {rank} called {text[1:]}"
                )

    def agree_on_pairs(self, sizes: list[int], dtype: str) -> None:
        """`agree` for an all-to-all. `sizes` has the bytes that this rank sends to each rank, and
        then those that it expects from each."""
        self.agree("all_to_all")
        room = 21 * len(sizes) + 32
        lists = [
            text.split()
            for text in self.gather_texts(" ".join(map(str, [*sizes, dtype or "nothing"])), room)
        ]
        for source, target in itertools.product(range(self.size), repeat=2):
            sent, expected = lists[source][target], lists[target][self.size + source]
            if sent != expected or (sent != "0" and lists[source][-1] != lists[target][-1]):
                raise RuntimeError(
                    f"all_to_all: the ranks disagree: rank {source} sends {sent} bytes of "
                    f"{lists[source][-1]} to rank {target}, which expects {expected} bytes of "
                    f"{lists[target][-1]}"
                )

    def refuse(self, reason: str) -> None:
        """In place of `agree`."""
        self.rounds += 1
        with contextlib.suppress(RuntimeError):
            self.gather_texts(_REFUSING + reason)
