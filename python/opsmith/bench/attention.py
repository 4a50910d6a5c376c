"""`opsmith bench attention`: block copy beside memcpy, and decode attention beside plain reads."""

import concurrent.futures
import ctypes

import torch
from torch import Tensor
from torch.nn import functional

import opsmith
from opsmith import _memory
from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

_BLOCK, _WIDTH = 16, 128
BLOCK_SHAPE = (_BLOCK, 8, _WIDTH)
# The heads of the cache, and of the query.
_ATTENTION = {"attention-mha": (8, 8), "attention-gqa4": (8, 32), "attention-gqa8": (4, 32)}
# Layers, blocks, and copies in a call.
_COPIES = {"copy-one-layer": (1, 8192, 1024), "copy-all-layers": (32, 256, 32)}


def _cache(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    cache = _memory.empty(shape, dtype)
    values = torch.randn(1 << 20).add_(0.1)
    for number, part in enumerate(cache.view(-1).split(len(values) - 1024)):
        part.copy_(values[number % 1024 :][: len(part)])
    return cache


def _copy(name: str, settings: harness.Settings) -> Row:
    layers, blocks, count = _COPIES[name]
    memory = _cache(2 * layers, blocks, *BLOCK_SHAPE)
    caches = memory.unbind()
    mappings = torch.randperm(blocks).view(-1, count, 2).unbind()
    moved = len(caches) * count * memory[0, 0].nbytes
    expected = memory[:, mappings[0][:, 0]]
    opsmith.copy_blocks(caches[:layers], caches[layers:], mappings[0])
    harness.require_same("indexing", memory[:, mappings[0][:, 1]], expected)

    def indexing(number: int) -> None:
        sources, destinations = mappings[number % len(mappings)].T
        for cache in caches:
            cache[destinations] = cache[sources]

    with concurrent.futures.ThreadPoolExecutor(settings.threads) as threads:

        def memcpy(number: int) -> None:
            start = memory.data_ptr() + number % len(mappings) * 2 * moved
            share = moved // settings.threads
            starts = range(start, start + share * settings.threads, share)
            list(threads.map(lambda first: ctypes.memmove(first + moved, first, share), starts))

        ours, plain, indexed = harness.median_seconds(
            [
                lambda n: opsmith.copy_blocks(
                    caches[:layers], caches[layers:], mappings[n % len(mappings)]
                ),
                memcpy,
                indexing,
            ],
            settings.seconds,
        )
    return {
        "workload": name,
        "MiB": moved >> 20,
        "GB/s": moved / ours / 1e9,
        "memcpy GB/s": moved / plain / 1e9,
        "share": plain / ours,
        "x indexing": indexed / ours,
    }


def _attention(name: str, dtype: torch.dtype, seconds: float) -> Row:
    (heads, query_heads), sequences, length, batches = _ATTENTION[name], 8, 2048, 4
    memory = _cache(2, batches * sequences * length // _BLOCK, _BLOCK, heads, _WIDTH, dtype=dtype)
    keys, values = memory
    tables = torch.randperm(len(keys)).view(batches, sequences, -1)
    query, lengths = (
        torch.randn(sequences, query_heads, _WIDTH).to(dtype),
        torch.full((sequences,), length),
    )

    def ours(number: int) -> Tensor:
        return opsmith.paged_attention(query, keys, values, tables[number % batches], lengths)

    def gathered(number: int) -> Tensor:
        k, v = (cache[tables[number % batches]].flatten(1, 2).transpose(1, 2) for cache in memory)
        return functional.scaled_dot_product_attention(query[:, :, None], k, v, enable_gqa=True)[
            :, :, 0
        ]

    harness.require_same("scaled_dot_product_attention", ours(0).float(), gathered(0).float(), 0.01)
    rows = memory.view(torch.uint8).view(-1, 1024)
    in_order = torch.arange(len(rows))
    paged, stock, *reads = harness.median_seconds(
        [
            ours,
            gathered,
            lambda _: ops._probe_rows(rows, in_order),
            lambda _: rows.view(torch.int64).max(),
        ],
        seconds,
    )
    rate, bandwidth = memory.nbytes / batches / paged, memory.nbytes / min(reads)
    return {
        "workload": name,
        "cache": str(dtype).removeprefix("torch."),
        "ms": 1e3 * paged,
        "GB/s": rate / 1e9,
        "read GB/s": bandwidth / 1e9,
        "share": rate / bandwidth,
        "x gather + SDPA": stock / paged,
    }


def run(settings: harness.Settings) -> list[Table]:
    copies = Table(
        "Block copy. GB/s counts each byte once.",
        charted={"x indexing": "Block copy / indexing"},
        limits={"share": "Block copy / memcpy"},
    )
    attention = Table(
        "Decode attention of 8 sequences of 2048 tokens, with heads 128 wide.",
        charted={"x gather + SDPA": "Decode attention / gather + SDPA"},
        limits={"share": "Decode attention / reading the cache"},
    )
    with torch.inference_mode():
        for name in settings.select({**_COPIES, **_ATTENTION}):
            harness.progress(name)
            if name in _COPIES:
                copies.rows.append(_copy(name, settings))
            else:
                dtypes = (torch.float32, torch.bfloat16)
                attention.rows += [_attention(name, dtype, settings.seconds) for dtype in dtypes]
    return [copies, attention]
