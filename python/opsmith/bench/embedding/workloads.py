"""The shapes and ids that embedding benchmarks run on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DISTRIBUTIONS = ("uniform", "zipf")


class TableShape(NamedTuple):
    rows: int
    width: int
    bag_length: float
    """A mean, if the workload's lengths vary."""


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class Workload:
    tables: Sequence[TableShape]
    samples: int
    pooled: bool = True
    varied_lengths: bool = False

    @property
    def table_bytes(self) -> int:
        return sum(4 * table.rows * table.width for table in self.tables)

    def output_shape(self, batch: Batch) -> tuple[int, int]:
        if self.pooled:
            return self.samples, sum(table.width for table in self.tables)
        return len(batch.indices), self.tables[0].width

    def ids_by_table(self, batch: Batch) -> Sequence[Tensor]:
        return batch.indices.tensor_split(batch.offsets[self.samples : -1 : self.samples].cpu())

    def batches(self, distribution: str, count: int) -> list[Batch]:
        generator = torch.Generator().manual_seed(DISTRIBUTIONS.index(distribution))
        return [self._batch(distribution, generator) for _ in range(count)]

    def _batch(self, distribution: str, generator: torch.Generator) -> Batch:
        lengths, ids = [], []
        for table in self.tables:
            length = torch.full((self.samples,), float(table.bag_length))
            if self.varied_lengths:
                length *= torch.empty_like(length).exponential_(generator=generator)
            lengths.append(length.round().long())
            count = int(lengths[-1].sum())
            if distribution == "uniform":
                ids.append(torch.randint(table.rows, (count,), generator=generator))
            else:
                cumulative, row_of_rank = _zipf(table.rows)
                draws = torch.rand(count, dtype=torch.float64, generator=generator)
                ids.append(row_of_rank[torch.searchsorted(cumulative, draws)])
        return Batch(torch.cat(ids), torch.cat([torch.tensor([0]), *lengths]).cumsum(0))


@functools.cache
def _zipf(rows: int) -> tuple[Tensor, Tensor]:
    """Zipf(1.05), with the popular rows scattered over the table as hashed ids would be."""
    cumulative = (torch.arange(1, rows + 1, dtype=torch.float64) ** -1.05).cumsum(0)
    scatter = torch.randperm(rows, generator=torch.Generator().manual_seed(rows))
    return cumulative / cumulative[-1], scatter


_SMALL_TABLES = [TableShape(1000 * (i + 1), (8, 16, 32, 48)[i % 4], 0.6) for i in range(12)]

WORKLOADS = {
    "one-hot": Workload([TableShape(500_000, 64, 1)] * 26, 4096),
    "multi-hot": Workload([TableShape(500_000, 128, 20)] * 8, 2048),
    "small": Workload([TableShape(10_000, 16, 2)] * 26, 256),
    "sequence": Workload([TableShape(1_000_000, 64, 100)] * 2, 256, pooled=False),
    # The two large tables take 95% of the ids.
    "skewed": Workload(
        [TableShape(2_000_000, 128, 80), TableShape(1_000_000, 64, 42), *_SMALL_TABLES],
        2048,
        varied_lengths=True,
    ),
    "one-table": Workload([TableShape(2_000_000, 128, 20)], 4096),
}
