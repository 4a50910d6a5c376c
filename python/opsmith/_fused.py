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


class Request(NamedTuple):
    """The arguments of a fused lookup, bundled because autograd inspects each one it is given."""

    batch: Batch
    step: Step
    output_dtype: torch.dtype
    feature_requires_grad: Tensor | None = None
    defer: Callable[[Batch, Tensor], None] | None = None
    """Receives the batch and its gradient, in place of the update."""


class _FusedLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, per_sample_weights: Tensor | None, request: Request
    ) -> Tensor:
        indices, offsets, _, batch_sizes = request.batch
        step = request.step
        # Saved this way so that autograd notices if they are overwritten before backward.
        ctx.save_for_backward(indices, offsets, per_sample_weights)
        ctx.rest = (batch_sizes, step, request.feature_requires_grad, request.defer)
        out: Tensor = ops.embedding_forward.default(
            step.tables.weights,
            indices,
            offsets,
            per_sample_weights,
            batch_sizes,
            *step.options,
            request.output_dtype,
            step.tables.row_steps,
            step.global_decay,
        )
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        indices, offsets, per_sample_weights = ctx.saved_tensors
        batch_sizes, step, feature_requires_grad, defer = ctx.rest
        trains_tables, trains_sample_weights, _ = ctx.needs_input_grad
        sample_weights_gradient = None
        if trains_sample_weights:
            sample_weights_gradient = ops.embedding_sample_weights_gradient.default(
                gradient,
                step.tables.weights,
                indices,
                offsets,
                batch_sizes,
                *step.options,
                feature_requires_grad,
                step.rule.max_gradient,
                step.tables.row_steps,
                step.global_decay,
            )
        if trains_tables:
            batch = Batch(indices, offsets, per_sample_weights, batch_sizes)
            if defer is None:
                step.apply([batch], [gradient])
            else:
                defer(batch, gradient)
        return None, sample_weights_gradient, None


def lookup(anchor: Tensor, request: Request) -> Tensor:
    """`anchor` is an empty tensor: the tables are trained if it requires a gradient."""
    out: Tensor = _FusedLookup.apply(anchor, request.batch.per_sample_weights, request)
    return out
