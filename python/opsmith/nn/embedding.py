"""Many embedding tables, looked up and trained in one call."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor

from opsmith import _fused, _gpu_checks, _memory, _torch_private
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops
from opsmith._training import lookup
from opsmith._training.trainer import Trainer
from opsmith.nn import _batched
from opsmith.nn._batched import FLOAT_DTYPES, BatchSizes, BoundsCheck, Pooling, check_choice
from opsmith.nn._table import Start, Table, padding_row, seed_or_new
from opsmith.nn._trained import TrainedTables, check_optimizer
from opsmith.optim import EmbeddingOptimizer, StateSpec


class TableBatchedEmbedding(TrainedTables):
    """Many embedding tables, looked up and trained in one call.

    Args:
        tables: Each table's name and `(rows, width)`, or a weight tensor to use without copying.
            A parameter stays tied to the other modules that hold it.
        pooling: How the rows of a bag combine. "none" returns one row per id.
        optimizer: One of `opsmith.optim`, which updates the tables at the end of `backward()`.
            Without one, they get dense gradients, for any `torch.optim` optimizer.
        features: The table that each feature reads. By default there is one feature per table.
        deferred: Accumulate backward passes, and update once in `optimizer.step()`.
        padding_idx: As `nn.EmbeddingBag`'s: an id that pooling leaves out and that gets no
            gradient. Give one for all the tables, or a mapping from some of their names.
        dtype: Of new weights: float32, float16 or bfloat16.
        output_dtype: Any of the same three.
        bounds_check: "fatal" raises on a bad id or offset. "warning" and "ignore" repair it, and
            skip id -1.
        stochastic_rounding: Round updates of 16-bit weights without bias, instead of to nearest.
        init_range: New weights are uniform within this of zero. The default is `1 / sqrt(rows)`.
        seed: For initialisation and rounding. By default it comes from PyTorch's generator.
        device: Of new weights.
    """

    _given_seed: int | None = None

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int] | Tensor],
        pooling: Pooling = "sum",
        optimizer: EmbeddingOptimizer | None = None,
        *,
        features: Sequence[str] | None = None,
        deferred: bool = False,
        padding_idx: int | Mapping[str, int | None] | None = None,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: BoundsCheck = "fatal",
        stochastic_rounding: bool = True,
        init_range: float | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, get_args(Pooling))
        check_choice("bounds_check", bounds_check, get_args(BoundsCheck))
        check_choice("dtype", dtype, FLOAT_DTYPES)
        check_choice("output_dtype", output_dtype, FLOAT_DTYPES)
        check_optimizer(
            optimizer,
            ". To use a torch.optim optimizer, leave it out and give that optimizer the module's "
            "parameters.",
        )
        if deferred and optimizer is None:
            raise ValueError("deferred=True needs an optimizer; dense gradients accumulate anyway")
        self.features = tuple(tables if features is None else features)
        shapes = _checked_shapes(tables)
        _batched.check_features(
            {n: shape[1] for n, shape in shapes.items()}, self.features, pooling
        )
        padding = _padding_rows(shapes, padding_idx)

        numbers = {name: number for number, name in enumerate(tables)}
        feature_tables = [] if features is None else [numbers[name] for name in features]
        self._options = LookupOptions(pooling, feature_tables, bounds_check, ".".join(tables))
        self.optimizer = optimizer
        self.deferred = deferred
        self.output_dtype = output_dtype
        self.stochastic_rounding = stochastic_rounding
        self._state_specs = None if optimizer is None else optimizer._state_specs()

        self._given_seed, seed = seed, seed_or_new(seed)
        if optimizer is not None:
            self.register_buffer("step", torch.tensor(0))
            self.register_buffer("seed", torch.tensor(seed))
            self._add_stand_ins()
        bounds = None if init_range is None else (-init_range, init_range)
        for number, (name, given) in enumerate(tables.items()):
            weight = given if isinstance(given, Tensor) else _memory.empty(given, dtype, device)
            start = Start(bounds, self._given_seed, number)
            table = Table(weight, self._state_specs, start, padding[name])
            if weight is not given:
                table._draw(seed)
            # Not add_module, which would refuse names such as "type" and "step".
            self._modules[name] = table
        if optimizer is not None:
            self._start_training()

    @classmethod
    def from_embedding_bags(
        cls,
        bags: Mapping[str, torch.nn.EmbeddingBag] | Sequence[torch.nn.EmbeddingBag],
        optimizer: EmbeddingOptimizer | None = None,
        **options: Any,
    ) -> "TableBatchedEmbedding":
        """Copies `nn.EmbeddingBag`s. The tables of a list are named "0", "1", and so on."""
        named = dict(bags.items() if hasattr(bags, "items") else enumerate(bags))
        for name, bag in named.items():
            if bag.max_norm is not None or bag.scale_grad_by_freq:
                raise ValueError(
                    f"bag {name!r} uses max_norm or scale_grad_by_freq, which have no equivalent"
                )
            if optimizer is not None and not bag.weight.requires_grad:
                raise ValueError(f"bag {name!r} is frozen, but the optimizer would train it")
        if optimizer is not None and len({bag.weight for bag in named.values()}) < len(named):
            raise ValueError(
                "two bags share a weight, but an optimizer needs each table once. Give one of "
                "them, and name it twice in `features`."
            )
        modes = sorted({bag.mode for bag in named.values()})
        if modes not in (["sum"], ["mean"]):
            raise ValueError(f"the bags must all have mode 'sum', or all 'mean', got {modes}")
        dtype = options.get("dtype")

        @functools.cache  # Bags that share a weight go on sharing its copy.
        def copy_of(weight: Tensor) -> Tensor:
            rows = _memory.empty(weight.shape, dtype or weight.dtype, weight.device)
            return torch.nn.Parameter(rows.copy_(weight.detach()))

        weights = {str(name): copy_of(bag.weight) for name, bag in named.items()}
        options.setdefault("padding_idx", {str(n): bag.padding_idx for n, bag in named.items()})
        module = cls(weights, cast(Pooling, modes[0]), optimizer, **options)
        if optimizer is None:
            for weight, bag in zip(module.weights.values(), named.values(), strict=True):
                weight.requires_grad_(bag.weight.requires_grad)
        return module

    @property
    def pooling(self) -> str:
        return self._options.pooling

    @property
    def weights(self) -> dict[str, Tensor]:
        """Each table's weight, by name."""
        tables = cast(dict[str, Table], self._modules)
        weights: dict[str, Tensor] = {name: table.weight for name, table in tables.items()}
        return _batched.by_name(weights, lambda name, new: setattr(tables[name], "weight", new))

    @property
    def _padding_rows(self) -> Sequence[int]:
        tables: Any = self._modules.values()
        rows = [table.padding_idx for table in tables]
        if rows.count(None) == len(rows):
            return ()
        return [-1 if row is None else row for row in rows]

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
        feature_requires_grad: Tensor | None = None,
    ) -> Tensor:
        """Looks up a batch.

        Args:
            indices: All ids, feature by feature and then sample by sample.
            offsets: Where each bag starts, in the same order, and then `len(indices)`.
            per_sample_weights: A factor for each id.
            batch_sizes: Each feature's own number of bags, or a list of them with one per rank.
            feature_requires_grad: An integer per feature. Zero gives its per-sample weights a
                zero gradient.

        Returns:
            `[samples, sum of the features' widths]`. With `batch_sizes` it is flat, by rank, then
            feature, then bag. Without pooling it is `[len(indices), width]`.
        """
        sizes = _batched.flat_batch_sizes(batch_sizes, len(self.features))
        per_sample_weights = _batched.float_sample_weights(per_sample_weights, self.pooling)
        batch = _fused.Batch(indices, offsets, per_sample_weights, sizes)

        if self.optimizer is None:
            return self._look_up_with_dense_gradients(batch, feature_requires_grad)
        if _torch_private.is_exporting() and self.optimizer._global_decay_bound() is None:
            # An exported program has no optimizer, so its tables are ordinary parameters.
            return self._look_up_with_dense_gradients(batch, feature_requires_grad)
        if not torch.is_grad_enabled() or _torch_private.is_exporting():
            return self._next_step().look_up(batch, self.output_dtype)
        return lookup.look_up_and_train(self, batch, feature_requires_grad)

    def reset_parameters(self) -> None:
        """Draws new weights and starts the optimizer afresh, as is needed after `to_empty`."""
        seed = seed_or_new(self._given_seed)
        for table in self._modules.values():
            cast(Table, table)._reset(seed)
        if self.optimizer is not None:
            self._trainer.discard_pending()
            self._anchor.detach().zero_()
            _gpu_checks.uncount_refused_steps()
            self.step.zero_()
            self.seed.fill_(seed)

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        if module is not self._modules.get(name):
            raise AttributeError(
                f"cannot set the module {name!r}: the tables are fixed when a "
                "TableBatchedEmbedding is built. To replace one's rows, assign to its weight."
            )

    def extra_repr(self) -> str:
        optimizer = None if self.optimizer is None else type(self.optimizer).__name__
        return f"pooling={self.pooling!r}, optimizer={optimizer}, deferred={self.deferred}"

    def _look_up_with_dense_gradients(self, batch: _fused.Batch, wanted: Tensor | None) -> Tensor:
        weights = list(self.weights.values())
        out: Tensor = ops.embedding_lookup(
            weights, *batch, *self._options, self.output_dtype, wanted, self._padding_rows
        )
        return out

    def _rows_as_read(self, name: str, ids: Tensor) -> Tensor:
        """What the next lookup would give for these rows. Under global decay it is not stored."""
        table, step = cast(Table, self._modules[name]), self._next_step()
        ids = ids.to(table.weight.device)
        decayed: Tensor = ops.embedding_forward(
            [table.weight.detach()],
            ids,
            ids.new_tensor([0, len(ids)]),
            pooling="none",
            row_steps=[table.last_step],
            global_decay=step.global_decay,
        )
        return decayed

    def _next_step(self, rule: _fused.Rule | None = None) -> _fused.Step:
        # Through the dictionaries: Module.__getattr__ would cost a microsecond per tensor.
        tables: Any = self._modules.values()
        counters: Any = self._buffers
        optimizer: Any = self.optimizer

        def state(spec: StateSpec | None) -> list[Tensor]:
            return [] if spec is None else [table._buffers[spec.key] for table in tables]

        try:
            weights = [table._parameters["weight"] for table in tables]
        except KeyError:
            raise RuntimeError(
                "TableBatchedEmbedding: a table's weight is computed from other tensors, as after "
                "pruning or a parametrization, so the fused optimizer cannot train it. Remove "
                "that, or build the module without an optimizer."
            ) from None
        rule = optimizer._rule() if rule is None else rule
        steps_taken = counters["step"]
        decay_bound = optimizer._global_decay_bound()
        return _fused.Step(
            _fused.Tables(weights, *[state(spec) for spec in self._state_specs or ()]),
            self._options,
            rule,
            steps_taken,
            counters["seed"] if self.stochastic_rounding else None,
            None if decay_bound is None else _fused.global_decay(rule, decay_bound, steps_taken),
            self._padding_rows,
        )

    def _start_training(self) -> None:
        self._place_own_tensors()
        _torch_private.expect_no_stand_ins_in_checkpoints(self)
        self._trainer = Trainer(self, list(self.weights.values()))
        self._trainer_number = torch.tensor(self._trainer.number, device="cpu")
        for number, table in enumerate(cast(dict[str, Table], self._modules).values()):
            table._on_new_weight = functools.partial(self._trainer.watch, number)
            table._settle()

    def _place_own_tensors(self) -> None:
        # The host reads `step` and `seed` for each update, and must not wait for a GPU to do so.
        for name, counter in self._buffers.items():
            if counter is not None and counter.is_cuda:
                self._buffers[name] = counter.cpu()
        # DistributedDataParallel refuses a model whose parameters are on two kinds of device.
        table = next(next(self.children()).parameters())
        for stand_in in self._parameters.values():
            if type(stand_in) is torch.nn.Parameter and stand_in.is_cpu and table.is_cuda:
                stand_in.data = stand_in.data.to(table.device)

    def _apply(
        self, fn: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> "TableBatchedEmbedding":
        _gpu_checks.uncount_refused_steps()
        super()._apply(fn, recurse)
        self._place_own_tensors()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.optimizer is None:
            return
        if "_gradient" not in self._parameters:  # Release 0.1.0 froze tables through the anchor.
            is_trained = self._anchor.requires_grad
            self._add_stand_ins()
            self.requires_grad_(is_trained)
        self._start_training()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)
        self._place_own_tensors()


def _checked_shapes(tables: Mapping[str, tuple[int, int] | Tensor]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, table in tables.items():
        shape = tuple(table.shape if isinstance(table, Tensor) else map(operator.index, table))
        if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
            raise ValueError(f"table {name!r} must be (rows >= 0, width >= 1), got {shape}")
        if isinstance(table, Tensor):
            check_choice(f"the dtype of table {name!r}", table.dtype, FLOAT_DTYPES)
        shapes[name] = shape
    return shapes


def _padding_rows(
    shapes: Mapping[str, tuple[int, ...]], padding_idx: int | Mapping[str, int | None] | None
) -> dict[str, int | None]:
    given = padding_idx if isinstance(padding_idx, Mapping) else dict.fromkeys(shapes, padding_idx)
    found: dict[str, int | None] = dict.fromkeys(shapes)
    for name, row in given.items():
        if name not in shapes:
            raise ValueError(f"padding_idx names {name!r}, which is not one of the tables")
        found[name] = padding_row(row, shapes[name][0], f"table {name!r}")
    return found
