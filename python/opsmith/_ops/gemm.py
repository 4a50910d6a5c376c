"""Fake kernels of the matrix products and quantizers, and `gemm` with its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    differentiate,
    fake,
    library,
    ops,
    returns_nothing,
    without_gradient,
)

returns_nothing("gemm_into", "quantize_into", "unpack_weights_into")


@without_gradient("gemm_forward", "gemm_plain")
def _product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
    out_dtype: torch.dtype | None = None,
    *_: Any,
) -> Tensor:
    batch = torch.broadcast_shapes(*(t.shape[:-2] for t in (a, b, c) if t is not None))
    integers = a.dtype in (torch.int8, torch.int32)
    dtype = out_dtype or (torch.int32 if integers else a.dtype)
    return a.new_empty((*batch, a.size(-2), b.size(-1)), dtype=dtype)


@without_gradient("gemm_batch")
def _products(
    a: Sequence[Tensor], b: Sequence[Tensor], c: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    return [_product(a[i], b[i], c[i] if c else None, *rest[:3]) for i in range(len(a))]


# A name of its own, so that products without a gradient do not pay for a Python autograd kernel.
library.define(str(ops.gemm_forward.default._schema).replace("opsmith::gemm_forward", "gemm"))
for key in ("CPU", "CUDA"):
    library.impl("gemm", ops.gemm_forward.default, key)
fake("gemm")(_product)


def _keep_product(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, c, alpha, beta, _, alpha_imag, beta_imag, ctx.conjugate_a, ctx.conjugate_b, _ = inputs
    ctx.save_for_backward(a, b)
    ctx.c = None if c is None else (c.shape, c.dtype)
    ctx.alpha = complex(alpha, -alpha_imag) if alpha_imag else alpha
    ctx.beta = complex(beta, -beta_imag) if beta_imag else beta


@differentiate(_keep_product, "gemm")
def _product_gradient(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    a, b = ctx.saved_tensors
    found = {}
    # The keeper has conjugated both factors already.
    factor = (None, ctx.alpha.real, 0.0, None, ctx.alpha.imag, 0.0)
    narrow = gradient.to(a.dtype)
    if ctx.needs_input_grad[0]:
        whole = ops.gemm(narrow, b.mT, *factor, False, not ctx.conjugate_b).sum_to_size(a.shape)
        found[0] = whole.conj() if ctx.conjugate_a else whole
    if ctx.needs_input_grad[1]:
        whole = ops.gemm(a.mT, narrow, *factor, not ctx.conjugate_a, False).sum_to_size(b.shape)
        found[1] = whole.conj() if ctx.conjugate_b else whole
    if ctx.c is not None and ctx.needs_input_grad[2]:
        found[2] = (gradient * ctx.beta).sum_to_size(ctx.c[0]).to(ctx.c[1])
    return found


@without_gradient("dequantize")
def _dequantized(
    codes: Tensor, scales: Any, offsets: Any, format: str, layout: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((codes.size(0), layout[0]), dtype=dtype)


@without_gradient("quantize_rows_dynamically")
def _quantized_rows(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        values.new_empty(values.shape, dtype=torch.int8),
        values.new_empty(values.size(0), dtype=torch.float32),
        values.new_empty(values.size(0), dtype=torch.int32),
    )


@fake("convert_qs16_to_qs8")
def _narrowed(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int8)


@without_gradient("pack_weights")
def _packed(codes: Tensor, *_: Any) -> Tensor:
    return codes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


def _layer_output(x: Tensor, out_features: int, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features), dtype=dtype or x.dtype)


@without_gradient("linear")
def _linear(x: Tensor, packed: Tensor, out_features: int, *rest: Any) -> Tensor:
    return _layer_output(x, out_features, rest[5] if len(rest) > 5 else None)


@without_gradient("linear_unpacked")
def _linear_unpacked(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _layer_output(x, weight.size(0), rest[4] if len(rest) > 4 else None)


@without_gradient("linear_of_codes")
def _linear_of_codes(codes: Tensor, *rest: Any) -> Tensor:
    return _layer_output(codes, rest[5], rest[-1])


@fake("linear_static")
def _linear_static(x: Tensor, packed: Tensor, out_features: int, *_: Any) -> Tensor:
    return _layer_output(x, out_features, None)
