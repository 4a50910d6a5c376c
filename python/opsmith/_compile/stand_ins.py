"""While a recommender is traced, each of its modules of tables is replaced by one that only notes
its lookups. So the trace is the same however the tables are held, and touches no row."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opsmith import _torch_private as private
from opsmith._interaction import dot_interaction
from opsmith._ops.library import ops
from opsmith._tables.modules import lookups_of
from opsmith._tables.source import Feature, Lookups, Source
from opsmith.nn._batched import float_sample_weights


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, or inside TorchRec's DistributedModelParallel."""
    wrappers: list[type] = [nn.parallel.DistributedDataParallel]
    if (sharding := sys.modules.get("torchrec.distributed.model_parallel")) is not None:
        wrappers.append(sharding.DistributedModelParallel)
    return unwrapped(model.module) if isinstance(model, tuple(wrappers)) else model  # type: ignore[arg-type]


@dataclass
class Holder:
    """A module of tables, and a place where the model has it."""

    path: str
    parent: nn.Module | None
    module: nn.Module
    lookups: Lookups


class ModelTables:
    """A model's tables, each with a name of its own."""

    def __init__(self, model: nn.Module) -> None:
        self.holders: list[Holder] = []
        self.others: list[tuple[str, nn.Module]] = []
        """The rest of the model's modules, with their paths."""
        self._described: dict[nn.Module, Lookups | None] = {}
        self._visit("", None, model)
        self.sources: list[Source] = []
        self.plain: dict[str, Source] = {}
        """The weights of `nn.Embedding` and `nn.EmbeddingBag` that nothing else shares, by name."""
        self._name_sources()

    def _visit(self, path: str, parent: nn.Module | None, module: nn.Module) -> None:
        if module not in self._described:
            self._described[module] = lookups_of(module)
        if (lookups := self._described[module]) is not None:
            self.holders.append(Holder(path, parent, module, lookups))
            return
        if type(module).__module__.startswith("torchrec.distributed"):
            raise ValueError(
                f"{path or 'the model'} is a {type(module).__name__}. Of TorchRec's sharded "
                "modules, a program takes EmbeddingBagCollection and EmbeddingCollection"
            )
        self.others.append((path, module))
        for name, child in module._modules.items():
            if child is not None:
                self._visit(f"{path}.{name}".lstrip("."), module, child)

    def _name_sources(self) -> None:
        paths: dict[Source, str] = {}
        by_weight: dict[int, Source] = {}

        def first_like(source: Source, path: str) -> Source:
            if source.weight is not None:
                source = by_weight.setdefault(id(source.weight), source)
            paths.setdefault(source, path)
            return source

        for holder in self.holders:
            for feature in holder.lookups.features:
                feature.table = first_like(feature.table, f"{holder.path}.{feature.table.name}")
        tables = [(p, m) for p, m in self.others if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        own = {module for _, module in tables}
        elsewhere = {id(x) for _, m in self.others if m not in own for x in m.parameters(False)}
        for path, module in tables:
            weight = private.members_of(module)[0].get("weight")
            if type(weight) is nn.Parameter and weight.numel() and id(weight) not in elsewhere:
                source = first_like(Source.of_weight(path or "weight", weight), path)
                self.plain[f"{path}.weight".lstrip(".")] = source
        uses = Counter(source.name for source in paths)
        for source, path in paths.items():
            source.name = source.name if uses[source.name] == 1 else path.lstrip(".")
        self.sources = list(paths)

    @contextlib.contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[nn.Module]:
        """Gives the model to trace, which is another only if it is itself a module of tables."""
        with contextlib.ExitStack() as undo:
            for holder in self.holders:
                stand_in = _STAND_INS[holder.lookups.kind](holder.module, holder.lookups)
                if holder.parent is None:
                    model = stand_in
                    continue
                children, name = holder.parent._modules, holder.path.rpartition(".")[2]
                undo.callback(children.__setitem__, name, holder.module)
                children[name] = stand_in
            for _, module in self.others:
                if _is_dot_interaction(module):
                    undo.callback(vars(module).pop, "forward")
                    vars(module)["forward"] = _interact
            if "torchrec" in sys.modules:
                from opsmith._compile.torchrec_calls import traceable

                undo.enter_context(traceable(module for _, module in self.others))
            yield model


def _is_dot_interaction(module: Any) -> bool:
    dlrm = sys.modules.get("torchrec.models.dlrm")
    kind = getattr(type(module), "original", type(module))  # `accelerate_` may have changed it.
    if dlrm is None or kind is not dlrm.InteractionArch:
        return False
    pairs = torch.triu_indices(module.F + 1, module.F + 1, 1, device="cpu")
    return (
        module.F > 0 and "forward" not in vars(module) and torch.equal(module.triu_indices, pairs)
    )


def _interact(dense_features: Tensor, sparse_features: Tensor) -> Tensor:
    private.assume(dense_features.size(0) == sparse_features.size(0))
    return dot_interaction(dense_features, sparse_features)


class _StandIn(nn.Module):
    def __init__(self, original: nn.Module, lookups: Lookups) -> None:
        super().__init__()
        vars(self).update(_original=original, _described=lookups)
        self._modules.update({name: original._modules[name] for name in lookups.holders})
        vars(self).update(private.forward_hooks_of(original))
        self.training = original.training

    def __getattr__(self, name: str) -> Any:
        """A model may ask the module for its settings, or for its weights."""
        own = vars(self)["_modules"]
        return own[name] if name in own else getattr(vars(self)["_original"], name)

    def _look_up(
        self, keyed: Sequence[tuple[int, Feature]], batch: Sequence[Tensor | None], **fields: Any
    ) -> Tensor:
        lookups: Lookups = self._described
        widths = [feature.table.width for _, feature in keyed]
        repairs = lookups.bounds_check == "ignore"
        node = {
            "features": [
                {
                    "table": f.table.name,
                    "key": key,
                    "pooling": f.pooling,
                    "padding_id": f.padding_id,
                }
                for key, f in keyed
            ],
            "sizes": [widths[0] if keyed[0][1].pooling == "none" else sum(widths)],
            "bad_ids": "repaired" if repairs else "pruned" if lookups.has_pruned_id else "refused",
            **fields,
        }
        rows: Tensor = ops._table_lookup(*batch, json.dumps(node))
        return rows.to(lookups.output_dtype)


class _Batched(_StandIn):
    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: Any = None,
        feature_requires_grad: Tensor | None = None,
    ) -> Tensor:
        if batch_sizes is not None:
            raise ValueError("a program does not take a batch size for each feature")
        features = self._described.features
        factors = float_sample_weights(per_sample_weights, features[0].pooling)
        batch = (indices, offsets, factors)
        return self._look_up(list(enumerate(features)), batch, keys=len(features), by_lengths=False)


def _places_of_keys(features: Any, lookups: Lookups) -> dict[str, int]:
    places = {key: place for place, key in enumerate(features.keys())}
    if missing := [f.key for f in lookups.features if f.key not in places]:
        raise ValueError(f"the model reads the keys {missing}, which its features lack")
    if features.variable_stride_per_key() or features.inverse_indices_or_none() is not None:
        raise ValueError("a program does not take a batch size for each key")
    return places


class _Bags(_StandIn):
    def forward(self, features: Any) -> Any:
        from torchrec.sparse.jagged_tensor import KeyedTensor

        lookups: Lookups = self._described
        places = _places_of_keys(features, lookups)
        factors = features.weights().float() if lookups.is_weighted else None
        pooled = self._look_up(
            [(places[feature.key], feature) for feature in lookups.features],
            (features.values(), features.lengths().flatten(), factors),
            keys=len(features.keys()),
            by_lengths=True,
        )
        widths = [feature.table.width for feature in lookups.features]
        return KeyedTensor([feature.label for feature in lookups.features], widths, pooled)


class _Sequences(_StandIn):
    def forward(self, features: Any) -> Any:
        from torchrec.sparse.jagged_tensor import JaggedTensor

        lookups: Lookups = self._described
        _places_of_keys(features, lookups)
        results = {}
        for feature in lookups.features:
            own = features[feature.key]
            batch = (own.values(), own.lengths(), None)
            rows = self._look_up([(0, feature)], batch, keys=1, by_lengths=True)
            ids = own.values() if lookups.gives_ids else None
            results[feature.label] = JaggedTensor(rows, ids, own.lengths())
        return results


_STAND_INS = {"batched": _Batched, "bags": _Bags, "sequences": _Sequences}
