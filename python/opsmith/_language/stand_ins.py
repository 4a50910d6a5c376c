"""What takes the place of a model's attention, masks and experts while it is traced.

`transformers` looks each of them up by a name in the model's config, so no architecture is named.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import ops

NAME = "opsmith_traced"

_UNUSED_TENSORS = ("position_ids", "cache_position", "position_embeddings")
"""Models pass these to every kind of attention, and none reads them."""

_LAYERS_WITH_STATE = {"linear_attention", "hybrid", "mamba", "conv"}


@dataclass(frozen=True)
class Mask:
    """The rule that a model gives for a mask, and the window that this is taken for."""

    rule: Any
    window: int

    def check(self) -> None:
        """It is for after the trace, when tensors have values again."""
        near, window = torch.arange(-40, 40), self.window
        positions = torch.cat([near + 40, near + window, near + 2 * window]).clamp(min=0)
        query, key, zero = positions[:, None], positions[None, :], torch.tensor(0)
        expected = (key <= query) & ((query - key < window) | (window == 0))
        try:
            same = bool((self.rule(zero, zero, query, key) == expected).all())
        except Exception:  # The rule may hold tensors of the trace.
            same = False
        if not same:
            raise ValueError("its attention mask is neither causal nor a sliding window")


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size or 0)


def _attend(
    masks: set[Mask],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Mask):
        raise ValueError("its attention has a mask of its own")
    # Where a causal mask could be left out, `transformers` goes by this flag instead.
    if others.get("is_causal") is False or getattr(module, "is_causal", True) is False:
        raise ValueError("its attention is not causal")
    masks.add(attention_mask)
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in _UNUSED_TENSORS:
            raise ValueError(f"its attention takes {name}, such as a sink or a bias for each score")
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = ops._cached_attention(query, key, value, scaling, attention_mask.window, softcap or 0.0)
    return out.unsqueeze(0), None


def _mix_experts(experts: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    if experts.has_bias or experts.is_transposed or not experts.has_gate:
        raise ValueError("its experts have biases, transposed weights or no gate")
    if getattr(experts, "has_post_expert_norm", False):
        raise ValueError("its experts have norms of their own")
    count = experts.num_experts
    inner = experts._apply_gate(ops._experts(hidden[:, None], experts.gate_up_proj, choices, count))
    outputs: Tensor = ops._experts(inner, experts.down_proj, choices, count)
    return (outputs * shares[:, :, None]).sum(1)


def layers_with_state(model: Any) -> list[str]:
    """The kinds that no stand-in replaces. A trace would take minutes to unroll and refuse them."""
    return sorted(_LAYERS_WITH_STATE.intersection(getattr(model.config, "layer_types", None) or ()))


def use_stand_ins(model: Any) -> set[Mask]:
    """Returns a set that gets the masks which attention is given. One model is traced at a time."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    masks: set[Mask] = set()
    AttentionInterface.register(NAME, functools.partial(_attend, masks))
    AttentionMaskInterface.register(NAME, _mask)
    ExpertsInterface.register(NAME, _mix_experts)
    for module in model.modules():
        # RoBERTa and its kin would take the positions that we give, and be wrong in silence.
        if hasattr(module, "create_position_ids_from_input_ids"):
            raise ValueError("its positions skip the padding token, and do not count from 0")
        if (config := getattr(module, "config", None)) is not None:
            config._attn_implementation = config._experts_implementation = NAME
    return masks
