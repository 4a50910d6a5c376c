"""The storage of one embedding table."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith import _memory
from opsmith._ops.library import ops
from opsmith._training.weight import TableWeight, changes
from opsmith.optim import StateSpecs


class Start(NamedTuple):
    """How a table's first weights are drawn."""

    bounds: tuple[float, float] | None = None
    """By default `1 / sqrt(rows)` on either side of zero."""
    seed: int | None = None
    number: int = 0
    """The table's place in its module, which gives it a stream of its own."""


def seed_or_new(seed: int | None) -> int:
    if seed is not None and not -(2**63) <= seed < 2**63:
        raise ValueError(f"seed must fit an int64, got {seed}")
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else seed


def padding_row(padding_idx: int | None, rows: int, table: str) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx is {padding_idx}, but {table} has {rows} rows")
    return operator.index(padding_idx) % rows


class Table(torch.nn.Module):
    """A table's `weight` parameter and the buffers of its optimizer state, kept on huge pages."""

    weight: torch.nn.Parameter
    padding_idx: int | None = None
    _start = Start()
    _on_new_weight: Callable[[Tensor], None] | None = None
    """Tells a fused module's trainer which parameter the table is now."""

    def __init__(
        self, weight: Tensor, specs: StateSpecs | None, start: Start, padding_idx: int | None
    ) -> None:
        super().__init__()
        # Keeping the caller's parameter ties the table to whatever else uses it.
        is_trained = isinstance(weight, torch.nn.Parameter) and weight.requires_grad
        self.weight = weight if is_trained else torch.nn.Parameter(weight.detach())  # type: ignore[assignment]
        self._start, self.padding_idx = start, padding_idx
        for spec in filter(None, specs or ()):
            shape = weight.shape[:1] if spec.per_row else weight.shape
            state = _memory.use_huge_pages(weight.new_empty(shape, dtype=spec.dtype))
            self.register_buffer(spec.key, state.zero_())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("mode", "max_norm", "scale_grad_by_freq") and value:
            raise AttributeError(f"{name} is nn.EmbeddingBag's, and cannot be set on this table")
        if name == "padding_idx":
            value = padding_row(value, len(self.weight), "the table")
            changes.count += 1
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Draws new weights, and clears the optimizer's state."""
        self._reset(seed_or_new(self._start.seed))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.weight.size(0)}, {self.weight.size(1)}, dtype={self.weight.dtype}{padding}"

    def _reset(self, seed: int) -> None:
        self._settle()
        self._draw(seed)
        for state in self.buffers():
            state.zero_()

    def _draw(self, seed: int) -> None:
        weight = self.weight.detach()
        bound = 1 / math.sqrt(max(len(weight), 1))
        low, high = self._start.bounds or (-bound, bound)
        ops.embedding_initialize(weight, low, high, seed, self._start.number)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0

    def _settle(self) -> None:
        """Follows each of the ways in which PyTorch replaces a module's tensors."""
        for tensor in (*self.parameters(), *self.buffers()):
            _memory.use_huge_pages(tensor.detach())
        if self._on_new_weight is not None and type(self.weight) in _PLAIN_PARAMETERS:
            self._on_new_weight(self.weight)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._settle()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Table":
        def keep_state_dtype(tensor: Tensor) -> Tensor:
            # `half()` and its like are meant for weights: sums of squares would underflow.
            is_state = any(tensor is state for state in self._buffers.values())
            if is_state and (sample := fn(tensor[:0])).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(keep_state_dtype, recurse)
        self._settle()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for key, own in (*self._parameters.items(), *self._buffers.items()):
            given = state_dict.get(prefix + key)
            is_float = own is not None and own.is_floating_point()
            if is_float and isinstance(given, Tensor) and not given.is_floating_point():
                rest[-1].append(
                    f"{prefix}{key} must hold floats, got {given.dtype}. Quantized tables load "
                    "into a QuantizedTableBatchedEmbedding."
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._settle()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_on_new_weight": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weight" in self._buffers:  # Release 0.1.0 pickled a fused table as a buffer.
            self.weight = torch.nn.Parameter(self.weight)
        self._settle()


_PLAIN_PARAMETERS = (torch.nn.Parameter, TableWeight)
