"""Messages between ranks through a process group, none of which waits past a timeout."""

import contextlib
import datetime
import time
from collections.abc import Mapping

import torch
from torch import Tensor, distributed

# Apart from the tags of a program's own messages.
_TAG = 0x6F7073
_TEXT_BYTES = 512
_CALLING, _REFUSING = "c", "r"


class Network:
    def __init__(self, group: distributed.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group, self._timeout = group, timeout
        self._fault: str | None = None

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Both are contiguous tensors by rank, and may include this one."""
        if self._fault is not None:
            raise RuntimeError(self._fault)
        deadline, other = time.monotonic() + self._timeout, self.rank
        pending = []
        try:
            for post, tensors in ((self._group.recv, receives), (self._group.send, sends)):
                for other, tensor in tensors.items():
                    if other != self.rank and tensor.numel():
                        pending.append((other, post([tensor.view(torch.uint8)], other, _TAG)))
            while pending:
                other, work = pending.pop(0)
                # A timeout of zero would mean none.
                work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            self._fault = (
                f"the communicator is broken: rank {other} has died, or did not arrive within "
                f"{self._timeout:g} seconds ({error})"
            )
            raise RuntimeError(self._fault) from None
        if self.rank in receives:
            receives[self.rank].copy_(sends[self.rank])

    def gather_texts(self, text: str) -> list[str]:
        encoded = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        own = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        texts = [bytearray(_TEXT_BYTES) for _ in range(self.size)]
        self.exchange(
            dict.fromkeys(range(self.size), own),
            {rank: torch.frombuffer(texts[rank], dtype=torch.uint8) for rank in range(self.size)},
        )
        return [each.rstrip(b"\0").decode(errors="replace") for each in texts]

    def agree(self, call: str) -> None:
        """Raises on all ranks unless all describe their call in the same words."""
        texts = self.gather_texts(_CALLING + call)
        for rank, text in enumerate(texts):
            if text.startswith(_REFUSING):
                raise RuntimeError(f"{call}: rank {rank} could not take part: {text[1:]}")
            if text != texts[0]:
                raise RuntimeError(
                    f"the ranks disagree: rank 0 called {texts[0][1:]}, "
                    f"but rank {rank} called {text[1:]}"
                )

    def refuse(self, reason: str) -> None:
        """In place of `agree`."""
        with contextlib.suppress(RuntimeError):
            self.gather_texts(_REFUSING + reason)
