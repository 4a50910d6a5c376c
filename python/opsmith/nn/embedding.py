"""Many embedding tables, looked up and trained in one call."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor

from opsmith import _fused, _memory
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops
from opsmith.nn import _batched
from opsmith.nn._batched import FLOAT_DTYPES, BatchSizes, BoundsCheck, Pooling, check_choice
from opsmith.nn._table import Table
from opsmith.optim import EmbeddingOptimizer, StateSpec


class TableBatchedEmbedding(torch.nn.Module):
    """Many embedding tables, looked up and trained in one call.

    Args:
        tables: Each table's name and `(rows, width)`, or a weight tensor to use without copying.
        pooling: How the rows of a bag combine. "none" returns one row per id.
        optimizer: One of `opsmith.optim`, which updates the tables during backward. Without one,
            the tables are parameters and get dense gradients, for any `torch.optim` optimizer.
        features: The table that each feature reads. By default there is one feature per table.
        deferred: Accumulate backward passes, and update once in `optimizer.step()`.
        dtype: Of new weights: float32, float16 or bfloat16.
        output_dtype: Any of the same three.
        bounds_check: "fatal" raises on a bad id or offset. "warning" and "ignore" repair it, and
            skip id -1.
        stochastic_rounding: Round updates of 16-bit weights without bias, instead of to nearest.
        init_range: New weights are uniform within this of zero. The default is `1 / sqrt(rows)`.
        seed: For initialisation and rounding. By default it comes from PyTorch's generator.
        device: Of new weights.
    """

    step: Tensor
    seed: Tensor

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int] | Tensor],
        pooling: Pooling = "sum",
        optimizer: EmbeddingOptimizer | None = None,
        *,
        features: Sequence[str] | None = None,
        deferred: bool = False,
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
        if optimizer is not None and not isinstance(optimizer, EmbeddingOptimizer):
            raise TypeError(
                f"optimizer must be one of opsmith.optim, got {optimizer!r}. To use a torch.optim "
                "optimizer, leave it out and give that optimizer the module's parameters."
            )
        if deferred and optimizer is None:
            raise ValueError("deferred=True needs an optimizer; dense gradients accumulate anyway")
        self.features = tuple(tables if features is None else features)
        _check_tables(tables, self.features, pooling)

        numbers = {name: number for number, name in enumerate(tables)}
        feature_tables = [] if features is None else [numbers[name] for name in features]
        self._options = LookupOptions(pooling, feature_tables, bounds_check, ".".join(tables))
        self.optimizer = optimizer
        self.deferred = deferred
        self.output_dtype = output_dtype
        self.stochastic_rounding = stochastic_rounding
        self._state_specs = None if optimizer is None else optimizer._state_specs()

        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        if optimizer is not None:
            self.register_buffer("step", torch.tensor(0))
            self.register_buffer("seed", torch.tensor(seed))
            self._keep_counters_on_cpu()
            # A parameter, so that `requires_grad_(False)` freezes the tables.
            self._anchor = torch.nn.Parameter(torch.empty(0, device="cpu"))
        for number, (name, table) in enumerate(tables.items()):
            if isinstance(table, Tensor):
                weight = _memory.use_huge_pages(table.detach())
            else:
                weight = _memory.empty(table, dtype, device)
                bound = 1 / math.sqrt(max(table[0], 1)) if init_range is None else init_range
                ops.embedding_initialize(weight, -bound, bound, seed, number)
            # Not add_module, which would refuse names such as "type" and "step".
            self._modules[name] = Table(weight, self._state_specs)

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
            if bag.padding_idx is not None or bag.max_norm is not None or bag.scale_grad_by_freq:
                raise ValueError(
                    f"bag {name!r} uses padding_idx, max_norm or scale_grad_by_freq, which have no "
                    "equivalent. For padding, use id -1 with bounds_check='ignore'."
                )
            if optimizer is not None and not bag.weight.requires_grad:
                raise ValueError(f"bag {name!r} is frozen, but the optimizer would train it")
        modes = sorted({bag.mode for bag in named.values()})
        if modes not in (["sum"], ["mean"]):
            raise ValueError(f"the bags must all have mode 'sum', or all 'mean', got {modes}")
        dtype = options.get("dtype")
        weights = {
            str(name): _memory.empty(
                bag.weight.shape, dtype or bag.weight.dtype, bag.weight.device
            ).copy_(bag.weight.detach())
            for name, bag in named.items()
        }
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
        return {name: cast(Table, table).weight for name, table in self._modules.items()}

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

        optimizer = self.optimizer
        if optimizer is None:
            weights = list(self.weights.values())
            out: Tensor = ops.embedding_lookup(
                weights, *batch, *self._options, self.output_dtype, feature_requires_grad
            )
            return out
        defer = functools.partial(optimizer._defer, self) if self.deferred else None
        step = self._next_step(optimizer)
        request = _fused.Request(batch, step, self.output_dtype, feature_requires_grad, defer)
        return _fused.lookup(self._anchor, request)

    def extra_repr(self) -> str:
        optimizer = None if self.optimizer is None else type(self.optimizer).__name__
        return f"pooling={self.pooling!r}, optimizer={optimizer}, deferred={self.deferred}"

    def _weight_as_read(self, name: str) -> Tensor:
        """What the next lookup would give for each row, which under global decay is not stored."""
        weight = self.weights[name]
        if self.optimizer is None or self.optimizer._global_decay_bound() is None:
            return weight
        step = self._next_step(self.optimizer)
        row_steps = [step.tables.row_steps[list(self._modules).index(name)]]
        ids = torch.arange(len(weight), device=weight.device)
        offsets = ids.new_tensor([0, len(weight)])
        decayed: Tensor = ops.embedding_forward(
            [weight],
            ids,
            offsets,
            pooling="none",
            row_steps=row_steps,
            global_decay=step.global_decay,
        )
        return decayed

    def _next_step(self, optimizer: EmbeddingOptimizer) -> _fused.Step:
        # Through the dictionaries: Module.__getattr__ would cost a microsecond per tensor.
        tables: Any = self._modules.values()
        buffers = [table._buffers for table in tables]

        def state(spec: StateSpec | None) -> list[Tensor]:
            return [] if spec is None else [table[spec.key] for table in buffers]

        weights = [table["weight"] for table in buffers]
        rule = optimizer._rule()
        steps_taken = self.step
        decay_bound = optimizer._global_decay_bound()
        return _fused.Step(
            _fused.Tables(weights, *[state(spec) for spec in self._state_specs or ()]),
            self._options,
            rule,
            steps_taken,
            self.seed if self.stochastic_rounding else None,
            None if decay_bound is None else _fused.global_decay(rule, decay_bound, steps_taken),
        )

    def _keep_counters_on_cpu(self) -> None:
        # The host reads `step` and `seed` for each update, and must not wait for a GPU to do so.
        for name, counter in self._buffers.items():
            if counter is not None and counter.is_cuda:
                self._buffers[name] = counter.cpu()

    def _apply(
        self, fn: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> "TableBatchedEmbedding":
        super()._apply(fn, recurse)
        self._keep_counters_on_cpu()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._keep_counters_on_cpu()

    # The anchor holds nothing, so checkpoints leave it out.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_anchor", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        if self.optimizer is not None:
            state_dict = {**state_dict, f"{prefix}_anchor": self._anchor}
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)
        self._keep_counters_on_cpu()


def _check_tables(
    tables: Mapping[str, tuple[int, int] | Tensor], features: Sequence[str], pooling: Pooling
) -> None:
    widths = {}
    for name, table in tables.items():
        shape = tuple(table.shape if isinstance(table, Tensor) else map(operator.index, table))
        if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
            raise ValueError(f"table {name!r} must be (rows >= 0, width >= 1), got {shape}")
        if isinstance(table, Tensor):
            check_choice(f"the dtype of table {name!r}", table.dtype, FLOAT_DTYPES)
        widths[name] = shape[1]
    _batched.check_features(widths, features, pooling)
