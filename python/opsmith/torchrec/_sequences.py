"""A fused `EmbeddingCollection`."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from opsmith.optim import EmbeddingOptimizer
from opsmith.torchrec._lookups import CallableTable, Lookups, has_hooks, select


class Unpooled(CallableTable):
    def forward(self, input: Tensor) -> Tensor:
        rows = self._look_up(1, input.flatten(), input.new_tensor([0, input.numel()]))
        return rows.view(*input.shape, self.weight.size(1))


class SequenceLookups(Lookups):
    """All its tables are equally wide, so it has one lookup."""

    table_class, holder = Unpooled, "embeddings"

    output_keys: list[str]
    needs_ids: bool

    def take_over(self, collection: Any, optimizer: EmbeddingOptimizer, deferred: bool) -> None:
        configs = collection.embedding_configs()
        self.add(collection.embeddings, configs, "none", optimizer, deferred)
        self.output_keys = list(itertools.chain(*collection.embedding_names_by_table()))
        self.needs_ids = collection.need_indices()
        self._install(collection, configs)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features = self._begin(features)
        lookup: Any = self[0]
        by_key = features.to_dict()
        inputs = [by_key[name] for name in self.features[0]]
        if has_hooks(lookup):
            tables = map(lookup._modules.get, lookup.features)
            rows = [t(input=f.values()).float() for t, f in zip(tables, inputs, strict=True)]
        else:
            # Without pooling the samples make no difference, so each feature is one bag.
            chosen = select(features, self.features[0])
            joined = lookup(chosen.values(), torch.tensor(chosen.offset_per_key(), device="cpu"))
            # Unlike the views of a plain split, these may be changed in place, as TorchRec's may.
            rows = list(torch.unsafe_split_with_sizes(joined, chosen.length_per_key()))
        return {
            key: JaggedTensor(
                values=own, lengths=ids.lengths(), weights=ids.values() if self.needs_ids else None
            )
            for key, own, ids in zip(self.output_keys, rows, inputs, strict=True)
        }
