"""Many embedding tables, looked up and trained in one call."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor

from opsmith import _fused, _memory
from opsmith._ops.embedding import LookupOptions
from opsmith._ops.library import ops
from opsmith.nn._table import Table
from opsmith.optim import EmbeddingOptimizer, StateSpec

Pooling = Literal["sum", "mean", "none"]
BoundsCheck = Literal["fatal", "warning", "ignore"]

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    ) -> None:
        super().__init__()
        _check_choice("pooling", pooling, get_args(Pooling))
        _check_choice("bounds_check", bounds_check, get_args(BoundsCheck))
        _check_choice("dtype", dtype, _FLOAT_DTYPES)
        _check_choice("output_dtype", output_dtype, _FLOAT_DTYPES)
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
            # A parameter, so that `requires_grad_(False)` freezes the tables.
            self._anchor = torch.nn.Parameter(torch.empty(0, device="cpu"))
        for number, (name, table) in enumerate(tables.items()):
            if isinstance(table, Tensor):
                weight = _memory.use_huge_pages(table.detach())
            else:
                weight = _memory.empty(table, dtype)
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
            str(name): _memory.empty(bag.weight.shape, dtype or bag.weight.dtype).copy_(
                bag.weight.detach()
            )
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
        batch_sizes: Sequence[int] | Sequence[Sequence[int]] | None = None,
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
        sizes = () if batch_sizes is None else self._flatten(batch_sizes)
        if per_sample_weights is not None:
            if self.pooling == "none":
                raise ValueError("per_sample_weights need pooling 'sum' or 'mean'")
            per_sample_weights = per_sample_weights.float()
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

    def _flatten(self, batch_sizes: Sequence[int] | Sequence[Sequence[int]]) -> list[int]:
        per_rank = [size if isinstance(size, Sequence) else [size] for size in batch_sizes]
        ranks = {len(sizes) for sizes in per_rank}
        if len(per_rank) != len(self.features) or len(ranks) != 1 or 0 in ranks:
            raise ValueError(
                f"batch_sizes must give each of the {len(self.features)} features a size, or "
                f"equally many sizes, got {batch_sizes}"
            )
        return [size for sizes in per_rank for size in sizes]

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

    # The anchor holds nothing, so checkpoints leave it out.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_anchor", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        if self.optimizer is not None:
            state_dict = {**state_dict, f"{prefix}_anchor": self._anchor}
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def _check_tables(
    tables: Mapping[str, tuple[int, int] | Tensor], features: Sequence[str], pooling: Pooling
) -> None:
    if not tables or not features:
        raise ValueError("there must be at least one table and one feature")
    widths = {}
    for name, table in tables.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a table's name must be text without '.', got {name!r}")
        shape = tuple(table.shape if isinstance(table, Tensor) else map(operator.index, table))
        if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
            raise ValueError(f"table {name!r} must be (rows >= 0, width >= 1), got {shape}")
        if isinstance(table, Tensor):
            _check_choice(f"the dtype of table {name!r}", table.dtype, _FLOAT_DTYPES)
        widths[name] = shape[1]
    for name in features:
        if name not in tables:
            raise ValueError(f"features names {name!r}, which is not one of the tables")
    used = {name: widths[name] for name in features}
    if pooling == "none" and len(set(used.values())) > 1:
        raise ValueError(f"pooling 'none' needs tables of one width, got {used}")
