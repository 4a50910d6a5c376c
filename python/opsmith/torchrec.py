"""Fused training for TorchRec models that are not sharded."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchrec.modules.embedding_modules import EmbeddingBagCollection, reorder_inverse_indices
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from opsmith import _torch_private
from opsmith._ops.library import ops
from opsmith._training.weight import trainer_of
from opsmith.nn import TableBatchedEmbedding
from opsmith.nn._table import Table
from opsmith.optim import EmbeddingOptimizer

__all__ = ["fuse", "load_optimizer_state", "optimizer_state"]

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model, optimizer: EmbeddingOptimizer, *, deferred: bool = False) -> Model:
    """Makes each `EmbeddingBagCollection` in `model` look up and train on opsmith, in place.

    Inputs, outputs and `state_dict` keys stay the same, and the weights are not copied. The tables
    get no `grad`: `optimizer`, one of `opsmith.optim`, trains them as in `TableBatchedEmbedding`.
    """
    if not isinstance(optimizer, EmbeddingOptimizer):
        raise TypeError(f"optimizer must be one of opsmith.optim, got {optimizer!r}")
    if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ValueError("fuse the model before wrapping it in DistributedDataParallel")
    # A subclass may have a forward of its own.
    collections: list[Any] = [
        m for m in model.modules() if type(m) is EmbeddingBagCollection and "forward" not in vars(m)
    ]
    if not collections:
        raise ValueError("the model has no unsharded, unfused EmbeddingBagCollection")
    _check_tables(collections)
    for collection in collections:
        _install(collection, _lookups_of(collection, optimizer, deferred))
    return model


def optimizer_state(model: torch.nn.Module) -> dict[str, Tensor]:
    """The fused tables' optimizer state, which the model's `state_dict` leaves out."""
    return {
        f"{path}.{key}".removeprefix("."): tensor
        for path, module in model.named_modules()
        if isinstance(module, _Lookups)
        for key, tensor in module.named_buffers()
    }


def load_optimizer_state(model: torch.nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copies in what `optimizer_state` returned. Nothing changes unless all of it fits."""
    own = optimizer_state(model)
    for key in sorted(own.keys() | state.keys()):
        shapes = [tuple(side[key].shape) if key in side else None for side in (own, state)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{key} has shape {shapes[0]} in the model, but {shapes[1]} in the state"
            )
    for key, tensor in own.items():
        tensor.copy_(state[key])


def _check_tables(collections: list[Any]) -> None:
    seen: dict[int, str] = {}
    for name, bag in itertools.chain(*(c.embedding_bags.items() for c in collections)):
        if type(bag) is not torch.nn.EmbeddingBag or bag.max_norm or bag.scale_grad_by_freq:
            raise ValueError(
                f"table {name!r} must be a plain nn.EmbeddingBag without max_norm or "
                f"scale_grad_by_freq, got {bag}"
            )
        if not isinstance(bag.weight, torch.nn.Parameter):
            raise ValueError(f"table {name!r} is computed from other tensors, as a pruned one is")
        if not bag.weight.is_cpu and not bag.weight.is_meta:
            raise ValueError(f"table {name!r} is on {bag.weight.device}; fuse needs it on the CPU")
        if not bag.weight.requires_grad:
            raise ValueError(f"table {name!r} is frozen; fuse first, then freeze the collection")
        if hasattr(bag.weight, "_in_backward_optimizers"):
            raise ValueError(f"table {name!r} already has an optimizer in its backward pass")
        if id(bag.weight) in seen:
            raise ValueError(f"tables {seen[id(bag.weight)]!r} and {name!r} have tied weights")
        seen[id(bag.weight)] = name


def _lookups_of(collection: Any, optimizer: EmbeddingOptimizer, deferred: bool) -> "_Lookups":
    # Neighbouring tables that pool alike share a lookup, so outputs only need concatenating.
    lookups, bags = _Lookups(), collection.embedding_bags
    for mode, run in itertools.groupby(
        collection.embedding_bag_configs(), lambda c: bags[c.name].mode
    ):
        group = list(run)
        lookup: Any = TableBatchedEmbedding(
            {c.name: bags[c.name].weight for c in group},
            mode,
            optimizer,
            features=[c.name for c in group for _ in c.feature_names],
            deferred=deferred,
            padding_idx={c.name: bags[c.name].padding_idx for c in group},
        )
        for config in group:
            table = lookup._modules[config.name]
            _torch_private.share_hooks(bags[config.name], table)
            bags[config.name] = table
            table._non_persistent_buffers_set.update(table._buffers)
            bounds = (config.get_weight_init_min(), config.get_weight_init_max())
            table._start = table._start._replace(bounds=bounds)
        lookups.append(lookup)
    return lookups


def _install(collection: Any, lookups: "_Lookups") -> None:
    """The collection keeps its class, since TorchRec's quantizers look for that exact type."""
    features = {c.name: c.feature_names for c in collection.embedding_bag_configs()}
    lookups.features = [[f for t in lookup._modules for f in features[t]] for lookup in lookups]
    lookups.is_weighted = collection.is_weighted()
    lookups.output_keys, lookups.widths = (
        collection._embedding_names,
        collection._lengths_per_embedding,
    )
    lookups.bags = collection.embedding_bags._modules
    for lookup in lookups:
        lookup._non_persistent_buffers_set.update(lookup._buffers)
        for table in lookup._modules.values():
            table.__class__ = _Bag
    collection._lookups, collection.forward = lookups, lookups.forward


class FusedEmbeddingBagCollection(EmbeddingBagCollection):  # type: ignore[misc]
    """The class of a fused collection in the pickles of release 0.1.0."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = EmbeddingBagCollection
        _install(self, state["_modules"]["_lookups"])


class _Bag(Table):
    """A fused table that can be called as TorchRec calls a bag, so that its hooks run."""

    def forward(
        self, input: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if (trainer := trainer_of(self.weight)) is None:
            raise RuntimeError("a fused table needs its collection and its own weight to be called")
        lookup, samples = trainer.module, len(offsets) - 1
        sizes = [0] * len(lookup.features)
        sizes[[lookup._modules[name] for name in lookup.features].index(self)] = samples
        pooled: Tensor = lookup(input, offsets, per_sample_weights, batch_sizes=sizes)
        return pooled.view(samples, self.weight.size(1))


class _Lookups(torch.nn.ModuleList):
    """A collection's lookups. `state_dict` omits them, and has the weights by TorchRec's names."""

    features: list[list[str]]
    """The keys of the input that each lookup reads."""
    is_weighted: bool
    output_keys: list[str]
    widths: list[int]
    bags: dict[str, torch.nn.Module]
    """The tables that the collection shows, and checkpoints hold. A program may replace them."""

    def state_dict(self, *_: Any, destination: Any = None, **__: Any) -> Any:
        return {} if destination is None else destination

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        # Children are handed this dictionary next, and must find nothing missing.
        state_dict.update(super().state_dict(prefix=prefix, keep_vars=True))

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        tables = (pair for lookup in self for pair in lookup._modules.items())
        if any(self.bags.get(name) is not table for name, table in tables):
            raise RuntimeError(
                "a table in embedding_bags has been replaced since the collection was fused. "
                "Assign to the table's weight instead, or replace it before fusing."
            )
        features = maybe_td_to_kjt(features, None)
        inverse = features.inverse_indices_or_none()
        pooled: list[Tensor] = []
        for lookup, names in zip(self, self.features, strict=True):
            if any(map(_torch_private.has_call_hooks, lookup._modules.values())):
                pooled += self._pool_through_hooks(lookup, features, names)
            else:
                pooled += self._pool(lookup, features, names, inverse is not None)
        if inverse is not None:
            samples = reorder_inverse_indices(inverse, list(itertools.chain(*self.features)))
            pooled = ops.group_index_select_dim0(pooled, samples.unbind())
        return KeyedTensor(
            keys=self.output_keys,
            values=pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1),
            length_per_key=self.widths,
        )

    def _pool_through_hooks(
        self, lookup: Any, features: KeyedJaggedTensor, names: list[str]
    ) -> list[Tensor]:
        return [
            lookup._modules[table](
                input=feature.values(),
                offsets=feature.offsets(),
                per_sample_weights=feature.weights() if self.is_weighted else None,
            ).float()
            for table, feature in zip(
                lookup.features, map(features.__getitem__, names), strict=True
            )
        ]

    def _pool(
        self, lookup: Any, given: KeyedJaggedTensor, names: list[str], by_feature: bool
    ) -> list[Tensor]:
        features = _select(given, names)
        scales = features.weights() if self.is_weighted else None
        if scales is not None and features is not given and given.weights().requires_grad:
            # FBGEMM's gradient of a permutation is wrong, or crashes, if keys repeat or drop out.
            scales = torch.cat([given[name].weights() for name in names])
        batch = (features.values(), features.offsets(), scales)
        if not by_feature and not features.variable_stride_per_key():
            return [lookup(*batch)]
        sizes, weights = features.stride_per_key(), lookup.weights
        shapes = [(n, weights[t].size(1)) for n, t in zip(sizes, lookup.features, strict=True)]
        parts = lookup(*batch, batch_sizes=sizes).split([n * width for n, width in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _select(features: KeyedJaggedTensor, names: list[str]) -> KeyedJaggedTensor:
    keys = features.keys()
    if keys == names:
        return features
    positions = {key: position for position, key in enumerate(keys)}
    return features.permute([positions[name] for name in names])
