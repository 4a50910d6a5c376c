"""Timing two trainers against each other on one workload."""

import contextlib
from collections.abc import Sequence

import torch

from opsmith.bench import harness
from opsmith.bench.embedding.trainers import Trainer
from opsmith.bench.embedding.workloads import DISTRIBUTIONS, Workload

# Between two uses of a batch, the large workloads touch several hundred megabytes.
_BATCHES = 31
_GRADIENTS = 3


class Contest:
    def __init__(self, workload: Workload, seconds: float) -> None:
        self.workload = workload
        self.seconds = seconds
        self.batches = {name: workload.batches(name, _BATCHES) for name in DISTRIBUTIONS}
        shape = workload.output_shape(self.batches["uniform"][0])
        generator = torch.Generator().manual_seed(0)
        self.gradients = [0.01 * torch.randn(shape, generator=generator) for _ in range(_GRADIENTS)]

    def require_agreement(
        self,
        ours: Trainer,
        peer: Trainer,
        tolerance: float = 1e-4,
        our_condition: harness.Condition = contextlib.nullcontext,
    ) -> None:
        """Gives two untrained trainers the same weights, and compares one step of each."""
        with torch.no_grad():
            for target, source in zip(peer.weights, ours.weights, strict=True):
                target.copy_(source)
        batch = self.batches["zipf"][0]
        with our_condition():
            out = ours.step(batch, self.gradients[0])
        expected = peer.step(batch, self.gradients[0])
        harness.require_same(f"{peer.name}'s output", out, expected, tolerance)
        touched = self.workload.ids_by_table(batch)
        for ids, mine, theirs in zip(touched, ours.weights, peer.weights, strict=True):
            harness.require_same(f"{peer.name}'s update", mine[ids], theirs[ids].float(), tolerance)

    def call(self, trainer: Trainer, distribution: str) -> harness.Call:
        batches = self.batches[distribution]
        return lambda n: trainer.step(batches[n % _BATCHES], self.gradients[n % _GRADIENTS])

    def race(
        self, trainers: Sequence[Trainer], conditions: Sequence[harness.Condition] = ()
    ) -> dict[str, list[float]]:
        """Each trainer's step time in milliseconds, by id distribution."""
        times = {}
        for distribution in DISTRIBUTIONS:
            calls = [self.call(trainer, distribution) for trainer in trainers]
            seconds = harness.median_seconds(calls, self.seconds, conditions)
            times[distribution] = [1e3 * each for each in seconds]
        return times
