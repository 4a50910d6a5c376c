"""Fake kernels and derivatives of a recommender's dense layers.

The backward operators have no derivatives of their own. So a pass that builds a graph, as a
gradient penalty's does, spells its formula out in PyTorch's operators.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import differentiate, direct, fake, of_first_result, ops

_interaction_backward = direct(ops.dot_interaction_backward.default)
_layer_backward = direct(ops.dense_layer_backward.default)
_cross_backward = direct(ops.cross_layer_backward.default)


def _like(tensor: Tensor, wanted: bool = True) -> Tensor:
    return tensor.new_empty(tensor.shape if wanted else 0)


@fake("dot_interaction")
def _interacted(
    dense: Tensor, sparse: Tensor, order: Sequence[int] = (), dtype: torch.dtype | None = None
) -> Tensor:
    samples, features, width = sparse.shape
    return dense.new_empty((samples, width + features * (features + 1) // 2), dtype=dtype)


@fake("dot_interaction_backward")
def _interaction_gradients(_: Tensor, dense: Tensor, sparse: Tensor, *__: Any) -> Any:
    return _like(dense), _like(sparse)


def _keep_features(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.order = list(inputs[2])
    # With this mark, checkpointing raises if only one of its runs has the features in an order.
    ctx.save_for_backward(*inputs[:2], output.new_empty(0) if ctx.order else None)


@differentiate(_keep_features, "dot_interaction")
def _through_interaction(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    dense, sparse, _ = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return dict(enumerate(_interaction_backward(gradient, dense, sparse, ctx.order)))
    samples, count, width = sparse.shape
    places = torch.tensor([0, *(1 + p for p in ctx.order or range(count))])
    rows, columns = places[torch.triu_indices(count + 1, count + 1, 1)]
    upper = gradient.new_zeros(samples, (count + 1) ** 2).index_copy(
        1, rows * (count + 1) + columns, gradient[:, width:]
    )
    upper = upper.view(samples, count + 1, count + 1).float()
    found = (upper + upper.mT) @ torch.cat([dense[:, None], sparse], 1).float()
    return {0: found[:, 0] + gradient[:, :width], 1: found[:, 1:]}


@fake("dense_layer")
def _layer_output(
    x: Tensor, weight: Tensor, _: Any = None, __: Any = None, dtype: torch.dtype | None = None
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)), dtype=dtype)


@fake("dense_layer_backward")
def _layer_gradients(
    _: Tensor, __: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Any:
    of_bias = _like(weight, False) if bias is None else _like(bias)
    return _like(x, rest[1]), _like(weight, rest[2]), of_bias


def _keep_layer(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, bias, ctx.activation, _ = inputs

    def kept(tensor: Tensor, is_read: bool) -> Tensor:
        # A tensor that the backward pass does not read may be freed or changed before it.
        return tensor if is_read else tensor.new_empty(()).expand(tensor.shape)

    # The output comes last, where a separate activation's would, so that a checkpointed layer may
    # be fused in only one of its two runs.
    ctx.save_for_backward(
        kept(x, weight.requires_grad),
        kept(weight, x.requires_grad),
        kept(bias, False) if bias is not None and bias.requires_grad else None,
        output if ctx.activation else None,
    )


@differentiate(_keep_layer, "dense_layer")
def _through_layer(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    x, weight, bias, out = ctx.saved_tensors
    if not torch.is_grad_enabled():
        found = _layer_backward(gradient, out, x, weight, bias, ctx.activation, *ctx.needed[:2])
        return dict(enumerate(found))
    if ctx.activation == "relu":
        gradient = gradient.where(out != 0, 0)
    elif ctx.activation:
        gradient = gradient * (out * (1 - out) if ctx.activation == "sigmoid" else 1 - out * out)
    rows = math.prod(x.shape[:-1])
    sums = gradient.float().reshape(rows, weight.size(0))
    return {
        0: (sums @ weight.float()).view(x.shape) if ctx.needed[0] else None,
        1: sums.T @ x.float().reshape(rows, weight.size(1)) if ctx.needed[1] else None,
        2: sums.sum(0),
    }


@fake("cross_layer")
def _crossed(first: Tensor, x: Tensor, down: Tensor | None, up: Tensor, bias: Tensor) -> Any:
    return _like(x), x.new_empty((x.size(0), 0 if down is None else up.size(1))), _like(x)


@fake("cross_layer_backward")
def _cross_gradients(*arguments: Any) -> Any:
    first, x, down, up, bias = arguments[3:]
    of_down = _like(up, False) if down is None else _like(down)
    return _like(first), _like(x), of_down, _like(up), _like(bias)


def _keep_cross(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs[1:], *inputs)


@differentiate(_keep_cross, "cross_layer")
@of_first_result
def _through_cross(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    saved = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return dict(enumerate(_cross_backward(gradient, *saved)))
    first, x, up, bias = (t.float() for t in (*saved[2:4], *saved[5:]))
    down = None if saved[4] is None else saved[4].float()
    hidden = x if down is None else x @ down.T
    sums = gradient * first
    of_hidden = sums @ up
    return {
        0: gradient * (hidden @ up.T + bias),
        1: gradient + (of_hidden if down is None else of_hidden @ down),
        2: None if down is None else of_hidden.T @ x,
        3: sums.T @ hidden,
        4: sums.sum(0),
    }
