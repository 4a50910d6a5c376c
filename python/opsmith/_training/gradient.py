"""The gradient of a module's tables, as a sum of parts that only name the rows they touch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith._fused import Batch, Step, batch_lists
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops


class Reading(NamedTuple):
    """How to read a part, in the order that `_embedding_row_gradients` takes it."""

    options: LookupOptions
    padding_rows: Sequence[int] = ()
    max_gradient: float | None = None
    frozen_tables: Sequence[int] = ()


class Part(NamedTuple):
    """A batch, and the gradient of its lookup."""

    batch: Batch
    gradient: Tensor
    reading: Reading

    def without(self, tables: set[int]) -> "Part":
        frozen = sorted(tables.union(self.reading.frozen_tables))
        return self._replace(reading=self.reading._replace(frozen_tables=frozen))

    def copy(self) -> "Part":
        """A part that outlives the buffers of a data loader or of a compiled graph."""
        indices, offsets, scales, sizes = self.batch
        scales = None if scales is None else scales.detach().clone()
        batch = Batch(indices.clone(), offsets.clone(), scales, sizes)
        return Part(batch, self.gradient.detach().clone(), self.reading)


_ONE_ROW_PER_BAG = Reading(LookupOptions("sum", (), "fatal", ""))


class RowGradients(NamedTuple):
    """The rows that have a gradient, table by table, and those gradients end to end."""

    rows: Tensor
    values: Tensor
    counts: Sequence[int]

    @classmethod
    def of_table(cls, table: int, tables: int, gradient: Tensor) -> "RowGradients":
        """From the dense or sparse gradient that another operator gives one table."""
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            gradient = gradient.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
        else:
            rows, values = torch.arange(len(gradient), device=gradient.device), gradient.to_dense()
        return cls(rows, values.flatten(), [len(rows) * (t == table) for t in range(tables)])

    def part(self, max_gradient: float | None = None) -> Part:
        rows = self.rows.to(self.values.device)
        batch = Batch(rows, torch.arange(len(rows) + 1, device=rows.device), None, self.counts)
        return Part(batch, self.values, _ONE_ROW_PER_BAG._replace(max_gradient=max_gradient))


def _runs(parts: Sequence[Part]) -> list[list[Part]]:
    """Neighbouring parts that one call of an operator can take together."""
    kinds = itertools.groupby(parts, lambda part: (part.reading, part.gradient.dtype))
    return [list(run) for _, run in kinds]


def sum_rows(parts: Sequence[Part], weights: Sequence[Tensor]) -> RowGradients:
    """The float32 sum of the parts, with each row once."""
    runs = _runs(parts)
    if len(runs) > 1:
        return sum_rows([sum_rows(run, weights).part() for run in runs], weights)
    # The operator runs on the CPU, and needs only the shapes of the tables.
    shapes = [w.detach() if w.is_cpu else torch.empty(()).expand(w.shape) for w in weights]
    lists = ([part.gradient for part in parts], *batch_lists([part.batch for part in parts]))
    options, *rest = parts[0].reading if parts else _ONE_ROW_PER_BAG
    rows, values, counts = ops._embedding_row_gradients(
        shapes,
        *([t if t is None else t.detach().cpu() for t in each] for each in lists),
        *options,
        *rest,
    )
    return RowGradients(rows.to(weights[0].device), values.to(weights[0].device), counts)


def update(step: Step, parts: Sequence[Part]) -> None:
    """Updates each row once, with the sum of the parts."""
    if parts[0].reading.frozen_tables or (len(parts) > 1 and len(_runs(parts)) > 1):
        parts = [sum_rows(parts, step.tables.weights).part()]
    options, padding_rows, max_gradient, _ = parts[0].reading
    if options is not step.options or max_gradient != step.rule.max_gradient:
        rule = step.rule._replace(max_gradient=max_gradient)
        step = step._replace(options=options, rule=rule, padding_rows=padding_rows)
    batches, gradients, _ = zip(*parts, strict=True)
    step.apply(batches, gradients)
