"""A lookup in tables whose ids are shared out among the ranks of a group.

Each rank sends its batch's distinct ids to their owners, gets their rows back, and pools those as
small tables of its own. The backward pass sums each row's gradient first, and sends that.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from opsmith import _fused
from opsmith._dynamic import lookup
from opsmith._dynamic.ledger import Mode
from opsmith._dynamic.step import DynamicStep
from opsmith._fused import Batch
from opsmith._ops.embedding import first_order
from opsmith._ops.library import ops
from opsmith._training.backward_pass import BackwardPass
from opsmith._training.gradient import Part, Reading, sum_rows
from opsmith._training.shared_admission import transposed

_TRAIN, _EVAL, _REPEAT, _SERVE, _BACKWARD = range(5)


class Shards:
    """This rank's place in a group. A copy of a module shares it."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of process_group")
        self._name: int = self.gather(secrets.randbits(63))[0]
        self.lookups = 0

    def __deepcopy__(self, _: Any) -> "Shards":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded DynamicEmbedding cannot be pickled; save its state_dict")

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        distributed.all_gather_object(values, value, self.group)
        return values

    def exchange(self, values: Tensor, sent: Tensor, received: Tensor) -> Tensor:
        """`sent` and `received` are the lengths of the segments, [ranks, tables]."""
        out = values.new_empty((int(received.sum()), *values.shape[1:]))
        incoming, outgoing = (lengths.sum(1).tolist() for lengths in (received, sent))
        distributed.all_to_all_single(out, values, incoming, outgoing, self.group)
        return out

    def agree(self, stage: int, lookup: int, error: Exception | None = None) -> None:
        """Starts each exchange. Ranks that were at different ones would swap rows in silence."""
        own = torch.tensor([self._name, stage, lookup, error is not None], device="cpu")
        headers = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(headers, own, self.group)
        if len({tuple(header[:3].tolist()) for header in headers}) > 1:
            raise RuntimeError(
                "DynamicEmbedding: the ranks are at different lookups of sharded tables. All must "
                "make the same ones, in the same order and mode, and use the same in their loss."
            )
        if any(header[3] for header in headers):
            self.raise_together(error)

    def raise_together(self, error: Exception | None) -> NoReturn:
        """For when all ranks know that one has failed. Each would otherwise wait for the others."""
        messages = self.gather(None if error is None else str(error))
        rank = next(rank for rank, message in enumerate(messages) if message is not None)
        raise error or RuntimeError(f"{messages[rank]} (on rank {rank})")


def _ask_owners(
    shards: Shards, step: DynamicStep, ids: Batch, mode: Mode
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each id's place among its table's distinct ones, how many of those go to and come
    from each rank, [ranks, tables], and the pairs of an id and its uses that came, by table."""
    tables, error = step.tables.weights, None
    try:
        counts, distinct, uses, places = ops._shard_ids(
            tables, *ids, step.options.feature_tables, shards.size
        )
    except RuntimeError as bad_batch:
        error = bad_batch
    shards.agree(
        _REPEAT if mode.repeats else _TRAIN if mode.trains else _EVAL, shards.lookups, error
    )
    shards.lookups += 1
    asked = counts.view(len(tables), shards.size).t().contiguous()
    served = torch.empty_like(asked)
    distributed.all_to_all_single(served, asked, group=shards.group)
    pairs = transposed(torch.stack([distinct, uses], 1), asked.t())
    return places, asked, served, transposed(shards.exchange(pairs, asked, served), served)


def _serve(
    ctx: Any, module: Any, step: DynamicStep, pairs: Tensor, served: Tensor, mode: Mode
) -> Tensor:
    """The rows of the ids that came, flat, by rank and then table."""
    shards, closed, error = module._shards, module._prepared.closed, None
    bags = torch.arange(len(pairs) + 1, device="cpu")
    ids = Batch(pairs[:, 0], bags, None, served.t().flatten().tolist())
    try:
        rows, ctx.entry = lookup.read(
            module, step, ids, mode, torch.float32, closed, pairs[:, 1].int()
        )
    except RuntimeError as no_room:
        error = RuntimeError(f"{no_room}. That is in a shard, with its share of the ids and rows")
    if mode.repeats or (mode.trains and module._drops_rows):
        shards.agree(_SERVE, shards.lookups, error)
    elif error is not None:
        raise error
    return rows


def _as_tables(flat: Tensor, counts: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
    shapes = list(zip(counts, widths, strict=True))
    parts = flat.split([count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class ShardedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, scales: Tensor | None, call: Any) -> Tensor:
        module, prepared, ids, mode, wanted = call
        step = prepared.step
        places, asked, served, pairs = _ask_owners(module._shards, step, ids, mode)
        # An owner gives each id a bag of its own, and has a feature for each table.
        own = step._replace(options=step.options._replace(pooling="sum", feature_tables=()))
        widths = torch.tensor([table.size(1) for table in step.tables.weights], device="cpu")
        rows = _serve(ctx, module, own, pairs, served, mode)
        rows = transposed(
            module._shards.exchange(rows, served * widths, asked * widths), asked * widths
        )
        tables = _as_tables(rows, asked.sum(0).tolist(), widths.tolist())
        fetched = _fused.Step(
            _fused.Tables(tables, (), (), ()), step.options, step.rule, step.steps_taken, None, None
        )
        ctx.save_for_backward(places, ids.offsets, scales)
        ctx.number, ctx.lengths = module._shards.lookups, (asked * widths, served * widths)
        ctx.rest = module, own, fetched, ids.batch_sizes, wanted, prepared
        return fetched.look_up(ids._replace(indices=places), module.output_dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        places, offsets, scales = ctx.saved_tensors
        module, own, fetched, sizes, wanted, prepared = ctx.rest
        if BackwardPass.current().scaler is not None:
            raise RuntimeError(
                "DynamicEmbedding: a GradScaler would see only its own rank's shard overflow, and "
                "the ranks would drift apart. Use bfloat16 autocast, which needs no scaler."
            )
        batch, (asked, served) = Batch(places, offsets, scales, sizes), ctx.lengths
        shards, limit, found = module._shards, own.rule.max_gradient, None
        # The limit is on the gradient of the ranks' mean loss, as it is for replicas.
        limit = None if limit is None else limit * shards.size
        if ctx.needs_input_grad[1]:
            fetched = fetched._replace(rule=fetched.rule._replace(max_gradient=limit))
            found = fetched.sample_weights_gradient(batch, gradient, wanted)
        if ctx.needs_input_grad[0]:
            part = Part(batch, gradient, Reading(fetched.options, (), limit))
            sums = sum_rows([part], fetched.tables.weights).values.div_(shards.size)
            shards.agree(_BACKWARD, ctx.number)
            sums = shards.exchange(transposed(sums, asked.t()), asked, served)
            ids = ctx.entry.ids
            rows = ids._replace(indices=lookup.rows_for_backward(ctx, module, own))
            reading = Reading(own.options, (), None, prepared.frozen)
            lookup.record(ctx, module, own, Part(rows, sums, reading), prepared.changes)
        return torch.zeros(1, device="cpu"), found, None
