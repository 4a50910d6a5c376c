"""Traces one step of a `transformers` decoder, without its weights, and lowers it to a graph."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from opsmith._compile import partition, tracing
from opsmith._compile.traced import tensors_of
from opsmith._language.rotary import follow_lengths
from opsmith._language.stand_ins import use_stand_ins
from opsmith._language.weights import Weight

_PREFIX = "decoder."


@dataclass
class Decoder:
    graph: dict[str, Any]
    """In the core's format, in which a constant's arrays are still numbers among `tensors`."""
    tensors: list[Weight | Tensor]


class _Step(nn.Module):
    """It has the inputs and the output that the core's `LanguageModel` asks for."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder
        self.given: list[Tensor] = []
        self.properties = follow_lengths(decoder, lambda: self.given[0])
        # Only the tokens that are picked go through the output layer, which is the largest.
        decoder.get_output_embeddings().register_forward_pre_hook(
            lambda _, hidden: hidden[0].index_select(-2, self.given[1])
        )

    def forward(self, ids: Tensor, positions: Tensor, lengths: Tensor, picked: Tensor) -> Tensor:
        self.given += [lengths, picked]
        try:
            # Without a mask, transformers would look for several sequences in the positions.
            logits: Tensor = self.decoder(
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(ids)[None],
                use_cache=False,
                return_dict=True,
            ).logits
        finally:
            self.given.clear()
        return logits.squeeze(0)


def _stand_in_for(model: Any, weights: Mapping[str, Weight]) -> None:
    """Gives each weight a shape on the CPU, and no memory."""
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module, order = model.get_submodule(path), weight.column_order
        old = getattr(module, attribute)
        empty = torch.zeros((), dtype=old.dtype).expand(weight.shape)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(module, attribute, nn.Parameter(empty, False) if is_parameter else empty)
        if order is None:
            continue
        if not isinstance(module, nn.Linear):
            raise ValueError(f"the columns of {name} are reordered, and it is no linear layer")
        module.register_buffer("column_order", order.long(), persistent=False)
        module.register_forward_pre_hook(lambda own, x: x[0].index_select(-1, own.column_order))


def _context_length(config: Any) -> int:
    length = getattr(config, "max_position_embeddings", None) or 2**31 - 1
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") in ("linear", "yarn"):
        trained = rotary.get("original_max_position_embeddings") or length
        length = max(length, int(trained * (rotary.get("factor") or 1)))
    return min(length, 2**31 - 1)


def trace_decoder(model: Any, weights: Mapping[str, Weight]) -> Decoder:
    """It changes the model, which then serves for nothing else."""
    masks = use_stand_ins(model)
    _stand_in_for(model, weights)
    step = _Step(model)
    example = (*(torch.arange(5) for _ in range(3)), torch.arange(3))
    tokens, picked = {0: Dim("tokens")}, {0: Dim("picked")}
    shapes = (tokens, tokens, tokens, picked)
    traced = tracing.trace(
        step, example, {}, shapes, tries_size_one=False, may_skip_decompositions=True
    )
    for mask in masks:
        mask.check()
    # Export assumes sizes of 2 or more. The core checks that only attention mixes tokens, and then
    # the trace holds for any.
    for symbol in traced.symbols.values():
        symbol.least = 0
    tensors = tensors_of(step)
    lowered = partition.lower(traced, tensors)
    if lowered.fallbacks:
        raise ValueError(f"these operators have no lowering: {', '.join(lowered.fallbacks)}")
    (part,) = lowered.parts
    graph = json.loads(part.text)
    graph["properties"] = {"context_length": [_context_length(model.config)]} | step.properties
    for node in graph["nodes"]:
        if "name" in node:
            node["name"] = node["name"].removeprefix(_PREFIX)
    own = tensors | lowered.constants
    return Decoder(graph, [weights.get(n.removeprefix(_PREFIX), own[n]) for n in part.tensors])
