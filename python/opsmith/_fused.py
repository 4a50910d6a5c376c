"""The embedding lookup whose backward pass updates the tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops


class Tables(NamedTuple):
    """One tensor per table in each list, or none where the optimizer keeps no such state."""

    weights: Sequence[Tensor]
    squares: Sequence[Tensor]
    momentum: Sequence[Tensor]
    row_steps: Sequence[Tensor]


class Rule(NamedTuple):
    """An optimizer's settings for one step, in the order that `embedding_update` takes them."""

    optimizer: str
    learning_rate: Tensor
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    weight_decay_mode: str = "none"
    max_norm: float = 0.0
    rowwise_bias_correction: bool = False
    max_gradient: float | None = None


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_sizes: Sequence[int]


class Step(NamedTuple):
    """Everything that an update needs, apart from the batches and their gradients."""

    tables: Tables
    options: LookupOptions
    rule: Rule
    steps_taken: Tensor
    rounding_seed: Tensor | None
    global_decay: Tensor | None

    def apply(self, batches: Sequence[Batch], gradients: Sequence[Tensor]) -> None:
        ops.embedding_update.default(
            *self.tables,
            self.steps_taken,
            gradients,
            [batch.indices for batch in batches],
            [batch.offsets for batch in batches],
            [batch.per_sample_weights for batch in batches],
            [torch.tensor(b.batch_sizes, device="cpu") if b.batch_sizes else None for b in batches],
            *self.options,
            *self.rule,
            self.rounding_seed,
            self.global_decay,
        )


def global_decay(rule: Rule, lower_bound: float, steps_taken: Tensor) -> Tensor:
    """The `global_decay` argument of the operators, for the next step."""
    rate = rule.learning_rate.double().reshape(()) * rule.weight_decay
    return torch.stack([rate, torch.full_like(rate, lower_bound), steps_taken.double() + 1])


def lookup(step: Step, batch: Batch, output_dtype: torch.dtype) -> Tensor:
    """The forward pass alone."""
    out: Tensor = ops.embedding_forward.default(
        step.tables.weights,
        *batch,
        *step.options,
        output_dtype,
        step.tables.row_steps,
        step.global_decay,
    )
    return out


Deferral = Callable[[Batch, Tensor], None]


class FusedLookup(torch.autograd.Function):
    """`anchor` is an empty tensor that requires a gradient, so that backward runs at all.

    With `defer`, backward hands the batch and its gradient to that instead of updating.
    """

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        per_sample_weights: Tensor | None,
        indices: Tensor,
        offsets: Tensor,
        batch_sizes: Sequence[int],
        feature_requires_grad: Tensor | None,
        output_dtype: torch.dtype,
        step: Step,
        defer: Deferral | None,
    ) -> Tensor:
        ctx.save_for_backward(anchor, indices, offsets, per_sample_weights, feature_requires_grad)
        ctx.batch_sizes, ctx.step, ctx.defer = batch_sizes, step, defer
        return lookup(step, Batch(indices, offsets, per_sample_weights, batch_sizes), output_dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        anchor, indices, offsets, per_sample_weights, feature_requires_grad = ctx.saved_tensors
        step: Step = ctx.step
        anchor_gradient = sample_weights_gradient = None
        if ctx.needs_input_grad[1]:
            sample_weights_gradient = ops.embedding_sample_weights_gradient.default(
                gradient,
                step.tables.weights,
                indices,
                offsets,
                ctx.batch_sizes,
                *step.options,
                feature_requires_grad,
                step.rule.max_gradient,
                step.tables.row_steps,
                step.global_decay,
            )
        if ctx.needs_input_grad[0]:
            batch = Batch(indices, offsets, per_sample_weights, ctx.batch_sizes)
            if ctx.defer is None:
                step.apply([batch], [gradient])
            else:
                ctx.defer(batch, gradient)
            # DistributedDataParallel waits for a gradient of every parameter.
            anchor_gradient = torch.empty_like(anchor)
        return anchor_gradient, sample_weights_gradient, None, None, None, None, None, None, None
