"""Ten thousand steps of training."""

import gc

import pytest
import torch

import opsmith
from opsmith.bench import harness
from support.heap import heap_bytes


@pytest.mark.parametrize("deferred", [False, True])
def test_memory_does_not_grow(deferred):
    optimizer = opsmith.optim.Adam(lr=0.01)
    tables = opsmith.nn.TableBatchedEmbedding(
        {str(t): (2000, 32) for t in range(8)}, optimizer=optimizer, deferred=deferred
    )

    def memory_after(steps):
        for step in range(steps):
            lengths = torch.randint(8, (8 * (64 + step % 193),))
            offsets = torch.ops.opsmith.asynchronous_complete_cumsum(lengths)
            tables(torch.randint(2000, (int(offsets[-1]),)), offsets).square().mean().backward()
            if deferred:
                optimizer.step()
        gc.collect()
        return torch.tensor([heap_bytes(), harness.reset_peak_memory()])

    warm = memory_after(1000)
    heap, resident = (memory_after(10_000) - warm).tolist()
    print(f"{heap} more bytes in use, and {resident} more resident")
    assert heap < 10_000 * 16
    assert resident < 4 << 20
