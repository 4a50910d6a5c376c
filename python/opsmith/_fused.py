"""The arguments of the operators that look up and update tables with a fused optimizer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith import _torch_private
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import direct, ops

_look_up = direct(ops.embedding_forward.default)
_sample_weights_gradient = direct(ops.embedding_sample_weights_gradient.default)
_update = direct(ops.embedding_update.default)


class Tables(NamedTuple):
    """One tensor per table in each list, or none where the optimizer keeps no such state."""

    weights: Sequence[Tensor]
    squares: Sequence[Tensor]
    momentum: Sequence[Tensor]
    row_steps: Sequence[Tensor]


class Rule(NamedTuple):
    """An optimizer's settings for one step, in the order that `embedding_update` takes them. It
    takes the last two at the very end."""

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
    eta: float = 0.001
    l1: float = 0.0


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_sizes: Sequence[int]


def batch_lists(batches: Sequence[Batch]) -> tuple[Sequence[Tensor | None], ...]:
    """Several batches, as the operators take them: a list for each field."""
    indices, offsets, scales, sizes = [], [], [], []
    for batch in batches:
        indices.append(batch.indices)
        offsets.append(batch.offsets)
        scales.append(batch.per_sample_weights)
        sizes.append(torch.tensor(batch.batch_sizes, device="cpu") if batch.batch_sizes else None)
    return indices, offsets, scales, sizes


class Step(NamedTuple):
    """Everything that a lookup and its update need, apart from the batches and their gradients."""

    tables: Tables
    options: LookupOptions
    rule: Rule
    steps_taken: Tensor
    rounding_seed: Tensor | None
    global_decay: Tensor | None
    padding_rows: Sequence[int] = ()
    handle: Tensor | None = None
    """Of a dynamic module's tables."""

    def look_up(self, batch: Batch, output_dtype: torch.dtype) -> Tensor:
        look_up = _look_up
        if (
            self.global_decay is not None
            and torch.compiler.is_dynamo_compiling()
            and not _torch_private.is_exporting()
        ):
            look_up = ops._decayed_embedding_forward.default
        out: Tensor = look_up(
            self.tables.weights,
            *batch,
            *self.options,
            output_dtype,
            self.tables.row_steps,
            self.global_decay,
            self.padding_rows,
        )
        return out

    def sample_weights_gradient(
        self, batch: Batch, gradient: Tensor, feature_requires_grad: Tensor | None
    ) -> Tensor:
        found: Tensor = _sample_weights_gradient(
            gradient,
            self.tables.weights,
            batch.indices,
            batch.offsets,
            batch.batch_sizes,
            *self.options,
            feature_requires_grad,
            self.rule.max_gradient,
            self.tables.row_steps,
            self.global_decay,
            self.padding_rows,
        )
        return found

    def apply(self, batches: Sequence[Batch], gradients: Sequence[Tensor]) -> None:
        _update(
            *self.tables,
            self.steps_taken,
            gradients,
            *batch_lists(batches),
            *self.options,
            *self.rule[:-2],
            self.rounding_seed,
            self.global_decay,
            self.padding_rows,
            *self.rule[-2:],
        )


def global_decay(rule: Rule, lower_bound: float, steps_taken: Tensor) -> Tensor:
    """The `global_decay` argument of the operators, for the next step."""
    rate = rule.learning_rate.double().reshape(()) * rule.weight_decay
    return torch.stack([rate, torch.full_like(rate, lower_bound), steps_taken.double() + 1])
