"""Ten thousand steps of training."""

import pytest
import torch

import opsmith
from opsmith.bench import harness


@pytest.mark.parametrize("deferred", [False, True])
def test_memory_does_not_grow(deferred):
    optimizer = opsmith.optim.Adam(lr=0.01)
    tables = opsmith.nn.TableBatchedEmbedding(
        {str(t): (2000, 32) for t in range(8)}, optimizer=optimizer, deferred=deferred
    )

    def resident_after(steps):
        for step in range(steps):
            lengths = torch.randint(8, (8 * (64 + step % 193),))
            offsets = torch.ops.opsmith.asynchronous_complete_cumsum(lengths)
            tables(torch.randint(2000, (int(offsets[-1]),)), offsets).square().mean().backward()
            if deferred:
                optimizer.step()
        return harness.reset_peak_memory()

    warm = resident_after(1000)
    growth = resident_after(10_000) - warm
    print(f"{growth >> 10} KiB more")
    assert growth < 2**20
