"""`all_to_all_single` on our backend and on gloo, beside a plain copy of as many bytes."""

import ctypes
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, distributed

from opsmith.bench import harness, ranks
from opsmith.bench.report import Row

_SIZES = (8 << 10, 256 << 10, 8 << 20)
_ROTATED_BYTES = 96 << 20


def _row(ours: Any, size: int, seconds: float) -> Row:
    count = max(min(_ROTATED_BYTES // (2 * size), 64), 2)
    pairs = itertools.cycle(
        [(torch.zeros(size // 4), torch.randn(size // 4)) for _ in range(count)]
    )

    def exchange(group: Any) -> Tensor:
        out, given = next(pairs)
        distributed.all_to_all_single(out, given, group=group)
        return out

    def copy() -> None:
        out, given = next(pairs)
        ctypes.memmove(out.data_ptr(), given.data_ptr(), size)

    out, given = next(pairs)
    distributed.all_to_all_single(out, given, group=ours)
    distributed.all_to_all_single(expected := torch.empty_like(out), given)
    harness.require_same("gloo", out, expected)
    calls = [functools.partial(exchange, group) for group in (ours, None)]
    mine, gloo, copying = ranks.seconds_in_step([*calls, copy], seconds)
    return {
        "KiB": str(size >> 10),
        "opsmith us": 1e6 * mine,
        "gloo us": 1e6 * gloo,
        "x gloo": gloo / mine,
        "memcpy us": 1e6 * copying,
    }


def _rows(seconds: float) -> list[Row]:
    ours = distributed.new_group(backend="opsmith")
    return [_row(ours, size, seconds) for size in _SIZES]


def rows(seconds: float) -> list[Row]:
    harness.progress("all-to-all, on two ranks")
    return list(ranks.on_two_ranks(1, _rows, seconds))
