"""Fake kernels of the embedding operators, and the lookup with ordinary gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith import _contract
from opsmith._ops.library import fake, gives_integers, library, ops, returns_nothing
from opsmith._torch_private import keep_out_of_cuda_graphs


class LookupOptions(NamedTuple):
    """The arguments that every embedding operator takes, in their order."""

    pooling: str
    feature_tables: Sequence[int]
    bounds_check: str
    names: str
    """For error messages, joined with dots."""


returns_nothing(
    "embedding_update", "embedding_dense_gradient", "embedding_initialize", "bounds_check_indices"
)
keep_out_of_cuda_graphs(ops.embedding_update.default)
keep_out_of_cuda_graphs(ops.embedding_initialize.default)
gives_integers(
    "_dynamic_admit", "_dynamic_create", "_dynamic_statistics", "_shard_ids", "_shard_of"
)


def output_shape(
    widths: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    batch_sizes: Sequence[int],
    pooling: str,
) -> list[int]:
    """Of a lookup whose features have these widths."""
    if pooling == "none":
        return [indices.size(0), widths[0]]
    if batch_sizes:
        ranks = len(batch_sizes) // len(widths)
        return [sum(size * widths[i // ranks] for i, size in enumerate(batch_sizes))]
    return [(offsets.size(0) - 1) // len(widths), sum(widths)]


@fake("embedding_forward")
def _fake_forward(
    weights: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    batch_sizes: Sequence[int] = (),
    pooling: str = "sum",
    feature_tables: Sequence[int] = (),
    bounds_check: str = "fatal",
    names: str = "",
    output_dtype: torch.dtype | None = None,
    row_steps: Sequence[Tensor] | None = None,
    global_decay: Tensor | None = None,
    padding_rows: Sequence[int] = (),
) -> Tensor:
    widths = [weights[table].size(1) for table in feature_tables or range(len(weights))]
    shape = output_shape(widths, indices, offsets, batch_sizes, pooling)
    return weights[0].new_empty(shape, dtype=output_dtype or torch.float32)


# A tag holds for every call of an operator. So a compiler gets the lookup under global decay, which
# reads the step count on the host, by another name.
library.define(
    "_decayed_embedding_forward(Tensor[] weights, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights, SymInt[] batch_sizes, str pooling, int[] feature_tables, "
    "str bounds_check, str names, ScalarType output_dtype, Tensor[] row_steps, "
    "Tensor global_decay, int[] padding_rows) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
library.impl(
    "_decayed_embedding_forward", ops.embedding_forward.default, "CompositeExplicitAutograd"
)
fake("_decayed_embedding_forward")(_fake_forward)
_contract.enforce(library, ops._decayed_embedding_forward.default, differentiable=True)


@fake("embedding_sample_weights_gradient")
def _fake_sample_weights_gradient(
    gradient: Tensor, weights: Sequence[Tensor], indices: Tensor, *_: Any, **__: Any
) -> Tensor:
    return gradient.new_empty(indices.shape, dtype=torch.float32)


class _NoDerivative(torch.autograd.Function):
    """Passes on its first argument, which depends on the others in a way that has no formula."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *_: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError("embedding lookup: its gradient cannot be differentiated again")


def first_order(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Makes a lookup's gradients raise if they are differentiated again.

    PyTorch's `once_differentiable` does so only if the incoming gradient has a history. But the
    tables' gradient also depends on the per-sample weights, and theirs on the tables.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, gradient: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, gradient)
        with torch.no_grad():
            results = backward(ctx, gradient)
        sources = [t for t in (gradient, *ctx.saved_tensors) if t is not None]
        return tuple(r if r is None else _NoDerivative.apply(r, *sources) for r in results)

    return guarded


class _DenseLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        arguments: tuple[Any, ...],
        feature_requires_grad: Tensor | None,
        per_sample_weights: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        indices, offsets, ctx.batch_sizes, ctx.options, output_dtype, ctx.padding_rows = arguments
        ctx.tables = [(table.shape, table.dtype) for table in weights]
        # Only the per-sample weights' gradient reads the tables.
        read = weights if ctx.needs_input_grad[2] else ()
        ctx.save_for_backward(indices, offsets, feature_requires_grad, per_sample_weights, *read)
        out: Tensor = ops.embedding_forward(
            weights,
            indices,
            offsets,
            per_sample_weights,
            ctx.batch_sizes,
            *ctx.options,
            output_dtype,
            padding_rows=ctx.padding_rows,
        )
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, feature_requires_grad, per_sample_weights, *weights = ctx.saved_tensors
        lookup = (ctx.batch_sizes, *ctx.options)
        sample_weights_gradient = None
        if ctx.needs_input_grad[2]:
            sample_weights_gradient = ops.embedding_sample_weights_gradient(
                gradient,
                weights,
                indices,
                offsets,
                *lookup,
                feature_requires_grad,
                padding_rows=ctx.padding_rows,
            )
        table_gradients: list[Tensor | None] = [None] * len(ctx.tables)
        if any(ctx.needs_input_grad[3:]):
            table_gradients = [
                gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.tables
            ]
            ops.embedding_dense_gradient(
                table_gradients,
                gradient,
                indices,
                offsets,
                per_sample_weights,
                *lookup,
                ctx.padding_rows,
            )
        return None, None, sample_weights_gradient, *table_gradients


def _lookup(
    weights: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    batch_sizes: Sequence[int] = (),
    pooling: str = "sum",
    feature_tables: Sequence[int] = (),
    bounds_check: str = "fatal",
    names: str = "",
    output_dtype: torch.dtype | None = None,
    feature_requires_grad: Tensor | None = None,
    padding_rows: Sequence[int] = (),
) -> Tensor:
    options = LookupOptions(pooling, feature_tables, bounds_check, names)
    arguments = (indices, offsets, batch_sizes, options, output_dtype, padding_rows)
    out: Tensor = _DenseLookup.apply(arguments, feature_requires_grad, per_sample_weights, *weights)
    return out


# A name of its own, so that fused training does not pay for a Python autograd kernel.
library.define(
    "embedding_lookup(Tensor[] weights, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights=None, SymInt[] batch_sizes=[], str pooling='sum', "
    "int[] feature_tables=[], str bounds_check='fatal', str names='', "
    "ScalarType? output_dtype=None, Tensor? feature_requires_grad=None, "
    "int[] padding_rows=[]) -> Tensor"
)
library.impl("embedding_lookup", _lookup, "CompositeImplicitAutograd")
