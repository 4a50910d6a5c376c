"""Operators that exist only in the trace of a language model, where each becomes a node."""

from typing import Any

from torch import Tensor

from opsmith._ops.library import fake, library

library.define(
    "_cached_attention(Tensor query, Tensor key, Tensor value, float? scale, int window, "
    "float soft_cap) -> Tensor"
)
library.define("_experts(Tensor x, Tensor weights, Tensor choices, int count) -> Tensor")


@fake("_cached_attention")
def _attended(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value.size(2)))


@fake("_experts")
def _products(x: Tensor, weights: Tensor, choices: Tensor, count: int) -> Tensor:
    return x.new_empty((*choices.shape, weights.size(0) // count))
