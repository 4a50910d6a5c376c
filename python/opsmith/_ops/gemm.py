"""Fake kernels of the matrix products, and the derivatives of `gemm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import (
    differentiate,
    direct,
    fake,
    gives_integers,
    ops,
    push_forward,
    returns_nothing,
)

returns_nothing("gemm_into", "unpack_weights_into")
gives_integers("pack_weights", "linear_static")

_gemm = direct(ops.gemm.default)


@fake("gemm", "gemm_plain")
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


@fake("gemm_batch")
def _products(
    a: Sequence[Tensor], b: Sequence[Tensor], c: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    return [_product(a[i], b[i], c[i] if c else None, *rest[:3]) for i in range(len(a))]


def _in_full(inputs: Sequence[Any]) -> list[Any]:
    """The arguments of `gemm` that those of `gemm_plain` stand for."""
    return [*inputs, *(None, 1.0, 0.0, None, 0.0, 0.0, False, False, False)[len(inputs) - 2 :]]


def _keep_product(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, c, alpha, beta, _, alpha_imag, beta_imag, *ctx.conjugated, _ = _in_full(inputs)
    ctx.save_for_backward(a, b)
    ctx.c = None if c is None else (c.shape, c.dtype)
    ctx.alpha = complex(alpha, -alpha_imag) if alpha_imag else alpha
    ctx.beta = complex(beta, -beta_imag) if beta_imag else beta


@differentiate(_keep_product, "gemm", "gemm_plain")
def _product_gradient(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    (a, b), (conjugate_a, conjugate_b) = ctx.saved_tensors, ctx.conjugated
    found = {}
    # The keeper has conjugated both factors already.
    factor = (None, ctx.alpha.real, 0.0, None, ctx.alpha.imag, 0.0)
    narrow = gradient.to(a.dtype)
    if ctx.needed[0]:
        whole = _gemm(narrow, b.mT, *factor, False, not conjugate_b).sum_to_size(a.shape)
        found[0] = whole.conj() if conjugate_a else whole
    if ctx.needed[1]:
        whole = _gemm(a.mT, narrow, *factor, not conjugate_a, False).sum_to_size(b.shape)
        found[1] = whole.conj() if conjugate_b else whole
    if ctx.c is not None and ctx.needed[2]:
        found[2] = (gradient * ctx.beta).sum_to_size(ctx.c[0]).to(ctx.c[1])
    return found


@push_forward("gemm", "gemm_plain")
def _product_tangent(_: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    a, b, c, alpha, beta, dtype, alpha_imag, beta_imag, *flags = _in_full(inputs)
    da, db, dc = _in_full(tangents)[:3]
    if dc is None and c is not None:
        dc = torch.zeros_like(c)
    # With an alpha of zero the factors are not read, but they still give the shape.
    first = (
        (a, b, dc, 0.0, beta, dtype, 0.0)
        if da is None
        else (da, b, dc, alpha, beta, dtype, alpha_imag)
    )
    total: Tensor = _gemm(*first, beta_imag, *flags)
    if db is not None:
        total = total + _gemm(a, db, None, alpha, 0.0, dtype, alpha_imag, 0.0, *flags)
    return total


@fake("pack_weights")
def _packed(codes: Tensor, *_: Any) -> Tensor:
    return codes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


def _layer_output(
    x: Tensor, outputs: int, dtype: torch.dtype | None = None, _: Any = None, gated: bool = False
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs // 2 if gated else outputs), dtype=dtype or x.dtype)


@fake("linear")
def _linear(x: Tensor, packed: Tensor, out_features: int, *rest: Any) -> Tensor:
    return _layer_output(x, out_features, *rest[5:8])


@fake("linear_unpacked")
def _linear_unpacked(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _layer_output(x, weight.size(0), *rest[4:])


@fake("linear_of_codes")
def _linear_of_codes(codes: Tensor, *rest: Any) -> Tensor:
    return _layer_output(codes, rest[5], *rest[10:])


@fake("gather_weights")
def _gathered(packed: Tensor, rows: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((rows.size(0), columns), dtype=dtype)


@fake("linear_static", "linear_sliced")
def _linear_static(x: Tensor, packed: Tensor, out_features: int, *_: Any) -> Tensor:
    return _layer_output(x, out_features)
