"""What TorchRec's collections look up: plain, fused, quantized and sharded ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, distributed, nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.modules import embedding_modules as plain
from torchrec.modules import fused_embedding_modules as fused
from torchrec.quant import embedding_modules as quantized

from opsmith._tables.modules import trained_sources
from opsmith._tables.source import Feature, Lookups, Shard, Source, as_rows
from opsmith._torch_private import has_call_hooks

_ROW_TYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8", "int4": "int4", "int2": "int2"}


def _collection(
    configs: Sequence[Any], tables: dict[str, Source], pools: bool, **more: Any
) -> Lookups:
    """The features come in the order of the configurations."""
    features = [
        Feature(
            tables[config.name], config.pooling.name.lower() if pools else "none", None, key, label
        )
        for config, labels in zip(configs, plain.get_embedding_names_by_table(configs), strict=True)
        for key, label in zip(config.feature_names, labels, strict=True)
    ]
    return Lookups("bags" if pools else "sequences", features, list(tables.values()), **more)


def _unsharded(module: Any, configs: Sequence[Any], tables: dict[str, Source]) -> Lookups:
    if hasattr(module, "embedding_bags"):
        return _collection(configs, tables, True, is_weighted=module.is_weighted())
    return _collection(configs, tables, False, gives_ids=module.need_indices())


def _plain(module: Any) -> Lookups | None:
    pools = hasattr(module, "embedding_bags")
    holder, kind = ("embedding_bags", nn.EmbeddingBag) if pools else ("embeddings", nn.Embedding)
    members, is_fused = getattr(module, holder), hasattr(module, "_lookups")
    if is_fused:
        if any(map(has_call_hooks, members.values())):
            raise ValueError("a program cannot run the hooks on a fused collection's tables")
        tables = {n: s for each in module._lookups for n, s in trained_sources(each).items()}
        modes = {name: each.pooling for each in module._lookups for name in each._modules}
    elif "forward" in vars(module) or any(
        type(each) is not kind or has_call_hooks(each) or each.max_norm or _mode_of(each) == "max"
        for each in members.values()
    ):
        return None  # Its own `forward` is traced, one feature at a time.
    else:
        tables = {name: Source.of_weight(name, each.weight) for name, each in members.items()}
        modes = {name: _mode_of(each) for name, each in members.items()}
    configs = module.embedding_bag_configs() if pools else module.embedding_configs()
    lookups = _unsharded(module, configs, tables)
    lookups.holders = [holder]
    for feature in lookups.features:
        feature.pooling = modes[feature.table.name]
        feature.padding_id = members[feature.table.name].padding_idx
    return lookups


def _mode_of(table: nn.Module) -> str:
    return getattr(table, "mode", "none")


def _grouped(module: Any) -> list[Any]:
    """These collections give one lookup to each group of like tables, and join the results."""
    return list(itertools.chain(*module._key_to_tables.values()))


def _fused(module: Any) -> Lookups:
    weights = (each.split_embedding_weights() for each in module._emb_modules)
    tables = {
        config.name: Source.of_weight(config.name, weight)
        for config, weight in zip(_grouped(module), itertools.chain(*weights), strict=True)
    }
    lookups = _unsharded(module, _grouped(module), tables)
    if lookups.kind == "bags":
        # It labels its columns in the order of its configurations, however it has grouped them.
        for feature, label in zip(lookups.features, module._embedding_names, strict=True):
            feature.label = label
    return lookups


def _quantized_sources(lookup: Any) -> Iterable[Source]:
    if type(lookup).__name__ != "IntNBitTableBatchedEmbeddingBagsCodegen":
        raise ValueError(f"a program cannot hold the tables of a {type(lookup).__name__}")
    if lookup.index_remapping_hash_table_cpu is not None or len(lookup.index_remappings_array):
        raise ValueError("a program cannot hold quantized tables that FBGEMM has pruned")
    weights = lookup.split_embedding_weights(split_scale_shifts=False)
    for (name, count, width, kind, _), (rows, _) in zip(
        lookup.embedding_specs, weights, strict=True
    ):
        row_type = _ROW_TYPES.get(
            kind.value, f"fp8_e{lookup.fp8_exponent_bits}b{lookup.fp8_exponent_bias}"
        )
        shards = functools.partial(_encoded_shards, rows, row_type, width)
        yield Source(name, width, count, row_type, shards)


def _encoded_shards(rows: Tensor, row_type: str, width: int) -> list[Shard]:
    return [Shard.of(as_rows(rows, row_type, width), width=width)]


def _quantized(module: Any) -> Lookups:
    if not module.output_dtype().is_floating_point:
        raise ValueError(f"a quantized collection must give floats, got {module.output_dtype()}")
    tables = {s.name: s for lookup in module._emb_modules for s in _quantized_sources(lookup)}
    lookups = _unsharded(module, _grouped(module), tables)
    lookups.output_dtype, lookups.has_pruned_id = module.output_dtype(), True
    return lookups


def _local_shards(state: Callable[[], Any], key: str, group: Any) -> list[Shard]:
    weight = state()[key]
    if hasattr(weight, "to_local"):
        weight = weight.to_local()
    if hasattr(weight, "local_offsets"):
        parts = list(zip(weight.local_shards(), weight.local_offsets(), strict=True))
    elif hasattr(weight, "local_shards"):
        parts = [(each.tensor, each.metadata.shard_offsets) for each in weight.local_shards()]
    else:
        # Every rank has a copy of a data-parallel table.
        parts = [(weight, (0, 0))] if group is None or distributed.get_rank(group) == 0 else []
    return [Shard.of(rows, *place) for rows, place in parts if rows.numel() > 0]


def _sharded(module: Any) -> Lookups:
    pools = isinstance(module, ShardedEmbeddingBagCollection)
    configs = module._embedding_bag_configs if pools else module._embedding_configs
    holder, group = "embedding_bags" if pools else "embeddings", module._env.process_group
    state = functools.cache(module.state_dict)
    tables = {
        config.name: Source(
            config.name,
            config.embedding_dim,
            config.num_embeddings,
            "float16" if config.data_type.name == "FP16" else "float32",
            functools.partial(_local_shards, state, f"{holder}.{config.name}.weight", group),
            group=group,
        )
        for config in configs
    }
    if not pools:
        return _collection(configs, tables, False, gives_ids=module._need_indices)
    lookups = _collection(configs, tables, True, is_weighted=module._is_weighted)
    # Sharding decides the order of the columns, and the dense layers were trained on that.
    places = {label: place for place, label in enumerate(module._embedding_names)}
    lookups.features.sort(key=lambda feature: places[feature.label])
    return lookups


DESCRIBERS: dict[type, Callable[[Any], Lookups | None]] = {
    plain.EmbeddingBagCollection: _plain,
    plain.EmbeddingCollection: _plain,
    fused.FusedEmbeddingBagCollection: _fused,
    fused.FusedEmbeddingCollection: _fused,
    quantized.EmbeddingBagCollection: _quantized,
    quantized.EmbeddingCollection: _quantized,
    ShardedEmbeddingBagCollection: _sharded,
    ShardedEmbeddingCollection: _sharded,
}
