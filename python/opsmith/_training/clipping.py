"""Lets PyTorch's clipping functions find a deferred gradient from its tables alone.

Programs often list their parameters once, and such a list cannot have a `PendingGradient`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed

from opsmith import _torch_private
from opsmith._training.pending import PendingGradient
from opsmith._training.weight import TableWeight, trainer_of


@_torch_private.breaks_the_graph
def _missing_gradients(parameters: list[Tensor]) -> list[Tensor]:
    listed, missing = set(map(id, parameters)), []
    for trainer in filter(None, dict.fromkeys(map(trainer_of, parameters))):
        if trainer.pending is None or id(trainer.pending) in listed:
            continue
        if any(weight.requires_grad and id(weight) not in listed for weight in trainer.weights):
            raise RuntimeError(
                "embedding tables: a module's deferred tables are clipped together, but only "
                "some of them were given. Give all of its parameters, or put these tables in a "
                "module of their own."
            )
        missing.append(trainer.pending)
    return missing


@_torch_private.breaks_the_graph
def _clip_with_shards(
    clip: Callable[..., Any],
    parameters: list[Any],
    max_norm: float,
    norm_type: float = 2.0,
    *rest: Any,
    **options: Any,
) -> Any:
    """Every rank must find the same norm, so all the shards' norms stand in for its own shard."""
    sharded = [parameter for parameter in parameters if _is_a_shard(parameter)]
    others = [parameter for parameter in parameters if not _is_a_shard(parameter)]
    for pending in sharded:
        own = torch.linalg.vector_norm(pending.grad, float(norm_type))[None]
        norms = [torch.empty_like(own) for _ in range(pending.group_of_shards.size())]
        distributed.all_gather(norms, own, pending.group_of_shards)
        others.append(torch.cat(norms))
        others[-1].grad = torch.cat(norms)
    total = clip(others, max_norm, norm_type, *rest, **options)
    torch.nn.utils.clip_grads_with_norm_(sharded, max_norm, total)
    return total


def _is_a_shard(parameter: Tensor) -> bool:
    return type(parameter) is PendingGradient and parameter.group_of_shards is not None


def _completing(clip: Callable[..., Any]) -> Callable[..., Any]:
    def complete(parameters: Tensor | Iterable[Tensor], *rest: Any, **options: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if any(type(parameter) is TableWeight for parameter in listed):
            listed += _missing_gradients(listed)
        if clip.__name__ == "clip_grad_norm_" and any(map(_is_a_shard, listed)):
            return _clip_with_shards(clip, listed, *rest, **options)
        # PyTorch warns about a generator that had run out, so an empty one is passed on as it came.
        return clip(listed or parameters, *rest, **options)

    return complete


@functools.cache
def watch_clipping() -> None:
    for clip in (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_):
        _torch_private.wrap_in_place(clip, _completing)
