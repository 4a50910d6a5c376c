"""Finds each of a model's weights among a checkpoint's tensors, by `transformers`' own tables."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from opsmith._language.sources.pretrained.quantization import Reader
from opsmith._language.sources.skeleton import check_shape, tied_names, weight_shape
from opsmith._language.sources.stacking import stack
from opsmith._language.sources.stored import Stored
from opsmith._language.weights import Weight

_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
"""The conversions that stack experts: alone, or with each one's two projections together."""


@dataclass(frozen=True)
class _Source:
    key: str
    """The name that it has in a float checkpoint."""
    converter: Any
    pattern: str | None
    """Which of the converter's patterns found it."""


def match_weights(
    model: Any, transposed: set[str], tensors: Mapping[str, Stored], reader: Reader
) -> dict[str, Weight]:
    state = model.state_dict()
    sources = _sources_by_name(model, state, tensors)

    def part(key: str, name: str, like: Tensor) -> Weight:
        if (weight := reader(key, tensors)) is None:
            return _plain(tensors, key, name, like, name in transposed)
        check_shape(key, weight.shape, weight_shape(name, like))
        return weight

    def whole(name: str) -> Weight:
        like, found = state[name], sources[name]
        if stacked := [source for source in found if source.converter is None]:
            return part(stacked[0].key, name, like)
        keys = _expert_keys(name, found, len(like))
        one = like.new_empty(like.size(0) * like.size(1) // len(keys), like.size(2))
        return stack(name, [part(key, name, one) for key in keys])

    weights: dict[str, Weight] = {}
    for names in tied_names(model):
        if not (present := [name for name in names if name in sources]):
            raise ValueError(f"the tensor {names[0]} is missing")
        weights |= dict.fromkeys(names, whole(present[0]))
        # As in `transformers`, weights that the config ties stay apart if the files' differ.
        for name in present[1:]:
            if not _are_equal(tensors, sources[present[0]][0].key, sources[name][0].key):
                owner, _, attribute = name.rpartition(".")
                apart = nn.Parameter(torch.empty_like(state[name]))
                setattr(model.get_submodule(owner), attribute, apart)
                weights[name] = whole(name)
    return weights


def _sources_by_name(
    model: Any, state: dict[str, Tensor], tensors: Mapping[str, Stored]
) -> dict[str, list[_Source]]:
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    base = model.base_model_prefix
    sources: dict[str, list[_Source]] = defaultdict(list)
    for key in dict.fromkeys(re.sub(r"\.qweight$", ".weight", name) for name in tensors):
        # The base model's prefix, if the name needs it, is put back by the renaming.
        own = key if key in state else _TEXT_PREFIX.sub("", key)
        if own != key and not own.startswith("lm_head."):
            own = f"{base}.{own}"
        name, pattern = rename_source_key(own, renamings, converters, base, state)
        if name not in state and own in state:
            name, pattern = own, None
        if name in state:
            converter = by_pattern.get(pattern)
            _check_conversion(key, converter)
            sources[name].append(_Source(key, converter, pattern))
    return dict(sources)


def _check_conversion(key: str, converter: Any) -> None:
    if converter is None:
        return
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    if steps not in _STACKINGS:
        names = " and ".join(name for name, _ in steps)
        raise ValueError(f"{key} needs transformers' conversion {names}, which is not supported")


def _expert_keys(name: str, sources: list[_Source], count: int) -> list[str]:
    """The keys of each expert's projections, in the order in which they are stacked."""
    found = {(int(re.findall(r"\.(\d+)\.", x.key)[-1]), x.pattern): x.key for x in sources}
    keys = []
    for expert in range(count):
        for pattern in sources[0].converter.source_patterns:
            if (key := found.pop((expert, pattern), None)) is None:
                part = pattern.replace("\\", "").replace("*", str(expert)).strip(".$")
                raise ValueError(f"the tensor {part} of {name} is missing")
            keys.append(key)
    if found:
        raise ValueError(f"the config has {count} experts, but there is also {min(found.values())}")
    return keys


def _plain(
    tensors: Mapping[str, Stored], key: str, name: str, like: Tensor, transposed: bool
) -> Weight:
    if (stored := tensors.get(key)) is None:
        raise ValueError(f"{key} is quantized, but config.json does not say how")
    if like.is_floating_point() and not (
        stored.dtype.is_floating_point and stored.dtype.itemsize > 1
    ):
        raise ValueError(f"{key} is {stored.dtype}, but has no scales in a supported format")
    check_shape(key, stored.shape, tuple(like.shape)[:: -1 if transposed else 1])
    shape = weight_shape(name, like)
    dtype = torch.float32 if stored.dtype == torch.float64 else stored.dtype

    def read() -> list[Tensor]:
        tensor = stored.read().to(dtype)
        return [tensor.T if transposed else tensor.reshape(shape)]

    return Weight(shape, dtype, read)


def _are_equal(tensors: Mapping[str, Stored], a: str, b: str) -> bool:
    """Whether two weights have the same entries, including any scales that go with them."""
    first, second = (
        {name.removeprefix(key): x for name, x in tensors.items() if name.startswith(key)}
        for key in (a, b)
    )
    return (
        "" in first
        and first.keys() == second.keys()
        and all(first[end].equals(second[end]) for end in first)
    )
