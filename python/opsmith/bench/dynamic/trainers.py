"""Training steps on raw ids, and the batches that they take."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import opsmith
from opsmith.bench import harness
from opsmith.bench.embedding.contest import Contest
from opsmith.bench.embedding.trainers import EPS, LEARNING_RATE, Opsmith
from opsmith.bench.embedding.workloads import Batch, Workload

_SPREAD = 0x5851F42D4C957F2D
EVICTION_INTERVAL = 10
_IDS_PER_TURN = 1_000_000


def raw_ids(numbers: Tensor) -> Tensor:
    """Distinct ids that look like hashes. They are not negative, as MCH needs."""
    return numbers * _SPREAD & (2**63 - 1)


class Dynamic:
    """Its tables are full: each has an id for every row of the workload's."""

    def __init__(
        self, workload: Workload, eviction: Any, ids_of: Callable[[Tensor], Tensor] = raw_ids
    ) -> None:
        self.workload, self.ids_of = workload, ids_of
        self.module = opsmith.nn.DynamicEmbedding(
            {str(t): table.width for t, table in enumerate(workload.tables)},
            "sum" if workload.pooled else "none",
            opsmith.optim.RowwiseAdagrad(LEARNING_RATE, EPS),
            {str(t): table.rows for t, table in enumerate(workload.tables)},
            eviction=eviction,
            seed=0,
        )
        for number, table in enumerate(workload.tables):
            # A table in use has its rows in no order of age.
            for numbers in torch.randperm(table.rows).split(table.rows // 64):
                self._look_up(number, numbers, torch.tensor([0, len(numbers)]))

    def _look_up(self, table: int, numbers: Tensor, offsets: Tensor) -> Tensor:
        sizes = [(len(offsets) - 1) * (t == table) for t in range(len(self.workload.tables))]
        with torch.no_grad():
            rows: Tensor = self.module(self.ids_of(numbers), offsets, batch_sizes=sizes)
        return rows

    def rows(self, table: int, numbers: Tensor) -> Tensor:
        return self._look_up(table, numbers, torch.arange(len(numbers) + 1)).view(len(numbers), -1)

    def step(self, batch: Batch, gradient: Tensor) -> Tensor:
        out: Tensor = self.module(*batch)
        out.backward(gradient)
        return out

    def require_agreement(self, fixed: Opsmith, batch: Batch, gradient: Tensor) -> None:
        """Gives the fixed tables these rows, and compares one step of each."""
        touched = list(enumerate(self.workload.ids_by_table(batch)))
        for table, numbers in touched:
            fixed.weights[table][numbers] = self.rows(table, numbers)
        out = self.step(batch._replace(indices=self.ids_of(batch.indices)), gradient)
        harness.require_same("the fixed tables' output", out, fixed.step(batch, gradient))
        for table, numbers in touched:
            theirs = fixed.weights[table][numbers]
            harness.require_same("their update", self.rows(table, numbers), theirs, 1e-6)


class Collisions:
    """TorchRec's own tables behind its MCH, which admits and evicts at intervals."""

    def __init__(self, workload: Workload) -> None:
        import torchrec
        from torchrec.modules import mc_embedding_modules, mc_modules

        self._workload, self._batch_type = workload, torchrec.KeyedJaggedTensor
        self._names = [f"table_{t}" for t in range(len(workload.tables))]
        config = torchrec.EmbeddingBagConfig if workload.pooled else torchrec.EmbeddingConfig
        configs = [
            config(table.rows, table.width, name, feature_names=[name])
            for name, table in zip(self._names, workload.tables, strict=True)
        ]
        remappers = {
            c.name: mc_modules.MCHManagedCollisionModule(
                c.num_embeddings,
                torch.device("cpu"),
                mc_modules.LRU_EvictionPolicy(),
                EVICTION_INTERVAL,
            )
            for c in configs
        }
        for remapper in remappers.values():
            known = remapper._mch_sorted_raw_ids[:-1]  # The last slot is for ids without one.
            known.copy_(raw_ids(torch.arange(len(known))).sort().values)
        kind = torchrec.EmbeddingBagCollection if workload.pooled else torchrec.EmbeddingCollection
        self._module = mc_embedding_modules.BaseManagedCollisionEmbeddingCollection(
            tables := kind(configs), mc_modules.ManagedCollisionCollection(remappers, configs)
        )
        for table in tables.modules():
            table.sparse = True
        self._optimizer = torch.optim.SGD(tables.parameters(), LEARNING_RATE)

    def step(self, batch: Batch, gradient: Tensor) -> Tensor:
        features = self._batch_type(self._names, batch.indices, offsets=batch.offsets)
        result = self._module(features)[0]
        out: Tensor = (
            result.values()
            if self._workload.pooled
            else torch.cat([result[name].values() for name in self._names])
        )
        out.backward(gradient)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return out


class Stream:
    """A contest's batches as raw ids. A share of their positions gets new ids in each turn."""

    def __init__(self, dynamic: Dynamic, contest: Contest, distribution: str, share: float) -> None:
        self._module, self._gradients, self._ids = dynamic.module, contest.gradients, 0
        batches = contest.batches[distribution]
        if share:  # A batch that came round again within a turn would have nothing new.
            batches = batches * (1 + _IDS_PER_TURN // sum(len(b.indices) for b in batches))
        self._batches = [b._replace(indices=dynamic.ids_of(b.indices)) for b in batches]
        self._new = [(torch.rand(len(b.indices)) < share).nonzero()[:, 0] for b in self._batches]
        self._used = set(range(len(self._batches)))
        for _ in range(2):
            with self.turn():
                for number in range(len(self._batches)):
                    self.call(dynamic)(number)
        self._ids, self._admitted_before = 0, self._admissions()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        for number in self._used:
            places = self._new[number]
            self._batches[number].indices[places] = torch.randint(2**62, places.shape)
        self._used.clear()
        yield

    def call(self, trainer: Dynamic | Collisions) -> harness.Call:
        def step(number: int) -> None:
            batch = self._batches[number % len(self._batches)]
            self._used.add(number % len(self._batches))
            self._ids += len(batch.indices)
            trainer.step(batch, self._gradients[number % len(self._gradients)])

        return step

    def percent_admitted(self) -> float:
        return 100 * (self._admissions() - self._admitted_before) / self._ids

    def _admissions(self) -> int:
        return sum(table.admissions for table in self._module.statistics().values())
