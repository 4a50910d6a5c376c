"""Keeps the map from ids to rows the same on all the replicas of a `DynamicEmbedding`.

Every rank admits the ids of all the ranks, in the order of one whole batch. So a row has one number
everywhere, and gradients are exchanged as those of fixed tables are.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._fused import Batch
from opsmith._ops.library import ops

_FINISHED = -1


def transposed(values: Tensor, lengths: Tensor) -> Tensor:
    """Takes segments whose lengths are a matrix, and orders them by column instead of by row."""
    if 1 in lengths.shape:
        return values
    order = torch.arange(lengths.numel(), device="cpu").view(lengths.shape).t()
    moved: Tensor = ops.permute_1D_sparse_data(order, lengths, values)[1]
    return moved


class SharedAdmissions:
    """The ranks go through numbered rounds together. In each, a rank names a module and gives its
    ids, or says that its forward pass has finished."""

    def __init__(self, modules: Sequence[Any], gather: Callable[[Tensor], list[Tensor]]) -> None:
        self._modules, self._gather = list(modules), gather
        self._rounds = itertools.count()
        self._admitted: dict[int, list[Tensor]] = {}
        """Each round's rows. They are let go when no rank needs them, and so on all at once."""
        self._needed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def admit(self, module: Any, ids: Batch) -> int:
        """Returns the number of the round."""
        tables = module._trainer.shapes
        features = [tables[t] for t in module._options.feature_tables or range(len(tables))]
        counts, distinct, uses, _ = ops._shard_ids(features, *ids, (), 1)
        number = self._round(self._modules.index(module), torch.cat([counts, distinct, uses]))
        assert number is not None
        return number

    def keep_while(self, number: int, rows: Tensor) -> None:
        self._needed[number] = rows

    def finish_forward(self) -> None:
        """Serves the ranks that look up more than this one has."""
        if any(module.training for module in self._modules):
            while (
                self._round(_FINISHED, torch.empty(0, dtype=torch.int64, device="cpu")) is not None
            ):
                pass

    def _round(self, module_number: int, ids: Tensor) -> int | None:
        for module in self._modules:
            module._release_rows()
        needed = ids.new_tensor(list(self._needed))
        history = hash(tuple(module._history() for module in self._modules))
        own = ids.new_tensor([module_number, len(needed), len(needed) + len(ids), history])
        *columns, histories = torch.stack(self._gather(own)).t().tolist()
        if len(set(histories)) > 1:
            raise RuntimeError(
                "DynamicEmbedding: its replicas differ, as after loading a checkpoint on only some "
                "ranks. Load it on all of them, or before wrapping the model."
            )
        headers = list(zip(*columns, strict=True))
        if not (asked := sorted({header[0] for header in headers} - {_FINISHED})):
            return None
        padding = ids.new_zeros(max(header[2] for header in headers) - len(needed) - len(ids))
        messages = list(zip(headers, self._gather(torch.cat([needed, ids, padding])), strict=True))

        kept = {n for (_, start, _), words in messages for n in words[:start].tolist()}
        self._admitted = {n: rows for n, rows in self._admitted.items() if n in kept}
        number = next(self._rounds)
        for each in asked:
            batches = [words[start:end] for (m, start, end), words in messages if m == each]
            self._admitted.setdefault(number, []).append(_admit_all(self._modules[each], batches))
        return number


def _admit_all(module: Any, batches: list[Tensor]) -> Tensor:
    """Each batch is how many distinct ids each feature has, then those ids, and then their uses."""
    features = len(module.features)
    counts = torch.stack([batch[:features] for batch in batches])
    pairs = torch.cat(
        [batch[features:].view(2, (len(batch) - features) // 2) for batch in batches], 1
    )
    ids, uses = transposed(pairs.t(), counts).t()
    whole = Batch(ids, ops.asynchronous_complete_cumsum(counts.sum(0)), None, ())
    rows: Tensor = module._next_step().admit(whole, uses.int(), module._closed_tables())
    return rows
