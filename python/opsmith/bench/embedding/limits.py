"""What memory allows: the bytes that a step must move, and how fast random rows arrive."""

import torch
from torch import Tensor

from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.embedding.trainers import STATE_PER_WEIGHT
from opsmith.bench.embedding.workloads import Batch, Workload


def step_bytes(workload: Workload, batch: Batch, optimizer: str) -> int:
    """Forward reads each distinct row, and backward reads and writes it and its state. The output
    is written, and its gradient read."""
    passes = 3 + 2 * STATE_PER_WEIGHT[optimizer]
    tables = zip(workload.tables, workload.ids_by_table(batch), strict=True)
    rows = sum(len(ids.unique()) * table.width for table, ids in tables)
    samples, width = workload.output_shape(batch)
    return 4 * (passes * rows + 2 * samples * width)


def random_row_bandwidth(tables: list[Tensor], ids_per_table: int, seconds: float) -> list[float]:
    """Bytes a second at which a loop that does nothing else reads random rows of these tables:
    on all threads, and on one."""
    generator = torch.Generator().manual_seed(0)
    rounds = [
        [torch.randint(len(table), (ids_per_table,), generator=generator) for table in tables]
        for _ in range(8)
    ]

    def read(number: int) -> None:
        for table, ids in zip(tables, rounds[number % len(rounds)], strict=True):
            ops._probe_rows(table, ids)

    total = sum(ids_per_table * table[0].nbytes for table in tables)
    return [
        total / time
        for time in harness.median_seconds([read, read], seconds, harness.ALL_AND_ONE_THREAD)
    ]
