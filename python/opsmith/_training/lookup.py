"""The autograd function of a fused lookup, in eager mode and under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from opsmith import _gpu_checks, _torch_private
from opsmith._fused import Batch, Step
from opsmith._ops.embedding import first_order
from opsmith._ops.library import library, ops
from opsmith._training.backward_pass import BackwardPass
from opsmith._training.gradient import Part, Reading
from opsmith._training.prepared import frozen_tables
from opsmith._training.trainer import Trainer, trains
from opsmith._training.weight import TableWeight


def look_up_and_train(module: Any, batch: Batch, feature_requires_grad: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        step, owner, changes = module._next_step(), module._trainer_number, None
        weights = step.tables.weights
        frozen = frozen_tables(module._modules, weights, [type(w) is TableWeight for w in weights])
        reading = Reading(step.options, frozen_tables=frozen)
    elif _torch_private.is_tracing():
        raise RuntimeError(
            "TableBatchedEmbedding: torch.jit.trace cannot record a fused optimizer. Trace under "
            "torch.no_grad(), or use torch.export."
        )
    else:
        prepared = module._trainer.prepared()
        (step, reading), owner, changes = (
            prepared.with_settings_of(module),
            module,
            prepared.changes,
        )
    anchor = module._parameters["_anchor"]
    if not anchor.requires_grad and len(reading.frozen_tables) < len(module._modules):
        anchor.requires_grad_()  # The module was frozen, and then only some of its tables thawed.
    # The rest is bundled, because autograd inspects each argument that it is given.
    rest = (step, reading, feature_requires_grad, owner, changes)
    out: Tensor = _Lookup.apply(
        anchor, batch.per_sample_weights, (batch, module.output_dtype, rest)
    )
    if owner is module and _gpu_checks.is_capturing() and anchor.requires_grad:
        out.register_hook(_refuse_training_on_replays)
    return out


def _refuse_training_on_replays(_: Tensor) -> None:
    raise RuntimeError(
        "embedding tables: a graph has captured this lookup, and with it the optimizer's settings, "
        "so fused tables cannot be trained through its replays. Look them up outside "
        "the graph, or build them without an optimizer."
    )


class _Lookup(torch.autograd.Function):
    """One small parameter, the anchor, stands for all the tables in autograd's graph.

    An edge to each table would cost three microseconds a table in every step.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, scales: Tensor | None, bundle: Any) -> Tensor:
        batch, output_dtype, rest = bundle
        step: Step = rest[0]
        # Autograd notices if these are overwritten before backward reads them.
        read = step.tables.weights if scales is not None and scales.requires_grad else ()
        ctx.save_for_backward(batch.indices, batch.offsets, scales, *read)
        ctx.rest = (batch.batch_sizes, anchor.device, *rest)
        return step.look_up(batch, output_dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        indices, offsets, scales, *read = ctx.saved_tensors
        sizes, device, step, reading, wanted, owner, changes = ctx.rest
        if changes is None:  # It is being compiled, and `owner` holds the trainer's number.
            # The compiler merges equal calls, but not two that have each their own empty tensor.
            unique = torch.empty(1, device="cpu")
            settings = (wanted, reading.frozen_tables, step.rule.learning_rate, read, unique)
            zero, found = ops._fused_lookup_backward(
                owner, gradient, indices, offsets, scales, sizes, *settings
            )
            return zero.to(device), found if read else None, None
        trainer, batch = owner._trainer, Batch(indices, offsets, scales, sizes)
        found = scales_gradient(trainer, step, batch, gradient, wanted) if read else None
        if trains(ctx.next_functions[0][0]):
            trainer.record(Part(batch, gradient, reading), step, changes)
        # DistributedDataParallel expects a gradient for the anchor, and nothing else needs one.
        return None if trainer.replicas is None else torch.zeros(1, device=device), found, None


def scales_gradient(
    trainer: Trainer, step: Step, batch: Batch, gradient: Tensor, wanted: Tensor | None
) -> Tensor:
    if (limit := step.rule.max_gradient) is not None:
        scaler = BackwardPass.current().scaler
        limit *= trainer.limit_factor(None if scaler is None else scaler.get_scale)
        step = step._replace(rule=step.rule._replace(max_gradient=limit))
    return step.sample_weights_gradient(batch, gradient, wanted)


def _compiled_backward(
    number: Tensor,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    sizes: Sequence[int],
    wanted: Tensor | None,
    frozen: list[int],
    rate: Tensor,
    read: Sequence[Tensor],
    _: Tensor,
) -> tuple[Tensor, Tensor]:
    """A compiled graph cannot reach the running pass, so it calls this operator, which can."""
    trainer, batch = Trainer.numbered(int(number)), Batch(indices, offsets, scales, sizes)
    module = trainer.module
    step = module._next_step(module.optimizer._rule()._replace(learning_rate=rate.clone()))
    found = scales_gradient(trainer, step, batch, gradient, wanted) if read else None
    if module._anchor.requires_grad and trains(get_gradient_edge(module._anchor).node):
        reading = Reading(step.options, step.padding_rows, step.rule.max_gradient, frozen)
        trainer.record(Part(batch, gradient, reading).copy(), step, None)
    return gradient.new_zeros(1), gradient.new_empty(0) if found is None else found


def _fake_backward(
    number: Tensor, gradient: Tensor, indices: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    found = gradient.new_empty(indices.shape, dtype=torch.float32)
    return gradient.new_empty(1), found if rest[-2] else gradient.new_empty(0)


library.define(
    "_fused_lookup_backward(Tensor number, Tensor gradient, Tensor indices, Tensor offsets, "
    "Tensor? scales, SymInt[] sizes, Tensor? wanted, int[] frozen, Tensor rate, Tensor[] read, "
    "Tensor unique) -> (Tensor, Tensor)"
)
library.impl("_fused_lookup_backward", _compiled_backward, "CompositeExplicitAutograd")
torch.library.register_fake("opsmith::_fused_lookup_backward", _fake_backward)
_torch_private.keep_out_of_cuda_graphs(ops._fused_lookup_backward.default)
