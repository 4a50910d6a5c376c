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
    closed: Sequence[int],
    uses: Tensor | None = None,
) -> tuple[Tensor, Entry]:
    """Finds or admits the ids, and pools their rows. The `closed` tables admit none."""
    only_reads = not mode.trains or len(closed) == len(step.tables.weights)
    if not mode.repeats:
        module._release_rows()
    elif (entry := module._ledger.first_of(ids, mode, step.steps_taken)) is not None:
        return step.look_up(ids._replace(indices=entry.rows), dtype), entry
    elif not only_reads:
        raise RuntimeError(
            "DynamicEmbedding: a lookup in a backward pass must repeat an earlier one, as "
            "checkpointing does, but none with these ids awaits its gradient. Call the module "
            "outside the checkpoint."
        )
    holds = mode.trains and not mode.repeats
    if not holds:
        out, rows = step.find(ids, dtype)
    elif (replicas := module._trainer.replicas) is not None:
        number = replicas.admissions.admit(module, ids)
        out, rows = step.find(ids, dtype)
        replicas.admissions.keep_while(number, rows)
    else:
        rows = step.admit(ids, uses, closed)
        out = step.look_up(ids._replace(indices=rows), dtype)
    entry = Entry(ids, rows, is_held=holds)
    # One that only reads can simply be made again, and no step may ever come to let it go.
    mode = mode._replace(may_be_repeated=False) if only_reads else mode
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
        out, ctx.entry = read(module, step, ids, mode, module.output_dtype, prepared.closed)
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
