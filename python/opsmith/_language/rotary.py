"""Rotary embeddings whose frequencies depend on how long the sequence is.

`transformers` changes a buffer when a sequence grows past some length. Here sequences of all
lengths share a batch, so each token gets the frequencies of its own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _WithFrequencies:
    """A rotary module, but for one of its buffers."""

    def __init__(self, module: Any, name: str, frequencies: Tensor) -> None:
        vars(self).update({name: frequencies, "_module": module})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _forward(
    module: Any,
    lengths: Callable[[], Tensor],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    typed = {} if layer_type is None else {"layer_type": layer_type}
    kind, parameters = _kinds_of(module)[layer_type]
    name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
    frequencies, length = getattr(module, name), lengths()[:, None]
    if kind == "longrope":
        limit = parameters["original_max_position_embeddings"]
        long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, "cpu", seq_len=limit + 1, **typed)
        frequencies = torch.where(length > limit, long, frequencies)
    elif kind == "dynamic":
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](module.config, "cpu", seq_len=length, **typed)
    own = inspect.unwrap(type(module).forward)
    return own(_WithFrequencies(module, name, frequencies), x, position_ids, **typed)


def _kinds_of(module: Any) -> dict[str | None, tuple[str, dict[str, Any]]]:
    """By the type of layer, or under None if all layers are alike."""
    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, dict):
        return {name: (kind, module.config.rope_parameters[name]) for name, kind in kinds.items()}
    return {None: (kinds, module.config.rope_parameters)} if isinstance(kinds, str) else {}


def follow_lengths(model: Any, lengths: Callable[[], Tensor]) -> dict[str, list[int]]:
    """Makes the model's rotary modules read each token's length. Returns the graph's properties."""
    properties: dict[str, list[int]] = {}
    for module in model.modules():
        for kind, parameters in _kinds_of(module).values():
            if kind == "longrope":
                properties["switches_beyond"] = [parameters["original_max_position_embeddings"]]
            elif kind == "dynamic":
                trained = module.config.max_position_embeddings
                properties["rescales_beyond"] = [trained]
                # Its frequencies stretch to any length, so only the cache sets a limit.
                properties["context_length"] = [2**31 - 1]
            else:
                continue
            module.forward = functools.partial(_forward, module, lengths)
    return properties
