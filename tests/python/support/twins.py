"""One small model twice: on fused tables, and on `nn.EmbeddingBag` with `torch.optim`."""

import torch
from torch import nn
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import random_bags

SHAPES = {"user": (9, 4), "film": (7, 3)}
RATE, EPS = 0.3, 0.1


class PlainTables(nn.ModuleDict):
    """Called as `TableBatchedEmbedding` is."""

    @property
    def weights(self):
        return {name: bag.weight for name, bag in self.items()}

    def forward(self, indices, offsets, scales=None):
        samples, pooled = (len(offsets) - 1) // len(self), []
        for number, bag in enumerate(self.values()):
            own = offsets[number * samples : (number + 1) * samples + 1]
            ids = slice(own[0], own[-1])
            pooled.append(
                bag(indices[ids], own[:-1] - own[0], None if scales is None else scales[ids])
            )
        return torch.cat(pooled, dim=1)


class Model(nn.Module):
    """Its `optimizer` is Adagrad on the tables, which shows if a gradient comes in two steps."""

    def __init__(self, kind, seed=0, **options):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            bags = PlainTables({n: nn.EmbeddingBag(*s, mode="sum") for n, s in SHAPES.items()})
            self.head = nn.Linear(7, 3)
        self.kind = kind
        if kind == "plain":
            self.tables = bags
            self.optimizer = torch.optim.Adagrad(bags.parameters(), RATE, eps=EPS)
        else:
            self.optimizer = optim.Adagrad(RATE, EPS, **options)
            self.tables = TableBatchedEmbedding.from_embedding_bags(
                bags, self.optimizer, deferred=kind == "deferred"
            )

    def forward(self, *batch):
        return self.head(self.tables(*batch)).tanh()

    def step(self):
        """What a training loop does for the tables after `backward()`."""
        if self.kind != "fused":
            self.optimizer.step()
            self.optimizer.zero_grad()

    def rows(self):
        return {name: weight.detach().clone() for name, weight in self.tables.weights.items()}


def batch(seed, samples=5):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return random_bags([rows for rows, _ in SHAPES.values()], samples)


def assert_trains_alike(kind, loop):
    """`loop(model)` trains, and may return more to compare."""
    ours, plain = Model(kind), Model("plain")
    assert_close(loop(ours), loop(plain))
    assert_close(ours.rows(), plain.rows())
    assert_close(ours.head.weight.grad, plain.head.weight.grad)
    assert any(
        not torch.equal(a, b)
        for a, b in zip(*(m.rows().values() for m in (ours, Model("plain"))), strict=True)
    )
