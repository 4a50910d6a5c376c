"""FBGEMM's lookups and gradients, on opsmith's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opsmith import _fused, _memory
from opsmith._ops.embedding import LookupOptions, first_order
from opsmith._ops.library import direct, ops
from opsmith._torch_private import increment_versions
from opsmith.fbgemm import _packing
from opsmith.fbgemm._packing import Flat, Lookup, TableLayout

_look_up = direct(ops.embedding_forward.default)
_add_gradients = direct(ops.embedding_dense_gradient.default)


class _Prepared(NamedTuple):
    signature: object
    layout: TableLayout
    tables: _fused.Tables
    steps_taken: Tensor
    """Stands in for FBGEMM's count where it keeps none."""


# Splitting a hundred tables would take longer than a small step, so it is done once per module.
_prepared = WeakIdKeyDictionary()


def _count(value: int) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")


def _prepare(lookup: Lookup, *states: Flat | None) -> _Prepared:
    """`states` are the squares, the momentum and the row steps."""
    flats = (lookup.weights, *states)
    places = [f and (f.buffer.data_ptr(), f.buffer.numel(), f.buffer.dtype, f[1:]) for f in flats]
    signature = (places, lookup.columns_before, lookup.rows_before)
    known: _Prepared | None = _prepared.get(lookup.weights.buffer)
    if known is None or known.signature != signature:
        layout = TableLayout.of(lookup)
        for flat in filter(None, flats):
            _memory.use_huge_pages(flat.buffer.data)
        steps_taken = _count(0) if known is None else known.steps_taken
        known = _Prepared(signature, layout, _fused.Tables(*map(layout.split, flats)), steps_taken)
        _prepared[lookup.weights.buffer] = known
    return known


def _options(lookup: Lookup, layout: TableLayout) -> LookupOptions:
    # Repairing is the job of bounds_check_indices, which FBGEMM's module has called by now.
    return LookupOptions(lookup.pooling, layout.feature_tables, "fatal", "")


def fused_lookup(optimizer: str, *arguments: Any) -> Tensor:
    lookup, training = _packing.fused_lookup(optimizer, *arguments)
    states = (training.squares, training.momentum, training.row_steps)
    prepared = _prepare(lookup, *states)
    steps_taken = _count(training.step - 1) if training.step > 0 else prepared.steps_taken
    seed = decay = None
    if training.stochastic_rounding and lookup.weights.buffer.dtype != torch.float32:
        # Reads the seed without drawing, which would shift the program's own random numbers.
        seed = torch.tensor(torch.initial_seed() % 2**63, device="cpu")
    if training.global_decay_bound is not None:
        decay = _fused.global_decay(training.rule, training.global_decay_bound, steps_taken)
    options = _options(lookup, prepared.layout)
    step = _fused.Step(prepared.tables, options, training.rule, steps_taken, seed, decay)
    out: Tensor = _FusedLookup.apply(
        training.anchor, lookup.batch.per_sample_weights, (lookup, step, states)
    )
    return out


class _FusedLookup(torch.autograd.Function):
    """As in FBGEMM, each lookup updates its tables as soon as its own gradient arrives."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        scales: Tensor | None,
        call: tuple[Lookup, _fused.Step, Sequence[Flat | None]],
    ) -> Tensor:
        lookup, step, _ = ctx.call = call
        ctx.save_for_backward(*lookup.batch[:3])
        return step.look_up(lookup.batch, lookup.output_dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        lookup, step, states = ctx.call
        indices, offsets, scales = ctx.saved_tensors
        batch = _fused.Batch(indices, offsets, scales, lookup.batch.batch_sizes)
        scales_gradient = None
        if ctx.needs_input_grad[1]:
            wanted = lookup.feature_requires_grad
            scales_gradient = step.sample_weights_gradient(batch, gradient, wanted)
        if ctx.needs_input_grad[0]:
            step.apply([batch], [gradient])
            # The tables share only their memory with FBGEMM's buffers, and not their versions.
            increment_versions([flat.buffer for flat in (lookup.weights, *states) if flat])
        return None, scales_gradient, None


class _DenseLookup(torch.autograd.Function):
    """`embedding_lookup` on slices would give each table a gradient the size of the buffer."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, scales: Tensor | None, lookup: Lookup) -> Tensor:
        ctx.lookup, ctx.prepared = lookup, _prepare(lookup, None, None, None)
        ctx.options = _options(lookup, ctx.prepared.layout)
        # Saving the tables makes autograd notice a change before the scales' gradient reads them.
        ctx.save_for_backward(*lookup.batch[:3], weights if ctx.needs_input_grad[1] else None)
        out: Tensor = _look_up(
            ctx.prepared.tables.weights, *lookup.batch, *ctx.options, lookup.output_dtype
        )
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        indices, offsets, scales, _ = ctx.saved_tensors
        lookup: Lookup = ctx.lookup
        rest = (lookup.batch.batch_sizes, *ctx.options)
        weights_gradient = scales_gradient = None
        if ctx.needs_input_grad[0]:
            buffer = lookup.weights.buffer
            weights_gradient = _memory.empty(buffer.shape, buffer.dtype).zero_()
            parts = ctx.prepared.layout.split(lookup.weights._replace(buffer=weights_gradient))
            _add_gradients(parts, gradient, indices, offsets, scales, *rest)
        if ctx.needs_input_grad[1]:
            tables, wanted = ctx.prepared.tables.weights, lookup.feature_requires_grad
            scales_gradient = ops.embedding_sample_weights_gradient(
                gradient, tables, indices, offsets, *rest, wanted
            )
        return weights_gradient, scales_gradient, None


def dense_lookup(*arguments: Any) -> Tensor:
    lookup = _packing.dense_lookup(*arguments)
    out: Tensor = _DenseLookup.apply(lookup.weights.buffer, lookup.batch.per_sample_weights, lookup)
    return out
