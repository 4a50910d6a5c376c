"""Lookups in quantized tables: throughput on the embedding workloads, and latency."""

import dataclasses
import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.embedding.workloads import DISTRIBUTIONS, Batch, Workload
from opsmith.bench.report import Row, Table
from opsmith.nn import QuantizedTable, QuantizedTableBatchedEmbedding

# Each with FBGEMM's name for it.
_TYPES = {
    "int8": "int8",
    "int4": "int4",
    "int2": "int2",
    "fp8": "fp8",
    "float16": "fp16",
    "float32": "fp32",
}
_COMMONEST = ("int8", "int4")
_WIDE = ("multi-hot", "skewed", "one-table")
_BATCHES = 31
_LATENCY_SAMPLES = 8192

Module = Callable[[Tensor, Tensor], Tensor]


def _modules(workload: Workload, row_type: str) -> tuple[Module, Module]:
    """opsmith's and FBGEMM's, with the same bytes, float32 output, and their own bounds checks."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    values = {shape: torch.rand(shape) - 0.5 for shape in {table[:2] for table in workload.tables}}
    # FBGEMM's module reads fp8 with a bias of 7.
    exact_type = "fp8_e4b7" if row_type == "fp8" else row_type
    tables = [QuantizedTable.from_float(values[t[:2]], exact_type) for t in workload.tables]
    sparse_type, host = tbe.SparseType(_TYPES[row_type]), tbe.EmbeddingLocation.HOST
    theirs = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.width, sparse_type, host) for table in workload.tables],
        device="cpu",
        output_dtype=tbe.SparseType.FP32,
    )
    theirs.initialize_weights()
    for (rows, _), table in zip(theirs.split_embedding_weights(False), tables, strict=True):
        rows.copy_(table.weight)
    return QuantizedTableBatchedEmbedding({str(i): t for i, t in enumerate(tables)}), theirs


def _calls(modules: Sequence[Module], batches: Sequence[Batch]) -> list[harness.Call]:
    narrow = [(batch.indices.int(), batch.offsets.int()) for batch in batches]
    ours, theirs = (module(*narrow[0]) for module in modules)
    harness.require_same("FBGEMM's lookup", ours, theirs, 1e-4)

    def call_of(module: Module) -> harness.Call:
        return lambda n: module(*narrow[n % len(narrow)])

    return [call_of(module) for module in modules]


def _throughput(modules: Sequence[Module], batches: Sequence[Batch], seconds: float) -> Row:
    ours, theirs = _calls(modules, batches)
    calls = [ours, ours, theirs]
    all_threads, one, peer = harness.median_seconds(calls, seconds, harness.ALL_AND_ONE_THREAD)
    return {
        "opsmith ms": 1e3 * all_threads,
        "FBGEMM ms": 1e3 * peer,
        "x FBGEMM": peer / all_threads,
        "on one thread": peer / one,
    }


def _beside_memory(
    modules: Sequence[Any], workload: Workload, batches: Sequence[Batch], seconds: float
) -> Row:
    """Beside a loop that reads the same rows, table by table, and does nothing with them."""
    tables = [table.weight for table in modules[0].tables.values()]
    ids = [workload.ids_by_table(batch) for batch in batches]

    def read(number: int) -> None:
        for table, own in zip(tables, ids[number % len(ids)], strict=True):
            ops._probe_rows(table, own)

    ours, peer, bare = harness.median_seconds([*_calls(modules, batches), read], 3 * seconds)
    return {"opsmith ms": 1e3 * ours, "x FBGEMM": peer / ours, "x a bare read": bare / ours}


def _latency(modules: Sequence[Module], workload: Workload, samples: int, seconds: float) -> Row:
    small = dataclasses.replace(workload, samples=samples)
    batches = small.batches("uniform", min(_LATENCY_SAMPLES // samples, 1024))
    row: Row = {}
    times = harness.all_seconds(_calls(modules, batches), max(seconds, 0.05))
    for name, each in zip(("opsmith", "FBGEMM"), times, strict=True):
        percentiles = statistics.quantiles(each, n=100)
        row |= {f"{name} median µs": 1e6 * percentiles[49], f"{name} p99 µs": 1e6 * percentiles[98]}
    return row


def _summary(name: str, cases: Sequence[dict[str, Any]]) -> Row:
    row: Row = {"type": name}
    for column in ("x FBGEMM", "on one thread"):
        row[column] = harness.geometric_mean(case[column] for case in cases)
        row[f"{column}, least"] = min(case[column] for case in cases)
    return row


@torch.inference_mode()
def run(workloads: Mapping[str, Workload], seconds: float) -> list[Table]:
    cases = Table(
        "Quantized lookups. FBGEMM's kernel uses one thread.",
        charted={
            "x FBGEMM": "Quantized lookup / FBGEMM",
            "on one thread": "Quantized lookup on one thread / FBGEMM",
        },
    )
    latency = Table("Latency of small batches, with uniform ids.")
    wide = Table(
        "int8 lookups of wide rows in long bags.",
        limits={"x a bare read": "int8 lookups of wide rows / reading the same rows"},
    )
    for name, workload in workloads.items():
        batches = {ids: workload.batches(ids, _BATCHES) for ids in DISTRIBUTIONS}
        for row_type in _TYPES:
            harness.progress(f"{name}, {row_type}")
            label: Row = {"workload": name, "type": row_type}
            modules = _modules(workload, row_type)
            for ids in DISTRIBUTIONS:
                cases.rows.append(
                    {**label, "ids": ids, **_throughput(modules, batches[ids], seconds)}
                )
            for ids in DISTRIBUTIONS if row_type == "int8" and name in _WIDE else ():
                found = _beside_memory(modules, workload, batches[ids], seconds)
                wide.rows.append({"workload": name, "ids": ids, **found})
            for samples in (1, 32) if row_type in _COMMONEST else ():
                latency.rows.append(
                    {**label, "batch": samples, **_latency(modules, workload, samples, seconds)}
                )
            del modules
            gc.collect()
    groups = (
        {"int8 and int4": _COMMONEST, **{name: (name,) for name in _TYPES}} if workloads else {}
    )
    summary = Table("Geometric means.")
    for name, types in groups.items():
        summary.rows.append(_summary(name, [row for row in cases.rows if row["type"] in types]))
    return [cases, summary, wide, latency]
