"""The autograd function of a lookup in the tables that this process holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith import _torch_private
from opsmith._dynamic.ledger import Entry, Mode
from opsmith._dynamic.step import DynamicStep
from opsmith._fused import Batch
from opsmith._ops.embedding import first_order
from opsmith._training.gradient import Part, Reading
from opsmith._training.lookup import scales_gradient
from opsmith._training.trainer import trains


def read(
    module: Any,
    step: DynamicStep,
    ids: Batch,
    mode: Mode,
    dtype: torch.dtype,
    frozen: Sequence[int],
    uses: Tensor | None = None,
) -> tuple[Tensor, Entry]:
    """Finds or admits the ids, and pools their rows."""
    if mode.repeats:
        entry: Entry = module._ledger.first_of(ids)
        return step.look_up(ids._replace(indices=entry.rows), dtype), entry
    if not mode.trains:
        out, rows = step.find(ids, dtype)
    elif (replicas := module._trainer.replicas) is not None:
        number = replicas.admissions.admit(module, ids)
        out, rows = step.find(ids, dtype)
        replicas.admissions.keep_while(number, rows)
    else:
        module._release_rows()
        rows = step.admit(ids, uses, frozen)
        out = step.look_up(ids._replace(indices=rows), dtype)
    entry = Entry(ids, rows, is_held=mode.trains)
    module._ledger.add(entry, mode, step.steps_taken)
    return out, entry


def rows_for_backward(ctx: Any, module: Any, step: DynamicStep) -> Tensor:
    """Takes the rows of `ctx.entry` from the graph, which is done with them unless it is kept."""
    entry: Entry = ctx.entry
    if not _torch_private.keeps_the_graph():
        ctx.entry = None
    if step.handle is not module._handle:
        raise RuntimeError(
            "DynamicEmbedding: the tables have been loaded or reset since this lookup, so its "
            "gradient has no rows to go to."
        )
    module._ledger.keep_until_the_step(entry.rows)
    if not entry.is_held and module._drops_rows:
        module._ledger.keep_until_the_step(_hold_again(module, step, entry))
    return entry.rows


def _hold_again(module: Any, step: DynamicStep, entry: Entry) -> Tensor:
    # An evaluation seldom has a backward pass, so its output must not keep rows from eviction.
    if module.deferred and module._trainer.replicas is not None:
        raise RuntimeError(
            "DynamicEmbedding: replicated tables that drop rows cannot defer the gradient of a "
            "lookup in eval mode. Call train() first."
        )
    rows = step.hold(entry.ids)
    if ((rows != entry.rows) & (entry.rows >= 0)).any():
        raise RuntimeError(
            "DynamicEmbedding: a row that this lookup read in eval mode has since been dropped. "
            "Only a lookup in training mode keeps its rows for its backward pass."
        )
    return rows


def record(ctx: Any, module: Any, step: DynamicStep, part: Part, changes: int) -> None:
    if not trains(ctx.next_functions[0][0]):
        return
    if module.optimizer is None:
        raise RuntimeError(
            "DynamicEmbedding: these tables have no optimizer, and torch.optim cannot train them. "
            "Build them with one of opsmith.optim, or freeze them with requires_grad_(False)."
        )
    module._trainer.record(part, step, changes)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, scales: Tensor | None, call: Any) -> Tensor:
        module, prepared, ids, mode, wanted = call
        step = prepared.step
        out, ctx.entry = read(module, step, ids, mode, module.output_dtype, prepared.frozen)
        # The scales' gradient reads the tables. Autograd notices a step through its counter.
        ctx.save_for_backward(
            ids.offsets, scales, step.steps_taken if ctx.needs_input_grad[1] else None
        )
        ctx.rest = module, prepared, ids.batch_sizes, wanted
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        offsets, scales, _ = ctx.saved_tensors
        module, prepared, sizes, wanted = ctx.rest
        trainer, step, found = module._trainer, prepared.step, None
        batch = Batch(rows_for_backward(ctx, module, step), offsets, scales, sizes)
        if ctx.needs_input_grad[1]:
            found = scales_gradient(trainer, step, batch, gradient, wanted)
        reading = Reading(step.options, (), step.rule.max_gradient, prepared.frozen)
        record(ctx, module, step, Part(batch, gradient, reading), prepared.changes)
        return None if trainer.replicas is None else torch.zeros(1, device="cpu"), found, None
