"""Products of plain tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith._epilogue import Activation, Clamp, finished
from opsmith._ops.library import direct, ops

_forward = direct(ops.gemm.default)
_plain = direct(ops.gemm_plain.default)
_into = direct(ops.gemm_into.default)
_batch = direct(ops.gemm_batch.default)
_linear = direct(ops.linear_unpacked.default)


def _has_conjugate(a: Tensor, b: Tensor) -> bool:
    return a.is_complex() and not torch.compiler.is_compiling() and (a.is_conj() or b.is_conj())


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    int8x4: bool = False,
) -> Tensor:
    """`alpha * a @ b + beta * c`, for matrices or batches of them with any strides.

    Transposed and conjugated views are read as they are. An input that is one matrix is shared by
    the batch. If `beta` is zero, `c` is not read; if `alpha` is, `a` and `b` are not.

    Args:
        out_dtype: For float32, float16 and bfloat16 inputs, any of those. int8 gives int32.
        out: Where to write the result, with no gradient. It may be or overlap any input.
        int8x4: `a` and `b` are int32, and each element is four int8 that follow along k.
    """
    if (
        (c is None and out_dtype is None and out is None)
        and alpha == 1
        and not (beta or int8x4 or _has_conjugate(a, b))
    ):
        # Unboxing the other arguments would take longer than a product of 32 x 32 matrices.
        product: Tensor = _plain(a, b)
        return product

    eager = not torch.compiler.is_compiling()
    conjugated = (eager and a.is_conj(), eager and b.is_conj())
    a, b = a.conj() if conjugated[0] else a, b.conj() if conjugated[1] else b
    rest = (alpha.imag, beta.imag, *conjugated, int8x4)
    if out is None:
        result: Tensor = _forward(a, b, c, alpha.real, beta.real, out_dtype, *rest)
        return result

    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (a, b, c)):
        raise ValueError("gemm: out= has no gradient; leave it out, or use torch.no_grad()")
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"gemm: out_dtype is {out_dtype}, but out is {out.dtype}")
    if eager or not out.is_complex():
        _into(out, a, b, c, alpha.real, beta.real, *rest)
        return out
    # Inductor cannot compile an operator that writes to a complex argument.
    result = _forward(a, b, c, alpha.real, beta.real, out.dtype, *rest)
    if result.shape != out.shape:
        raise ValueError(f"gemm: out must have shape {list(result.shape)}, got {list(out.shape)}")
    return out.copy_(result)


def gemm_batch(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    c: Sequence[Tensor] = (),
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out_dtype: torch.dtype | None = None,
    int8x4: bool = False,
) -> list[Tensor]:
    """`gemm` of each pair, in one call. The shapes may differ."""
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*a, *b, *c)):
        addends: Sequence[Tensor | None] = c or (None,) * len(a)
        operands = zip(a, b, addends, strict=True)
        return [gemm(*each, alpha=alpha, beta=beta, out_dtype=out_dtype) for each in operands]
    results: list[Tensor] = _batch(
        a, b, c, alpha.real, beta.real, out_dtype, alpha.imag, beta.imag, int8x4
    )
    return results


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    clamp: Clamp = (None, None),
    out_dtype: torch.dtype | None = None,
    activation: Activation = None,
    gated: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias + residual).clamp(*clamp)` in one pass, summed in float32.

    If `gated`, the activation of the first half of the outputs multiplies the second half, and the
    residual is added to that product.

    Each tensor is float32, float16 or bfloat16. For weights that do not change,
    `nn.QuantizedLinear` is faster. With a gradient to compute, the steps run one by one.
    """
    added = [t for t in (bias, residual) if t is not None]
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, weight, *added)):
        rows = x.unsqueeze(0).flatten(0, -2)
        y = gemm(rows.float(), weight.float().T).view(*x.shape[:-1], weight.size(0))
        y = y if bias is None else y + bias
        return finished(y, residual, clamp, out_dtype or x.dtype, activation, gated)
    result: Tensor = _linear(x, weight, bias, residual, *clamp, out_dtype, activation, gated)
    return result
