"""The operators on a dynamic module's tables."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith import _torch_private
from opsmith._fused import Batch, Step, batch_lists
from opsmith._ops.library import direct, ops
from opsmith._training.weight import changes

_admit = direct(ops._dynamic_admit.default)
_look_up = direct(ops._dynamic_lookup.default)
_sample_weights_gradient = direct(ops._dynamic_sample_weights_gradient.default)
_update = direct(ops._dynamic_update.default)


class DynamicStep(Step):
    """Its `tables` give only shapes, and the rows are behind its `handle`. A batch of ids goes to
    `admit`, `hold` and `find`, and a batch of rows to the others."""

    def admit(self, batch: Batch, uses: Tensor | None, closed: Sequence[int]) -> Tensor:
        tables = self.options.feature_tables
        rows: Tensor = _admit(self.handle, *batch, tables, self.steps_taken, uses, closed)
        return rows

    def hold(self, batch: Batch) -> Tensor:
        """The rows that the ids have, which then stay for as long as the result exists."""
        # As of step 0 it counts as no use, which other replicas would not know of.
        before_any = self._replace(steps_taken=torch.zeros_like(self.steps_taken))
        return before_any.admit(batch, None, range(len(self.tables.weights)))

    def find(self, batch: Batch, output_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The output, and the rows that it read."""
        found: tuple[Tensor, Tensor] = _look_up(
            self.handle, *batch, *self.options[:2], False, output_dtype, self.global_decay
        )
        return found

    def look_up(self, batch: Batch, output_dtype: torch.dtype) -> Tensor:
        out: Tensor = _look_up(
            self.handle, *batch, *self.options[:2], True, output_dtype, self.global_decay
        )[0]
        return out

    def sample_weights_gradient(
        self, batch: Batch, gradient: Tensor, feature_requires_grad: Tensor | None
    ) -> Tensor:
        found: Tensor = _sample_weights_gradient(
            self.handle,
            gradient,
            batch.indices,
            batch.offsets,
            batch.batch_sizes,
            *self.options[:2],
            feature_requires_grad,
            self.rule.max_gradient,
            self.global_decay,
        )
        return found

    def apply(self, batches: Sequence[Batch], gradients: Sequence[Tensor]) -> None:
        _update(
            self.handle,
            self.steps_taken,
            gradients,
            *batch_lists(batches),
            *self.options[:2],
            *self.rule,
            self.rounding_seed,
            self.global_decay,
        )


class PreparedLookup:
    """What stays the same from one lookup to the next, and would take a tenth of a small one."""

    def __init__(self, module: Any) -> None:
        self.changes = changes.count
        self.step: DynamicStep = module._next_step()
        self.frozen: list[int] = module._frozen_tables()
        self.closed: list[int] = module._closed_tables()
        optimizer = module.optimizer
        group = None if optimizer is None else dict(optimizer.param_groups[0])
        # A rate that is a tensor changes in place, and global decay changes with each step.
        self._lasts = group is not None and not isinstance(group["lr"], Tensor)
        self._lasts &= self.step.global_decay is None and not _torch_private.in_func_transform()
        self._settings = (optimizer, module.stochastic_rounding, group)
        self._counters = list(module._buffers.values())

    def suits(self, module: Any) -> bool:
        optimizer = module.optimizer
        return (
            self._lasts
            and self.changes == changes.count
            and optimizer is not None
            and self._settings == (optimizer, module.stochastic_rounding, optimizer.param_groups[0])
            and all(map(operator.is_, self._counters, module._buffers.values()))
        )
