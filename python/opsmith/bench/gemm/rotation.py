"""Copies of a layer's weights, so that no call finds them in a cache."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.bench import harness
from opsmith.nn import QuantizedLinear

T = TypeVar("T")

# Each rival goes round copies of its weights that add up to this, several times any cache.
ROTATED_BYTES = 192 << 20
GROUP = 128


def copies(item: T, size: int, clone: Callable[[T], T] = copy.deepcopy) -> list[T]:
    return [item, *(clone(item) for _ in range(ROTATED_BYTES // size))]


def rotating(function: Callable[[T], object], items: Sequence[T]) -> harness.Call:
    # Counts its own calls, so that no copy comes round again before all the others have.
    turn = itertools.count()
    return lambda _: function(items[next(turn) % len(items)])


class Layers:
    """Copies of one quantized layer."""

    def __init__(
        self, source: torch.nn.Linear, name: str, group: int | None = GROUP, offsets: bool = False
    ) -> None:
        weights, _, dynamic = name.partition(" + ")
        self.first = QuantizedLinear.from_float(
            source,
            weights,
            activations="int8" if dynamic else None,
            group_size=group if weights == "int4" else None,
            offsets=offsets,
        )
        self.bytes = sum(array.nbytes for array in self.first.state_dict().values())
        self.copies = copies(self.first, self.bytes, self._clone)
        self.dense = self.first.weight.scaled_matrix().dequantize()

    @staticmethod
    def _clone(layer: QuantizedLinear) -> QuantizedLinear:
        # A deep copy would share the packed bytes, and so find them in the cache.
        matrix = layer.weight.scaled_matrix()
        return QuantizedLinear.from_codes(matrix, layer.bias, activations=layer.activations)

    def call(self, x: Tensor) -> harness.Call:
        exact = x.dtype == torch.float32 and not self.first.activations
        expected = functional.linear(x.float(), self.dense, self.first.bias)
        harness.require_same(
            "the float32 product", self.first(x).float(), expected, 1e-4 if exact else 0.05
        )
        return rotating(lambda layer: layer(x), self.copies)
