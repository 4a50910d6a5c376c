"""Tensors that lie in files."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from opsmith._language.weights import Weight

_CHUNK_WEIGHTS = 2**18


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read_rows: Callable[[slice], Tensor]
    """Reads a range of the first axis. A scalar counts as one row."""

    @classmethod
    def at(
        cls, path: Path, offset: int, name: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> "Stored":
        """A contiguous tensor at an offset in a file."""
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        count = shape[0] if shape else 1
        if (end := offset + count * row_bytes) > (size := path.stat().st_size):
            raise ValueError(
                f"{path.name} is truncated: it has {size} bytes, and {name} ends at byte {end}"
            )

        def read_rows(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(count)
            data = torch.empty((stop - start) * row_bytes, dtype=torch.uint8, device="cpu")
            # The pages of a mapping would count towards the process's resident memory.
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                if file.readinto(data.numpy().data) != len(data):
                    raise ValueError(f"{path} has been truncated within {name} since it was opened")
            return data.view(dtype).view(stop - start, *shape[1:])

        return cls(name, dtype, shape, read_rows)

    def read(self) -> Tensor:
        return self.read_rows(slice(None)).reshape(self.shape)

    def equals(self, other: "Stored") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        chunks = row_chunks(math.prod(self.shape[:1]), math.prod(self.shape[1:]))
        return all(torch.equal(self.read_rows(rows), other.read_rows(rows)) for rows in chunks)

    def require(self, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
        if self.dtype not in dtypes or self.shape != shape:
            raise ValueError(
                f"{self.name} must be {' or '.join(map(str, dtypes))} of shape {list(shape)}, "
                f"got {self.dtype} of shape {list(self.shape)}"
            )

    def as_weight(self) -> Weight:
        return Weight(self.shape, self.dtype, lambda: [self.read()])


def row_chunks(rows: int, columns: int) -> Iterator[slice]:
    """Ranges of rows that are small enough for their temporaries to stay in the cache."""
    step = max(_CHUNK_WEIGHTS // max(columns, 1), 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
