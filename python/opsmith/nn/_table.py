"""The storage of one embedding table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsmith import _memory
from opsmith.optim import StateSpecs


class Table(torch.nn.Module):
    """A table's `weight` and optimizer state, kept on huge pages.

    Without state specs the weight is a parameter. With them it is a buffer, which keeps it away
    from other optimizers and from gradient buckets.
    """

    weight: Tensor

    def __init__(self, weight: Tensor, specs: StateSpecs | None) -> None:
        super().__init__()
        if specs is None:
            self.weight = torch.nn.Parameter(weight)
            return
        self.register_buffer("weight", weight)
        for spec in filter(None, specs):
            shape = weight.shape[:1] if spec.per_row else weight.shape
            state = _memory.use_huge_pages(weight.new_empty(shape, dtype=spec.dtype))
            self.register_buffer(spec.key, state.zero_())

    def extra_repr(self) -> str:
        return f"{self.weight.size(0)}, {self.weight.size(1)}, dtype={self.weight.dtype}"

    def _use_huge_pages(self) -> None:
        for tensor in (*self.parameters(), *self.buffers()):
            _memory.use_huge_pages(tensor.detach())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Table":
        def keep_state_dtype(tensor: Tensor) -> Tensor:
            # `half()` and its like are meant for weights: sums of squares would underflow.
            is_state = any(tensor is b for key, b in self._buffers.items() if key != "weight")
            if is_state and (sample := fn(tensor[:0])).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(keep_state_dtype, recurse)
        self._use_huge_pages()
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._use_huge_pages()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._use_huge_pages()
