"""What stays the same from one step of a module to the next.

Gathering it anew would take a tenth of a small step. Checking it runs no Python for each table.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from opsmith import _torch_private
from opsmith._fused import Step
from opsmith._training.gradient import Reading
from opsmith._training.weight import changes


def frozen_tables(
    names: Iterable[str], weights: Sequence[Tensor], are_own: Sequence[bool]
) -> list[int]:
    """Also refuses to train tensors that only stand in for the tables during this call."""
    for name, weight, is_own in zip(names, weights, are_own, strict=True):
        if weight.requires_grad and not is_own:
            raise RuntimeError(
                f"TableBatchedEmbedding: the weight of table {name!r} has been swapped, as "
                "functional_call and FSDP do, so the fused optimizer cannot train it. Detach it, "
                "or build the module without an optimizer."
            )
    return [number for number, weight in enumerate(weights) if not weight.requires_grad]


class PreparedStep:
    def __init__(self, module: Any) -> None:
        self.changes = changes.count
        tables = module._modules.values()
        holders = [module._buffers, *(d for t in tables for d in (t._parameters, t._buffers))]
        self._holders = [holder for holder in holders for _ in holder]
        self._keys = [key for holder in holders for key in holder]
        self._tensors = [tensor for holder in holders for tensor in holder.values()]

        gathered = module._next_step().tables
        are_own = list(map(operator.is_, gathered.weights, module._trainer.weights))
        self._frozen = frozen_tables(module._modules, gathered.weights, are_own)
        # Plain tensors, which share the parameters' memory and versions, are quicker to pass.
        self._tables = gathered._replace(weights=[weight.detach() for weight in gathered.weights])
        # A tracer or a transform wraps each new tensor in one that is no use after it has ended.
        self._is_real = (
            type(self._tables.weights[0]) is Tensor and not _torch_private.in_func_transform()
        )
        self._settings: Any = None

    def is_current(self) -> bool:
        found: Any = map(dict.get, self._holders, self._keys)
        unchanged = self._is_real and self.changes == changes.count
        return unchanged and all(map(operator.is_, found, self._tensors))

    def with_settings_of(self, module: Any) -> tuple[Step, Reading]:
        optimizer = module.optimizer
        group = optimizer.param_groups[0]
        if self._settings != (optimizer, module.stochastic_rounding, group):
            step: Step = module._next_step()._replace(tables=self._tables)
            reading = Reading(step.options, step.padding_rows, step.rule.max_gradient, self._frozen)
            self._latest = step, reading
            # A rate that is a tensor changes in place, and global decay changes with each step.
            lasts = step.global_decay is None and not isinstance(group["lr"], Tensor)
            lasts = lasts and type(step.rule.learning_rate) is Tensor
            self._settings = (optimizer, module.stochastic_rounding, dict(group)) if lasts else None
        return self._latest
