"""Runs each family at a benchmark's size and at ten times that, and prints how its costs grow."""

import dataclasses
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import distributed

import opsmith
from opsmith import functional, nn
from opsmith.bench import harness, report
from opsmith.bench.embedding.workloads import WORKLOADS
from opsmith.bench.sparse import cases

Job = Callable[[], object]


def embedding(scale: int, served: bool) -> Job:
    workload = WORKLOADS["one-table"]
    (batch,) = dataclasses.replace(workload, samples=workload.samples * scale).batches("uniform", 1)
    shape = workload.tables[0][:2]
    tables = nn.TableBatchedEmbedding({"t": shape}, optimizer=opsmith.optim.Adagrad(lr=0.1))
    if served:
        return functools.partial(
            nn.QuantizedTableBatchedEmbedding.from_float(tables, "int8"), *batch
        )
    gradient = torch.randn(len(batch.offsets) - 1, shape[1])
    return lambda: tables(*batch).backward(gradient)


def sparse(scale: int, name: str) -> Job:
    size = cases.SIZES["large"]
    arguments = getattr(cases.Inputs(size._replace(samples=size.samples * scale)), name)()
    return functools.partial(getattr(torch.ops.opsmith, name), *arguments)


def linear(scale: int) -> Job:
    layer = nn.QuantizedLinear.from_float(torch.nn.Linear(4096, 4096), "int8")
    return functools.partial(layer, torch.randn(256 * scale, 4096))


def images(count: int, channels: int, size: int) -> torch.Tensor:
    return torch.randn(count, size, size, channels).permute(0, 3, 1, 2)


def convolution(scale: int) -> Job:
    layer = nn.Conv2d.from_float(torch.nn.Conv2d(64, 64, 3, padding=1), "float32")
    return functools.partial(layer, images(scale, 64, 56))


def block_copy(scale: int) -> Job:
    keys, values = torch.ones(2, 2048 * scale, 16, 8, 128, dtype=torch.bfloat16)
    pairs = torch.randperm(len(keys)).view(-1, 2)
    return lambda: opsmith.copy_blocks([keys], [values], pairs)


def attention(scale: int) -> Job:
    keys, values = torch.randn(2, 1024 * scale, 16, 8, 128, dtype=torch.bfloat16)
    query = torch.randn(8, 32, 128, dtype=torch.bfloat16)
    tables, lengths = torch.randperm(len(keys)).view(8, -1), torch.full((8,), 2048 * scale)
    return lambda: opsmith.paged_attention(query, keys, values, tables, lengths)


def all_reduce(scale: int) -> Job:
    return functools.partial(opsmith.Communicator().all_reduce, torch.zeros(scale << 24))


JOBS: dict[str, Callable[[int], Job]] = {
    "embedding step": functools.partial(embedding, served=False),
    "int8 lookup": functools.partial(embedding, served=True),
    **{
        name: functools.partial(sparse, name=name)
        for name in ("block_bucketize_sparse_features", "jagged_to_padded_dense")
    },
    "int8 linear": linear,
    "convolution": convolution,
    "sigmoid": lambda scale: functools.partial(functional.sigmoid, images(4 * scale, 192, 112)),
    "block copy": block_copy,
    "attention": attention,
    "all-reduce": all_reduce,
    "FFT": lambda scale: functools.partial(
        opsmith.fft.fft, torch.randn(128 * scale, 4096, dtype=torch.complex64)
    ),
    "normal": lambda scale: functools.partial(
        opsmith.random.Generator(seed=0).normal_, torch.zeros(scale << 22)
    ),
}


def measure(name: str, scale: int, store: str, ranks: int, rank: int) -> tuple[float, int]:
    """The median seconds of a call, and the first call's peak bytes beyond its inputs."""
    if ranks > 1:
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    job = JOBS[name](scale)
    before = harness.reset_peak_memory()
    job()
    peak = harness.peak_memory() - before
    times = []
    for _ in range(9):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times), peak


def measure_afresh(name: str, scale: int) -> tuple[float, int]:
    """In new processes, which hold no scratch memory from an earlier call."""
    ranks = 2 if name == "all-reduce" else 1
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(ranks) as pool,
    ):
        task = functools.partial(measure, name, scale, f"{folder}/store", ranks)
        return max(pool.map(task, range(ranks), chunksize=1))


def main() -> None:
    table = report.Table("Ten times the work. Memory includes the output.")
    for name in JOBS:
        harness.progress(name)
        (small, small_peak), (large, large_peak) = (measure_afresh(name, n) for n in (1, 10))
        table.rows.append(
            {
                "job": name,
                "ms": 1e3 * small,
                "x time": large / small,
                "peak MiB": small_peak / 2**20,
                "peak MiB at 10x": large_peak / 2**20,
            }
        )
    report.print_tables([table])


if __name__ == "__main__":
    main()
