"""A fused `EmbeddingBagCollection`."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torchrec.modules.embedding_modules import reorder_inverse_indices
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from opsmith._ops.library import ops
from opsmith.optim import EmbeddingOptimizer
from opsmith.torchrec._lookups import CallableTable, Lookups, has_hooks, select


class Bag(CallableTable):
    def forward(
        self, input: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        samples = offsets.size(0) - 1
        pooled = self._look_up(samples, input, offsets, per_sample_weights)
        return pooled.view(samples, self.weight.size(1))


class BagLookups(Lookups):
    table_class, holder = Bag, "embedding_bags"

    is_weighted: bool
    output_keys: list[str]
    widths: list[int]

    def take_over(self, collection: Any, optimizer: EmbeddingOptimizer, deferred: bool) -> None:
        # Neighbouring tables that pool alike share a lookup, so outputs only need concatenating.
        bags, configs = collection.embedding_bags, collection.embedding_bag_configs()
        for mode, run in itertools.groupby(configs, lambda c: bags[c.name].mode):
            self.add(bags, list(run), mode, optimizer, deferred)
        self.install(collection)

    def install(self, collection: Any) -> None:
        self.is_weighted = collection.is_weighted()
        self.output_keys = collection._embedding_names
        self.widths = collection._lengths_per_embedding
        self._install(collection, collection.embedding_bag_configs())

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = self._begin(features)
        inverse = features.inverse_indices_or_none()
        pooled: list[Tensor] = []
        for lookup, names in zip(self, self.features, strict=True):
            if has_hooks(lookup):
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
        features = select(given, names)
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
