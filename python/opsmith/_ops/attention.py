"""Fake kernels of attention and the paged cache, and the gradients of jagged attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    differentiate,
    direct,
    fake,
    of_first_result,
    ops,
    returns_nothing,
)

_hstu_backward = direct(ops.hstu_attention_backward.default)
_softmax_backward = direct(ops.jagged_attention_backward.default)

returns_nothing("copy_blocks", "block_copy", "write_kv_cache")


@fake("paged_attention")
def _attended(query: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.size(3)))


@fake("attention")
def _attended_to_sequences(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    shape = (*query.shape[:3], value.size(3))
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)


@fake("rotary_embedding")
def _rotated(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("hstu_attention")
def _attended_within_sequences(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], v.size(2)))


@fake("jagged_attention")
def _attended_with_totals(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _attended_within_sequences(q, k, v), q.new_empty(q.shape[:2], dtype=torch.float32)


@fake("hstu_attention_backward")
def _hstu_gradients(gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in rest[:3])


@fake("jagged_attention_backward")
def _softmax_gradients(gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _hstu_gradients(gradient, *rest[2:])


def _keep_hstu(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


@differentiate(_keep_hstu, "hstu_attention")
def _through_hstu(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return dict(enumerate(_hstu_backward(gradient, *ctx.saved_tensors, *ctx.settings)))


def _keep_softmax(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs, *inputs[:4], inputs[7])
    ctx.settings = inputs[4:7]


@differentiate(_keep_softmax, "jagged_attention")
@of_first_result
def _through_softmax(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    *arrays, seed = ctx.saved_tensors
    return dict(enumerate(_softmax_backward(gradient, *arrays, *ctx.settings, seed)))
