"""A communicator, as the core's language models take one."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsmith._collective import signals
from opsmith._collective.communicator import Communicator
from opsmith._language.callbacks import Callback, raising_from_callbacks


class Ranks:
    """It must live as long as the model. Without a communicator, it stands for one rank alone."""

    def __init__(self, communicator: Communicator | None) -> None:
        if not isinstance(communicator, Communicator | None):
            raise TypeError(f"communicator must be an opsmith.Communicator, got {communicator!r}")
        self._communicator = communicator
        self.arguments: tuple[Tensor | None, list[int]] = (None, [])
        if communicator is None:
            return

        def sum_across_hosts(_: int, data: Any) -> Tensor:
            return communicator.all_reduce(data)

        self._sum = Callback(sum_across_hosts)
        across = [communicator.rank, communicator.size, self._sum.number]
        self.arguments = communicator._handle, across if len(communicator.hosts) > 1 else []

    def call(self, operator: Callable[..., Any], *arguments: Any) -> Any:
        """For an operator that may wait for the other ranks."""
        try:
            with raising_from_callbacks():
                return operator(*arguments)
        except RuntimeError:
            signals.raise_caught()
            raise

    def require_same(self, what: str, value: object) -> None:
        """For what the core never sees. It compares the rest of a request itself."""
        if self._communicator is None:
            return
        with torch.device("cpu"):
            digests = self._communicator.all_gather(
                torch.tensor([zlib.crc32(ascii(value).encode())])
            )
        if len(set(digests.tolist())) > 1:
            raise RuntimeError(f"generate: all ranks must give the same {what}")

    def first_of(self, number: Tensor) -> int:
        """The value that rank 0 has."""
        if self._communicator is None:
            return int(number)
        with torch.device("cpu"):
            return int(self._communicator.all_gather(number.view(1))[0])
