"""`DynamicEmbedding` as plain dictionaries of rows, in float64, with Adagrad."""

import collections
import functools

import torch

from opsmith import optim
from opsmith.nn import DynamicEmbedding
from support.bags import plain_lookup, random_bags

WIDTHS = {"user": 4, "film": 4}
RATE, EPS, SEED = 0.3, 0.1, 7


def build(pooling="sum", **options):
    return DynamicEmbedding(WIDTHS, pooling, optim.Adagrad(RATE, EPS), **{"seed": SEED, **options})


def raw_batch(seed, samples=5, ids=12, features=2):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        numbers, offsets = random_bags([ids] * features, samples, longest=2)
    # The product wraps round, and so gives ids of both signs. Two of them are 0 and -1.
    return torch.where(numbers == 1, -1, numbers * 0x5851F42D4C957F2D), offsets


def rows_by_id(state, prefix="", field="weight"):
    """From a state_dict, or several that were merged."""
    found = {name: {} for name in WIDTHS}
    for name, rows in found.items():
        for key in (key for key in state if key.startswith(f"{prefix}{name}.ids")):
            rows.update(
                zip(state[key].tolist(), state[key.replace(".ids", f".{field}")], strict=True)
            )
    return found


@functools.cache
def first_value(table, id):
    """From a module that has no other table, and sees no other id."""
    module = DynamicEmbedding({table: WIDTHS[table]}, seed=SEED)
    return module(torch.tensor([id]), torch.arange(2))[0].detach().double()


class Row:
    def __init__(self, weight, number, score):
        self.weight, self.squares = weight.clone().requires_grad_(), 0
        self.number, self.score, self.step = number, score, None


class Table:
    def __init__(self, name, max_rows=None, min_count=1, eviction="lru", expire_after=None):
        self.name, self.min_count, self.counts_uses = name, min_count, eviction == "lfu"
        self.max_rows, self.expire_after = max_rows or 2**31, expire_after or 2**31
        self.rows, self.counts, self.free, self.totals = {}, collections.Counter(), [], [0, 0, 0]
        self.held, self.lookups, self.uses = set(), 0, 0

    def admit(self, ids, step):
        self.lookups += 1
        self.held.update(ids)
        self.counts.update(id for id in ids if id not in self.rows)
        for row in filter(None, map(self.rows.get, ids)):
            row.score, row.step = (
                min(row.score + 1, 255) if self.counts_uses else self.lookups,
                step,
            )
        new = [id for id in dict.fromkeys(ids) if self.counts[id] >= self.min_count]
        for id, row in self._unheld(lambda row: (row.step, row.number)):
            if step - row.step > self.expire_after:
                self._drop(id, 2)
        for id, _ in self._unheld(lambda row: (row.score, row.step, row.number)):
            if len(self.rows) + len(new) > self.max_rows:
                self._drop(id, 1)
        for id in new:
            count, number = self.counts.pop(id), self.free.pop() if self.free else len(self.rows)
            self.rows[id] = Row(
                first_value(self.name, id), number, count if self.counts_uses else self.lookups
            )
            self.rows[id].step = step
            self.totals[0] += 1
        self.uses += len(ids)
        if self.counts_uses and self.uses >= 10 * self.max_rows:
            self.uses = 0
            for row in self.rows.values():
                row.score //= 2

    def _unheld(self, order):
        return sorted(
            (p for p in self.rows.items() if p[0] not in self.held), key=lambda p: order(p[1])
        )

    def _drop(self, id, reason):
        self.free.append(self.rows.pop(id).number)
        self.totals[reason] += 1


class Dictionaries:
    def __init__(self, pooling="sum", features=tuple(WIDTHS), **limits):
        self.tables = {name: Table(name, **limits) for name in WIDTHS}
        self.pooling, self.features, self.steps = pooling, features, 0

    def __call__(self, ids, offsets, scales=None, training=True):
        starts = offsets[:: max((len(offsets) - 1) // len(self.features), 1)].tolist()
        names = [
            n
            for n, a, b in zip(self.features, starts, starts[1:], strict=False)
            for _ in range(a, b)
        ]
        pairs = list(zip(names, ids.tolist(), strict=True))
        for name, table in self.tables.items() if training else ():
            table.admit([id for own, id in pairs if own == name], self.steps)
        zero = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        rows = [getattr(self.tables[name].rows.get(id), "weight", zero) for name, id in pairs]
        table, positions = torch.stack([*rows, zero]), torch.arange(len(ids))
        return plain_lookup(
            [table] * len(self.features), positions, offsets, self.pooling, scales
        ).float()

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for table in self.tables.values():
            table.held.clear()
            for row in (row for row in table.rows.values() if row.weight.grad is not None):
                row.squares = row.squares + row.weight.grad**2
                row.weight -= RATE * row.weight.grad / (row.squares.sqrt() + EPS)
                row.weight.grad = None

    def parameters(self):
        return [row.weight for table in self.tables.values() for row in table.rows.values()]

    def rows(self):
        return {
            name: {id: row.weight.detach().float() for id, row in table.rows.items()}
            for name, table in self.tables.items()
        }

    def statistics(self):
        return {n: (len(t.rows), *t.totals, len(t.counts)) for n, t in self.tables.items()}
