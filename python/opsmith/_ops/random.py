"""Fake kernels of the random number generators, and the derivatives of dropout."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opsmith._ops.library import (
    apply_to_tangents,
    differentiate,
    direct,
    fake,
    ops,
    push_forward,
    returns_nothing,
)
from opsmith._torch_private import keep_out_of_cuda_graphs

returns_nothing("draw_into", "sobol_into")
keep_out_of_cuda_graphs(ops.draw_into.default)

_dropout = direct(ops.dropout.default)


@fake("dropout")
def _dropped(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _keep_seed(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.p = inputs[2]


@differentiate(_keep_seed, "dropout")
def _drop_again(ctx: Any, gradient: Tensor) -> dict[int, Any]:
    return {0: _dropout(gradient, *ctx.saved_tensors, ctx.p)}


push_forward("dropout")(apply_to_tangents)
