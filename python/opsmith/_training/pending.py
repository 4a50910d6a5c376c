"""A deferred gradient, in the form that PyTorch's tools expect."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opsmith._torch_private import breaks_the_graph
from opsmith._training.gradient import Part, RowGradients, sum_rows

if TYPE_CHECKING:
    from opsmith._training.trainer import Trainer


class PendingGradient(torch.nn.Parameter):
    """An empty parameter whose `grad` is the gradient of all the rows that wait for a step.

    `zero_grad`, `GradScaler` and the clipping functions work on the `grad` of parameters, element
    by element or through a norm, so they do not mind that the untouched rows are left out.

    It is among the parameters of the module and of its optimizer only from a backward pass to the
    step. So a `torch.optim` optimizer that was given `model.parameters()` never holds it, and
    neither applies the gradient a second time nor discards it.
    """

    _trainer: "Trainer"
    _parts: list[Part]
    _shown: RowGradients | None
    """The sum of what `_parts` held when `grad` was last read. Its reader may have changed it."""

    def __new__(cls, trainer: "Trainer") -> "PendingGradient":
        pending: Any = super().__new__(cls, torch.empty(0, device="cpu"))
        pending._trainer, pending._parts, pending._shown = trainer, [], None
        return pending  # type: ignore[no-any-return]

    @property
    @breaks_the_graph
    def group_of_shards(self) -> Any:
        """The process group whose other ranks have the rest of this gradient, or None."""
        shards = getattr(self._trainer.module, "_shards", None)
        return None if shards is None else shards.group

    def parts(self) -> list[Part]:
        """All that is pending. Change the list to change that."""
        if self._shown is not None:
            # After zero_grad(set_to_none=False), a step must not move the rows that it cleared.
            if self._shown.values.any():
                self._parts.append(self._shown.part())
            self._shown = None
        return self._parts

    @breaks_the_graph
    def apply(self) -> None:
        self._trainer.update(self.parts())
        self._trainer.discard_pending()

    @property
    @breaks_the_graph
    def grad(self) -> Tensor | None:
        if self._trainer.pending is not self:
            return None
        # Rows are summed only if somebody asks, since a plain step does that as it updates them.
        if self._shown is None:
            self._shown, self._parts = sum_rows(self._parts, self._trainer.shapes), []
        # The largest element of an empty tensor is an error to PyTorch.
        values = self._shown.values
        return values if len(values) else values.new_zeros(1)

    @grad.setter
    @breaks_the_graph
    def grad(self, values: Tensor | None) -> None:
        if values is None:
            if self._trainer.pending is self:
                self._trainer.discard_pending()
        elif (own := self.grad) is not None:
            own.copy_(values.detach())
