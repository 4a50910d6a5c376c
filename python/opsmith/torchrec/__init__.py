"""Fused training for TorchRec models that are not sharded."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from opsmith.optim import EmbeddingOptimizer
from opsmith.torchrec._bags import Bag, BagLookups
from opsmith.torchrec._evictions import Evictions
from opsmith.torchrec._lookups import Lookups
from opsmith.torchrec._sequences import SequenceLookups

__all__ = ["fuse", "load_optimizer_state", "optimizer_state"]

Model = TypeVar("Model", bound=torch.nn.Module)

_KINDS: dict[type, tuple[Any, type]] = {
    EmbeddingBagCollection: (BagLookups, torch.nn.EmbeddingBag),
    EmbeddingCollection: (SequenceLookups, torch.nn.Embedding),
}


def fuse(model: Model, optimizer: EmbeddingOptimizer, *, deferred: bool = False) -> Model:
    """Makes each `EmbeddingBagCollection` and `EmbeddingCollection` in `model` look up and train on
    opsmith, in place. Under managed collisions, an evicted row then starts afresh.

    Inputs, outputs and `state_dict` keys stay the same, and the weights are not copied. The tables
    get no `grad`: `optimizer`, one of `opsmith.optim`, trains them as in `TableBatchedEmbedding`.
    """
    if not isinstance(optimizer, EmbeddingOptimizer):
        raise TypeError(f"optimizer must be one of opsmith.optim, got {optimizer!r}")
    if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ValueError("fuse the model before wrapping it in DistributedDataParallel")
    # A subclass may have a forward of its own.
    collections = [m for m in model.modules() if type(m) in _KINDS and "forward" not in vars(m)]
    if not collections:
        raise ValueError(
            "the model has no unsharded, unfused EmbeddingBagCollection or EmbeddingCollection"
        )
    # Beside tables that train, a frozen sequence collection is common, and needs no optimizer.
    collections = [c for c in collections if not _is_frozen_sequence(c)] or collections
    _check_tables(collections)
    collisions = {
        module._embedding_module: module._managed_collision_collection
        for module in model.modules()
        if isinstance(module, BaseManagedCollisionEmbeddingCollection)
    }
    for collection in collections:
        lookups = _KINDS[type(collection)][0]()
        if collection in collisions:
            lookups.evictions = Evictions(collisions[collection])
        lookups.take_over(collection, optimizer, deferred)
    return model


def optimizer_state(model: torch.nn.Module) -> dict[str, Tensor]:
    """The fused tables' optimizer state, which the model's `state_dict` leaves out."""
    return {
        f"{path}.{key}".removeprefix("."): tensor
        for path, module in model.named_modules()
        if isinstance(module, Lookups)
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


def _is_frozen_sequence(collection: torch.nn.Module) -> bool:
    is_trained = any(weight.requires_grad for weight in collection.parameters())
    return type(collection) is EmbeddingCollection and not is_trained


def _check_tables(collections: list[Any]) -> None:
    seen: dict[int, str] = {}
    tables: list[tuple[Any, str, Any]] = []
    for collection in collections:
        lookups, plain = _KINDS[type(collection)]
        tables += [(plain, n, table) for n, table in getattr(collection, lookups.holder).items()]
    for plain, name, bag in tables:
        if type(bag) is not plain or bag.max_norm or bag.scale_grad_by_freq:
            raise ValueError(
                f"table {name!r} must be a plain nn.{plain.__name__} without max_norm or "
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


# Stored pickles name these three.
_Bag, _Lookups = Bag, BagLookups


class FusedEmbeddingBagCollection(EmbeddingBagCollection):  # type: ignore[misc]
    """The class of a fused collection in the pickles of release 0.1.0."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = EmbeddingBagCollection
        state["_modules"]["_lookups"].install(self)
