"""Embedding tables whose ids are any int64, which grow as ids arrive and can forget them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, distributed

from opsmith import _fused, _torch_private
from opsmith._dynamic import checkpoint, state_dict_api
from opsmith._dynamic.ledger import Ledger, Mode
from opsmith._dynamic.lookup import Lookup
from opsmith._dynamic.shards import ShardedLookup, Shards
from opsmith._dynamic.step import DynamicStep, PreparedLookup
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops
from opsmith._training.trainer import Trainer
from opsmith._training.weight import changes
from opsmith.nn import _batched
from opsmith.nn._batched import FLOAT_DTYPES, BatchSizes, Pooling, check_choice
from opsmith.nn._table import seed_or_new
from opsmith.nn._trained import TrainedTables, check_optimizer
from opsmith.optim import SGD, EmbeddingOptimizer

Eviction = Literal["lru", "lfu"]
PerTable = int | Mapping[str, int | None] | None

_MOST_ROWS = 2**31 - 1
_LEAST_COUNT_CAPACITY = 2**20


class DynamicStatistics(NamedTuple):
    """The counts of one dynamic table, or of this rank's shard of it."""

    rows: int
    admissions: int
    evictions: int
    """Rows dropped to make room."""
    expirations: int
    """Rows dropped for their age."""
    waiting: int
    """Ids that are being counted toward `min_count`."""
    map_bytes: int
    """The memory in use beyond the weights and the optimizer's state."""


class _Limits(NamedTuple):
    width: int
    max_rows: int | None
    min_count: int
    count_capacity: int
    expire_after: int | None


def _refuse_a_new_limit(name: str) -> None:
    if name in (*_Limits._fields[1:], "eviction", "init_range"):
        raise AttributeError(
            f"{name} is fixed when a DynamicEmbedding is built. To change it, build another, and "
            "load this one's state_dict."
        )


class _DynamicTable(torch.nn.Module):
    """Its one parameter is empty, and stands for the rows in freezing, clipping and hooks."""

    def __init__(self, limits: _Limits, fields: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.limits, self.fields = limits, fields
        self._anchor = torch.nn.Parameter(torch.empty(0, limits.width, dtype=dtype, device="cpu"))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.limits._asdict().items())

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_a_new_limit(name)
        changes.count += name == "training"
        super().__setattr__(name, value)

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """The module saves and loads all its tables together."""

    _load_from_state_dict = _save_to_state_dict


class DynamicEmbedding(TrainedTables):
    """Embedding tables in which any int64 is an id, and each id has a row of its own.

    It is called as `TableBatchedEmbedding` is. In training mode a lookup gives new ids their rows.
    In eval mode, or in a frozen table, an id without a row reads as zeros and gets none.

    Args:
        tables: Each table's name and width.
        pooling: How the rows of a bag combine. "none" returns one row per id.
        optimizer: One of `opsmith.optim`. Without one the tables cannot be trained.
        max_rows: The most rows that a table may have. Beyond it, new ids evict old ones.
        min_count: An id gets a row once it has occurred this often, and reads as zeros until then.
        eviction: "lru" evicts the row that has gone unused for longest, and "lfu" the one with
            the fewest uses, where older uses count for less.
        expire_after: A row is dropped once it has gone unused for this many steps.
        count_capacity: How many ids without a row are counted toward `min_count`. Beyond it, those
            seen longest ago are forgotten. The default is 2**20, or `max_rows` if that is more.
        process_group: Shard each table by id among the ranks of this group.
        features: The table that each feature reads. By default there is one feature per table.
        deferred: Accumulate backward passes, and update once in `optimizer.step()`.
        dtype: Of the weights: float32, float16 or bfloat16.
        output_dtype: Any of the same three.
        stochastic_rounding: Round updates of 16-bit weights without bias, instead of to nearest.
        init_range: A new row is uniform within this of zero.
        seed: For new rows and for rounding. By default it comes from PyTorch's generator.

    Each of the four limits is one number for all the tables, or a mapping from some of their names.
    """

    _prepared: PreparedLookup | None

    def __init__(
        self,
        tables: Mapping[str, int],
        pooling: Pooling = "sum",
        optimizer: EmbeddingOptimizer | None = None,
        max_rows: PerTable = None,
        min_count: PerTable = 1,
        eviction: Eviction = "lru",
        *,
        expire_after: PerTable = None,
        count_capacity: PerTable = None,
        process_group: distributed.ProcessGroup | None = None,
        features: Sequence[str] | None = None,
        deferred: bool = False,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        init_range: float = 0.05,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, get_args(Pooling))
        check_choice("eviction", eviction, get_args(Eviction))
        check_choice("dtype", dtype, FLOAT_DTYPES)
        check_choice("output_dtype", output_dtype, FLOAT_DTYPES)
        check_optimizer(optimizer)
        if deferred and optimizer is None:
            raise ValueError("deferred=True needs an optimizer")
        if not 0 <= init_range < 1e30:
            raise ValueError(f"init_range must be finite and not negative, got {init_range}")
        self.features = tuple(tables if features is None else features)
        limits = _checked_limits(tables, max_rows, min_count, count_capacity, expire_after)
        _batched.check_features(tables, self.features, pooling)

        feature_tables = [] if features is None else [list(tables).index(n) for n in features]
        self._options = LookupOptions(pooling, feature_tables, "ignore", ".".join(tables))
        self.optimizer, self.deferred, self.output_dtype = optimizer, deferred, output_dtype
        self.stochastic_rounding = stochastic_rounding
        self._eviction, self._init_range, self._dtype = eviction, init_range, dtype
        self._drops_rows = any(each.max_rows or each.expire_after for each in limits.values())
        self._rule_name, self._state_specs = (
            (optimizer or SGD())._name,
            (optimizer or SGD())._state_specs(),
        )
        fields = checkpoint.fields(eviction, [spec.key for spec in self._state_specs if spec])
        for counter in ("step", "seed"):
            self.register_buffer(counter, torch.tensor(0, device="cpu"))
        self._add_stand_ins()
        for name, each in limits.items():
            # Not add_module, which would refuse names such as "type" and "step".
            self._modules[name] = _DynamicTable(each, fields, dtype)

        self._given_seed = seed
        self._shards = None if process_group is None else Shards(process_group)
        self.seed.fill_(self._agreed_seed())
        self._start(self._new_tables(int(self.seed)))

    @property
    def pooling(self) -> str:
        return self._options.pooling

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
        feature_requires_grad: Tensor | None = None,
    ) -> Tensor:
        """Looks up a batch. The arguments and the result are `TableBatchedEmbedding.forward`'s."""
        compiling = torch.compiler.is_compiling()
        if _torch_private.is_exporting() or (not compiling and _torch_private.is_tracing()):
            raise RuntimeError(
                "DynamicEmbedding: its rows are not tensors, so it cannot be exported or traced. "
                "opsmith.compile takes one that is a child of the model and is called as such, "
                "but not a subclass with a forward of its own."
            )
        if not isinstance(indices, Tensor) or not isinstance(offsets, Tensor):
            kinds = f"{type(indices).__name__} and {type(offsets).__name__}"
            raise TypeError(f"indices and offsets must be tensors, got {kinds}")
        if indices.dtype == torch.uint64:
            indices = indices.view(torch.int64)
        sizes = _batched.flat_batch_sizes(batch_sizes, len(self.features))
        scales = _batched.float_sample_weights(per_sample_weights, self.pooling)
        look_up = self._outside_the_graph if compiling else self._look_up
        return look_up(_fused.Batch(indices, offsets, scales, sizes), feature_requires_grad)

    def statistics(self) -> dict[str, DynamicStatistics]:
        """Each table's rows, and how many it has admitted and dropped so far."""
        return {
            name: DynamicStatistics(*ops._dynamic_statistics(self._handle, number))
            for number, name in enumerate(self._modules)
        }

    def reset_parameters(self) -> None:
        """Empties the tables, and starts the optimizer afresh."""
        seed = self._agreed_seed()
        self._replace_tables(self._new_tables(seed))
        self.step.zero_()
        self.seed.fill_(seed)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_a_new_limit(name)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        if module is not self._modules.get(name):
            raise AttributeError(
                f"cannot set the module {name!r}: the tables are fixed when a DynamicEmbedding is "
                "built. To replace one's rows, load a state_dict."
            )

    def extra_repr(self) -> str:
        optimizer = None if self.optimizer is None else type(self.optimizer).__name__
        return f"pooling={self.pooling!r}, optimizer={optimizer}, eviction={self._eviction!r}"

    def _look_up(self, ids: _fused.Batch, wanted: Tensor | None) -> Tensor:
        if (replicas := self._trainer.replicas) is not None and torch.is_grad_enabled():
            replicas.before_lookup()
        anchor: Any = self._parameters["_anchor"]
        prepared = self._prepared
        if prepared is None or not prepared.suits(self):
            prepared = self._prepared = PreparedLookup(self)
        if not anchor.requires_grad and len(prepared.frozen) < len(self._modules):
            anchor.requires_grad_()  # The module was frozen, and then only some tables thawed.
        function: Any = Lookup if self._shards is None else ShardedLookup
        call = self, prepared, ids, Mode.now(self.training), wanted
        out: Tensor = function.apply(anchor, ids.per_sample_weights, call)
        return out

    _outside_the_graph = _torch_private.breaks_the_graph(_look_up)

    def _frozen_tables(self) -> list[int]:
        return [t for t, weight in enumerate(self._trainer.weights) if not weight.requires_grad]

    def _closed_tables(self) -> list[int]:
        """Those that admit no id."""
        tables = enumerate(self._tables.values())
        return [t for t, table in tables if not (table.training and table._anchor.requires_grad)]

    def _history(self) -> tuple[int, ...]:
        """Numbers that are equal on true replicas, and quick to find."""
        return int(self.step), *ops._dynamic_statistics(self._handle, 0)[:5]

    def _release_rows(self) -> None:
        counters: Any = self._buffers
        pending = self._trainer.pending
        self._ledger.release(pending is not None and bool(pending.parts()), counters["step"])

    def _next_step(self, rule: _fused.Rule | None = None) -> DynamicStep:
        counters: Any = self._buffers
        optimizer, steps_taken, decay = self.optimizer, counters["step"], None
        if optimizer is None:
            rule = _fused.Rule(self._rule_name, steps_taken)  # It is never applied.
        else:
            rule = optimizer._rule() if rule is None else rule
            if (bound := optimizer._global_decay_bound()) is not None:
                decay = _fused.global_decay(rule, bound, steps_taken)
        shapes = _fused.Tables(self._trainer.shapes, (), (), ())
        seed = counters["seed"] if self.stochastic_rounding else None
        return DynamicStep(shapes, self._options, rule, steps_taken, seed, decay, (), self._handle)

    # Making and replacing the tables.

    @property
    def _tables(self) -> dict[str, Any]:
        return self._modules

    @property
    def _place(self) -> checkpoint.Place:
        shards = self._shards
        return checkpoint.Place() if shards is None else checkpoint.Place(shards.rank, shards.size)

    def _settings(self) -> dict[str, Any]:
        """What must be the same on every rank."""
        return {
            "tables": [(name, table.limits) for name, table in self._tables.items()],
            "optimizer": (self._rule_name, self._state_specs),
            "eviction": self._eviction,
            "init_range": self._init_range,
            "dtype": self._dtype,
        }

    def _agreed_seed(self) -> int:
        seed = seed_or_new(self._given_seed)
        if self._shards is None:
            return seed
        ranks = self._shards.gather((seed, self._settings()))
        for rank, (_, settings) in enumerate(ranks):
            for name, first in ranks[0][1].items():
                if settings[name] != first:
                    raise ValueError(
                        f"rank 0 has {name} {first}, but rank {rank} has {settings[name]}"
                    )
        return int(ranks[0][0])

    def _new_tables(self, seed: int) -> Tensor:
        (rank, ranks), numbers = self._place, []
        for name, table in self._tables.items():
            width, max_rows, min_count, capacity, expire_after = table.limits
            if max_rows is not None and max_rows < ranks:
                raise ValueError(f"max_rows of table {name!r} is {max_rows}, for {ranks} ranks")
            share = -1 if max_rows is None else (max_rows + rank) // ranks
            numbers += [width, share, min_count, capacity, expire_after or -1]
        squares, momentum, row_steps = self._state_specs
        state = momentum or squares
        like = (self._dtype, torch.float32 if state is None else state.dtype)
        handle: Tensor = ops._dynamic_create(
            *(torch.empty(0, dtype=dtype, device="cpu") for dtype in like),
            self._options.names,
            numbers,
            self._eviction,
            self._init_range,
            seed,
            self._rule_name,
            row_steps is not None,
        )
        return handle

    def _start(self, handle: Tensor) -> None:
        tables = self._tables.values()
        for module in (self, *tables):
            _torch_private.expect_no_stand_ins_in_checkpoints(module)
        shapes = [torch.empty((), device="cpu").expand(_MOST_ROWS, t.limits.width) for t in tables]
        self._trainer = Trainer(self, [table._anchor for table in tables], shapes)
        for number, table in enumerate(tables):
            self._trainer.watch(number, table._anchor)
        state_dict_api.watch(DynamicEmbedding, _DynamicTable)
        self._replace_tables(handle)

    def _replace_tables(self, handle: Tensor) -> None:
        # A gradient that waits for its step names rows of the old tables.
        self._trainer.discard_pending()
        self._handle, self._ledger = handle, Ledger()
        self._prepared = None

    def _state_of(self, handle: Tensor, name: str) -> checkpoint.State:
        tensors = ops._dynamic_save(handle, list(self._tables).index(name))
        return dict(zip(self._tables[name].fields, tensors, strict=True))

    def _tables_from(self, states: Callable[[str], checkpoint.State], seed: int) -> Tensor:
        handle = self._new_tables(seed)
        for number, name in enumerate(self._tables):
            ops._dynamic_restore(handle, number, list(states(name).values()))
        return handle

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DynamicEmbedding":
        sample = fn(torch.empty(1, dtype=self._dtype, device="cpu"))
        if not sample.is_cpu or sample.is_shared():
            raise RuntimeError(
                "DynamicEmbedding: its tables stay in this process's own memory on the CPU. Move "
                "the model's other modules one by one."
            )
        if sample.dtype != self._dtype:
            check_choice("the dtype of a DynamicEmbedding", sample.dtype, FLOAT_DTYPES)
            state, self._dtype = self.state_dict(), sample.dtype
            self.load_state_dict(state)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_ledger"], state["_prepared"]
        return state | {"_handle": {n: self._state_of(self._handle, n) for n in self._tables}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(self._tables_from(state["_handle"].__getitem__, int(self.seed)))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The rows are copies, so the counters must not run on without them.
        destination.update({prefix + name: n.clone() for name, n in self.named_buffers()})
        for name in self._tables:
            for field, tensor in self._state_of(self._handle, name).items():
                destination[f"{prefix}{name}.{field}{self._place.suffix}"] = tensor

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        metadata, strict, missing, unexpected, errors = rest
        step, seed = (int(state_dict.get(prefix + n, own)) for n, own in self.named_buffers())
        empty, states = self._new_tables(seed), {}
        try:
            for name, table in self._tables.items():
                start = f"{prefix}{name}."
                given = {k[len(start) :]: v for k, v in state_dict.items() if k.startswith(start)}
                unexpected += (
                    start + key for key in given if checkpoint.split_key(key)[0] not in table.fields
                )
                like = self._state_of(empty, name)
                try:
                    states[name], lacking = checkpoint.state_for(
                        self._place, given, like, step, table.limits.max_rows
                    )
                except RuntimeError as error:
                    raise RuntimeError(f"cannot load the table {start[:-1]!r}: {error}") from None
                missing += (start + key for key in lacking)
            if any(states.values()) or seed != self.seed:
                kept = self._handle
                self._replace_tables(
                    self._tables_from(lambda name: states[name] or self._state_of(kept, name), seed)
                )
        except RuntimeError as error:
            errors.append(str(error))
            return
        # Assigning would make the next step change the caller's dictionary.
        metadata = {**metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )


def _for_each_table(setting: str, given: PerTable, names: Sequence[str]) -> dict[str, int | None]:
    values = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    found: dict[str, int | None] = dict.fromkeys(names)
    for name, value in values.items():
        if name not in found:
            raise ValueError(f"{setting} names {name!r}, which is not one of the tables")
        found[name] = None if value is None else _positive(f"{setting} of table {name!r}", value)
    return found


def _positive(subject: str, value: Any) -> int:
    if not hasattr(value, "__index__") or not 1 <= value <= _MOST_ROWS:
        raise ValueError(f"{subject} must be an integer from 1 to {_MOST_ROWS}, got {value!r}")
    return operator.index(value)


def _checked_limits(tables: Mapping[str, int], *settings: PerTable) -> dict[str, _Limits]:
    max_rows, min_count, capacity, expire_after = (
        _for_each_table(name, given, list(tables))
        for name, given in zip(_Limits._fields[1:], settings, strict=True)
    )
    return {
        name: _Limits(
            _positive(f"the width of table {name!r}", width),
            max_rows[name],
            min_count[name] or 1,
            capacity[name] or max(_LEAST_COUNT_CAPACITY, max_rows[name] or 0),
            expire_after[name],
        )
        for name, width in tables.items()
    }
