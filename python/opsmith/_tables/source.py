"""One table of a trained model, and how its module looks it up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from opsmith._ops.serving import bytes_per_row

Ids = Tensor | range
"""They ascend. A range spares a table that has all its rows a list of them."""

_CHUNK_BYTES = 4 << 20


def tensor_of(ids: Ids) -> Tensor:
    return torch.arange(ids.start, ids.stop, device="cpu") if isinstance(ids, range) else ids


def chunks_of(ids: Ids, width: int) -> Iterator[Ids]:
    """Each names a few megabytes of floats, which is all of a table that is copied at once."""
    step = max(_CHUNK_BYTES // (4 * width), 1)
    return (ids[first : first + step] for first in range(0, len(ids), step))


@dataclass
class Shard:
    """The part of a table that this process holds, or one of several such parts."""

    ids: Ids
    width: int
    read: Callable[[Ids], Tensor]
    """The rows of some of those ids, on the CPU: floats, or bytes if the table has codes."""
    first_column: int = 0
    is_tensor: bool = False
    """Whether reading all of it copies nothing."""

    @classmethod
    def of(
        cls, rows: Tensor, first_row: int = 0, first_column: int = 0, width: int | None = None
    ) -> "Shard":
        if rows.is_meta:
            raise ValueError("it is on the meta device, so it has no values")

        def read(ids: Ids) -> Tensor:
            if isinstance(ids, range):
                chosen = rows.detach()[ids.start - first_row : ids.stop - first_row].cpu()
            else:
                chosen = rows.detach().index_select(0, (ids - first_row).to(rows.device)).cpu()
            return chosen.float() if chosen.dtype == torch.float64 else chosen

        ids = range(first_row, first_row + len(rows))
        return cls(ids, width or rows.size(1), read, first_column, rows.is_cpu)


@dataclass(eq=False)
class Source:
    name: str
    width: int
    id_count: int | None
    """None if any int64 is an id."""
    own_type: str
    """The row type that loses nothing."""
    shards: Callable[[], Sequence[Shard]]
    keyed: bool = False
    """Whether only some ids have rows."""
    weight: Tensor | None = None
    """The parameter that it is, by which tied tables are recognised."""
    group: Any = None
    """The process group whose ranks share it, if it is sharded."""

    @property
    def has_codes(self) -> bool:
        return not self.own_type.startswith("float")

    @classmethod
    def of_weight(cls, name: str, weight: Tensor) -> "Source":
        rows, width = weight.shape
        own_type = float_type_of(weight.dtype)
        return cls(name, width, rows, own_type, lambda: [Shard.of(weight)], weight=weight)


def float_type_of(dtype: torch.dtype) -> str:
    return "float16" if dtype == torch.float16 else "float32"


def as_rows(encoded: Tensor, row_type: str, width: int) -> Tensor:
    """Encoded rows without their padding. Those that hold plain floats are read as such."""
    rows = encoded[:, : bytes_per_row(row_type, width)]
    if not row_type.startswith("float"):
        return rows
    dtype: torch.dtype = getattr(torch, row_type)
    is_aligned = rows.stride(0) % dtype.itemsize == rows.storage_offset() % dtype.itemsize == 0
    return (rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)).view(dtype)


@dataclass
class Feature:
    table: Source
    pooling: str
    padding_id: int | None = None
    key: str = ""
    """In a TorchRec collection, the key that it reads."""
    label: str = ""
    """And the name of its result."""


@dataclass
class Lookups:
    """What a module of tables does with a batch. The features are in the order of its output."""

    kind: Literal["batched", "bags", "sequences"]
    """One of opsmith's modules, or a TorchRec collection that pools or that does not."""
    features: list[Feature]
    tables: list[Source]
    bounds_check: str = "fatal"
    has_pruned_id: bool = False
    """Whether id -1 stands for no row."""
    output_dtype: torch.dtype = torch.float32
    is_weighted: bool = False
    gives_ids: bool = False
    """Whether a collection that does not pool returns its ids as the results' weights."""
    holders: Sequence[str] = ()
    """The children whose parameters are the tables, which a model may also read by themselves."""
