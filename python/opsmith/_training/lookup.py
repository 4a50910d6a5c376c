"""The autograd function of a fused lookup, in eager mode and under `torch.compile`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from opsmith._fused import Batch, Step
from opsmith._ops.embedding import first_order
from opsmith._ops.library import library, ops
from opsmith._training.backward_pass import BackwardPass
from opsmith._training.trainer import Trainer, trains


class Request(NamedTuple):
    """The arguments of a lookup, bundled because autograd inspects each one it is given."""

    batch: Batch
    step: Step
    output_dtype: torch.dtype
    feature_requires_grad: Tensor | None
    frozen_tables: list[int]
    owner: Any
    """The module, or under `torch.compile` a tensor that holds the number of its trainer."""


class FusedLookup(torch.autograd.Function):
    """One small parameter, the anchor, stands for all the tables in autograd's graph.

    An edge to each table would cost three microseconds a table in every step.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, scales: Tensor | None, request: Request) -> Tensor:
        batch, step = request.batch, request.step
        # Autograd notices if these are overwritten before backward reads them.
        read = step.tables.weights if scales is not None and scales.requires_grad else ()
        ctx.save_for_backward(batch.indices, batch.offsets, scales, *read)
        ctx.rest = (batch.batch_sizes, step, *request[3:], anchor.device)
        return step.look_up(batch, request.output_dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        indices, offsets, scales, *read = ctx.saved_tensors
        sizes, step, wanted, frozen, owner, device = ctx.rest
        if isinstance(owner, Tensor):
            # The compiler merges equal calls, but not two that have each their own empty tensor.
            unique = torch.empty(1, device="cpu")
            rate = step.rule.learning_rate
            zero, found = ops._fused_lookup_backward(
                owner, gradient, indices, offsets, scales, sizes, wanted, frozen, rate, read, unique
            )
            return zero.to(device), found if read else None, None
        trainer, batch = owner._trainer, Batch(indices, offsets, scales, sizes)
        found = _scales_gradient(trainer, step, batch, gradient, wanted) if read else None
        if part := _part(trainer, ctx.next_functions[0][0], step, batch, gradient, frozen):
            BackwardPass.current().add(trainer, part, step)
        # DistributedDataParallel expects a gradient for the anchor, and nothing else needs one.
        return None if trainer.replicas is None else torch.zeros(1, device=device), found, None


def _part(trainer: Trainer, anchor: Node | None, *lookup: Any) -> Any:
    return trainer.part_of(*lookup) if anchor is not None and trains(anchor) else None


def _scales_gradient(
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
    found = _scales_gradient(trainer, step, batch, gradient, wanted) if read else None
    anchor = get_gradient_edge(module._anchor).node if module._anchor.requires_grad else None
    if part := _part(trainer, anchor, step, batch, gradient, frozen):
        BackwardPass.current().add(trainer, part.copy(), step)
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
