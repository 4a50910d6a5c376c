"""What replaces the tables of a collection, whether it pools or not."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from opsmith import _torch_private
from opsmith._training.weight import trainer_of
from opsmith.nn import TableBatchedEmbedding
from opsmith.nn._table import Table
from opsmith.optim import EmbeddingOptimizer
from opsmith.torchrec._evictions import EvictableTables, Evictions


def _refuse_recording() -> NoReturn:
    raise RuntimeError(
        "a fused collection cannot be scripted or traced with torch.fx. Use torch.export, or load "
        "its state_dict into a model that is not fused."
    )


class CallableTable(Table):
    """A fused table that can be called as TorchRec calls its own, so that its hooks run."""

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse_recording()

    def _look_up(self, bags: int, *batch: Any) -> torch.Tensor:
        if isinstance(batch[0], torch.fx.Proxy):
            _refuse_recording()
        if (trainer := trainer_of(self.weight)) is None:
            raise RuntimeError("a fused table needs its collection and its own weight to be called")
        lookup = trainer.module
        sizes = [0] * len(lookup.features)
        sizes[[lookup._modules[name] for name in lookup.features].index(self)] = bags
        rows: torch.Tensor = lookup(*batch, batch_sizes=sizes)
        return rows


class Lookups(torch.nn.ModuleList):
    """A collection's lookups. `state_dict` omits them, and has the weights by TorchRec's names."""

    table_class: ClassVar[type[CallableTable]]
    holder: ClassVar[str]
    """The collection's attribute that has its tables."""

    features: list[list[str]]
    """The keys of the input that each lookup reads."""
    bags: dict[str, torch.nn.Module]
    """The tables that the collection shows, and checkpoints hold. A program may replace them."""
    evictions: Evictions | None = None

    def add(
        self,
        tables: Any,
        configs: Sequence[Any],
        pooling: Any,
        optimizer: EmbeddingOptimizer,
        deferred: bool,
    ) -> None:
        """Makes one lookup of some of the collection's tables, and puts its own in their place."""
        lookup: Any = (TableBatchedEmbedding if self.evictions is None else EvictableTables)(
            {c.name: tables[c.name].weight for c in configs},
            pooling,
            optimizer,
            features=[c.name for c in configs for _ in c.feature_names],
            deferred=deferred,
            padding_idx={c.name: tables[c.name].padding_idx for c in configs},
        )
        for config in configs:
            table = lookup._modules[config.name]
            _torch_private.share_hooks(tables[config.name], table)
            tables[config.name] = table
            table._non_persistent_buffers_set.update(table._buffers)
            bounds = (config.get_weight_init_min(), config.get_weight_init_max())
            table._start = table._start._replace(bounds=bounds)
        self.append(lookup)

    def _install(self, collection: Any, configs: Sequence[Any]) -> None:
        """The collection keeps its class, since TorchRec's quantizers look for that exact type."""
        features = {c.name: c.feature_names for c in configs}
        self.features = [[f for t in lookup._modules for f in features[t]] for lookup in self]
        self.bags = getattr(collection, self.holder)._modules
        for lookup in self:
            lookup._non_persistent_buffers_set.update(lookup._buffers)
            for table in lookup._modules.values():
                table.__class__ = self.table_class
        collection._lookups, collection.forward = self, self.forward

    def state_dict(self, *_: Any, destination: Any = None, **__: Any) -> Any:
        return {} if destination is None else destination

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        # Children are handed this dictionary next, and must find nothing missing.
        state_dict.update(super().state_dict(prefix=prefix, keep_vars=True))

    def _begin(self, features: Any) -> KeyedJaggedTensor:
        if isinstance(features, torch.fx.Proxy):
            _refuse_recording()
        tables = (pair for lookup in self for pair in lookup._modules.items())
        if any(self.bags.get(name) is not table for name, table in tables):
            raise RuntimeError(
                f"a table in {self.holder} has been replaced since the collection was fused. "
                "Assign to the table's weight instead, or replace it before fusing."
            )
        if self.evictions is not None:
            self.evictions.apply(self)
        return maybe_td_to_kjt(features, None)


def has_hooks(lookup: Any) -> bool:
    return any(map(_torch_private.has_call_hooks, lookup._modules.values()))


def select(features: KeyedJaggedTensor, names: list[str]) -> KeyedJaggedTensor:
    keys = features.keys()
    if keys == names:
        return features
    positions = {key: position for position, key in enumerate(keys)}
    return features.permute([positions[name] for name in names])
