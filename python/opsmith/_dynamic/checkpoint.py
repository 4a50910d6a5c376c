"""A dynamic table's part of a `state_dict`.

A shard's keys end in `_RANK_of_RANKS`. So the ranks' dictionaries can be merged without loss, and
torch.distributed.checkpoint, which saves one of the tensors that share a key, saves them all.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith._ops.library import ops

State = dict[str, Tensor]
"""In the order that the operators have it."""

_SHARD = re.compile(r"(\w+)_(\d+)_of_(\d+)")


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1

    @property
    def suffix(self) -> str:
        return "" if self.ranks == 1 else f"_{self.rank}_of_{self.ranks}"


def split_key(key: str) -> tuple[str, Place]:
    """A key, without its table's prefix, as its field and its shard."""
    found = _SHARD.fullmatch(key)
    return (found[1], Place(int(found[2]), int(found[3]))) if found else (key, Place())


def fields(eviction: str, optimizer_keys: list[str]) -> list[str]:
    scores = "last_lookup" if eviction == "lru" else "uses"
    lists = ["ids", scores, "last_used_step", "free_rows", "waiting", "free_waiting"]
    return [*lists, "counters", "weight", *optimizer_keys]


def state_for(
    place: Place,
    entries: Mapping[str, Any],
    like: State,
    steps_taken: int,
    max_rows: int | None,
) -> tuple[State | None, list[str]]:
    """What this rank should hold, if `entries` has the table, and the keys that they lack. `like`
    is the state of an empty table."""
    shards: dict[Place, dict[str, Any]] = {}
    for key, value in entries.items():
        field, owner = split_key(key)
        if field in like:
            shards.setdefault(owner, {})[field] = value
    if not shards:
        return None, [field + place.suffix for field in like]
    used = _shards_to_read(place, sorted(shards))
    states = [_completed(shards[owner], owner, like, steps_taken) for owner in used]
    if max_rows is not None and (rows := sum(len(each["ids"]) for each in states)) > max_rows:
        raise RuntimeError(f"the checkpoint has {rows} rows, but max_rows is {max_rows}")
    missing = [f + owner.suffix for owner in used for f in like if f not in shards[owner]]
    return states[0] if used == [place] else _resharded(states, place), missing


def _shards_to_read(place: Place, present: list[Place]) -> list[Place]:
    ranks = present[0].ranks
    if any(owner.ranks != ranks for owner in present):
        raise RuntimeError("the checkpoint mixes shards of different numbers of ranks")
    if place in present:
        return [place]
    if [owner.rank for owner in present] != list(range(ranks)):
        raise RuntimeError(
            f"rank {place.rank} of {place.ranks} needs its own shard or all of them, but the "
            f"checkpoint has only ranks {[owner.rank for owner in present]} of {ranks}. Merge the "
            "ranks' state_dicts into one."
        )
    return present


def _completed(given: dict[str, Any], owner: Place, like: State, steps_taken: int) -> State:
    for field in ("ids", "weight"):
        if field not in given:
            raise RuntimeError(f"the checkpoint has only part of it, and no {field + owner.suffix}")
    state, rows = {}, torch.as_tensor(given["ids"]).numel()
    for field, empty in like.items():
        if field == "counters":
            shape = list(empty.shape)
        elif _has_a_row_per_id(field):
            shape = [rows, *empty.shape[1:]]
        else:
            shape = [*(given[field].shape[:1] if field in given else [0]), *empty.shape[1:]]
        if field not in given:
            state[field] = empty.new_full(shape, steps_taken if field == "last_used_step" else 0)
            continue
        value = given[field]
        if not isinstance(value, Tensor) or value.is_floating_point() != empty.is_floating_point():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise RuntimeError(f"its {field} must be a tensor like {empty.dtype}, got {found}")
        if list(value.shape) != shape:
            raise RuntimeError(f"its {field} must have shape {shape}, got {list(value.shape)}")
        state[field] = value.detach().to("cpu", empty.dtype).contiguous()
    return state


def _has_a_row_per_id(field: str) -> bool:
    return field not in ("free_rows", "waiting", "free_waiting", "counters")


def _resharded(states: list[State], place: Place) -> State:
    counters = torch.stack([state["counters"] for state in states])
    if len(lookups := counters[:, 0].unique()) > 1:
        raise RuntimeError(
            f"its shards were saved at different times: after {lookups.tolist()} lookups"
        )

    def is_own(ids: Tensor) -> Tensor:
        owners: Tensor = ops._shard_of(ids.contiguous(), place.ranks)
        return owners == place.rank

    kept = [is_own(state["ids"]) for state in states]
    own = {field: value[:0] for field, value in states[0].items()}
    for field in filter(_has_a_row_per_id, own):
        own[field] = torch.cat([state[field][k] for state, k in zip(states, kept, strict=True)])
    own["waiting"] = torch.cat([s["waiting"][is_own(s["waiting"][:, 0])] for s in states])
    # The totals are shared out, so that they still add up over the ranks.
    totals = (counters.sum(0)[1:] + place.rank) // place.ranks
    own["counters"] = torch.cat([lookups, totals])
    return own
