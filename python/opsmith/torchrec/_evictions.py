"""Starts a row afresh when TorchRec's managed collisions give it to another id.

TorchRec does that only in a sharded model. In any other, the new id inherits the old one's row.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._torch_private import breaks_the_graph
from opsmith._training.gradient import RowGradients, sum_rows
from opsmith.nn import TableBatchedEmbedding, _batched


class EvictableTables(TableBatchedEmbedding):
    """Its rows can change hands between a lookup and its step. The old id's gradient is then
    dropped, by turning the row into -1 wherever a graph has saved it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, bounds_check="warning", **options)
        self._unfinished: list[tuple[Callable[[], Tensor | None], list[int]]] = []
        """The rows of each lookup whose graph may be alive, and where its features' begin."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unfinished": []}

    @breaks_the_graph
    def forward(self, indices: Tensor, offsets: Tensor, *rest: Any, **options: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(indices, offsets, *rest, **options)
        rows, features = indices.clone(), len(self.features)
        out = super().forward(rows, offsets, *rest, **options)
        sizes = _batched.flat_batch_sizes(options.get("batch_sizes"), features)
        bags = sizes or [(len(offsets) - 1) // features] * features
        first_bags = list(itertools.accumulate(bags, initial=0))[:: len(bags) // features]
        starts = offsets[first_bags].tolist()
        self._unfinished = [each for each in self._unfinished if each[0]() is not None]
        self._unfinished.append((weakref.ref(rows), starts))
        return out

    def start_afresh(self, name: str, evicted: Tensor, draw: Callable[[Tensor], Any]) -> None:
        table: Any = self._modules[name]
        draw(fresh := table.weight.new_zeros((len(evicted), table.weight.size(1))))
        table.weight[evicted] = fresh
        for state in table.buffers():
            state[evicted] = 0
        for saved, starts in self._unfinished:
            if (rows := saved()) is None:
                continue
            for feature in (f for f, own in enumerate(self.features) if own == name):
                # Through `data`, since autograd would take the change for a mistake.
                own = rows.data[starts[feature] : starts[feature + 1]]
                own[torch.isin(own, evicted)] = -1
        if (pending := self._trainer.pending) is not None:
            parts, weights = pending.parts(), self._trainer.weights
            number = list(self._modules).index(name)
            parts[:] = [_without(sum_rows(parts, weights), weights, number, evicted).part()]


def _without(
    summed: RowGradients, weights: Sequence[Tensor], table: int, evicted: Tensor
) -> RowGradients:
    counts, rows = list(summed.counts), list(summed.rows.split(list(summed.counts)))
    values = list(
        summed.values.split([n * w.size(1) for n, w in zip(counts, weights, strict=True)])
    )
    kept = ~torch.isin(rows[table], evicted)
    values[table] = values[table].view(len(kept), weights[table].size(1))[kept].flatten()
    rows[table], counts[table] = rows[table][kept], int(kept.sum())
    return RowGradients(torch.cat(rows), torch.cat(values), counts)


class Evictions:
    """Not a module, so that the collisions stay in the model, and in its `state_dict`, once."""

    def __init__(self, collisions: Any) -> None:
        self._collisions = collisions

    @breaks_the_graph
    def apply(self, lookups: Iterable[Any]) -> None:
        """Comes after a batch's ids have been mapped to rows, and before those are read."""
        evicted = self._collisions.evict()
        draws = {config.name: config.init_fn for config in self._collisions.embedding_configs()}
        with torch.no_grad():
            for lookup in lookups:
                for name in lookup._modules:
                    if (rows := evicted.get(name)) is not None and len(rows) > 0:
                        lookup.start_afresh(name, rows, draws[name])
