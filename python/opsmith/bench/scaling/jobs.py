"""A job of each family. Given a scale, each function makes the inputs and returns the call."""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

import opsmith
from opsmith import functional, nn
from opsmith.bench.embedding.workloads import WORKLOADS
from opsmith.bench.sparse import cases

Job = Callable[[], object]
CALLS = 8
"""A job is called at most so often."""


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


def all_to_all(scale: int) -> Job:
    return functools.partial(distributed.all_to_all_single, *torch.zeros(2, scale << 22))


def raw_ids(scale: int) -> Job:
    """The table is ten times as large too, and each step evicts as many rows as it admits."""
    count, optimizer = 81920 * scale, opsmith.optim.RowwiseAdagrad(lr=0.1)
    tables = nn.DynamicEmbedding({"t": 64}, "sum", optimizer, max_rows=2 * count)
    offsets, gradient = torch.arange(0, count + 1, 20), torch.randn(count // 20, 64)
    batches = iter(torch.randint(1 << 62, (CALLS + 2, count)))

    def step() -> None:
        tables(next(batches), offsets).backward(gradient)

    step()
    step()
    return step


def dense_step(scale: int) -> Job:
    layers = [
        torch.nn.Linear(415, 256),
        torch.nn.ReLU(),
        torch.nn.Dropout(),
        torch.nn.Linear(256, 1),
    ]
    opsmith.accelerate_(top := torch.nn.Sequential(*layers))
    dense = torch.randn(2048 * scale, 64, requires_grad=True)
    sparse = torch.randn(2048 * scale, 26, 64, requires_grad=True)
    return lambda: torch.autograd.grad(
        top(opsmith.dot_interaction(dense, sparse)).sum(), [dense, sparse, *top.parameters()]
    )


def hstu(scale: int) -> Job:
    offsets = torch.arange(32 * scale + 1) * 256
    x = torch.randn(int(offsets[-1]), 2, 64, requires_grad=True)
    return lambda: torch.autograd.grad(
        opsmith.hstu_attention(x, x, x, offsets, max_seq_len=256, alpha=0.125), x, x
    )


def encoder(layers: int) -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    return torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(layers))).eval()


def program_batch(scale: int) -> Job:
    x = torch.randn(16 * scale, 128, 384)
    return functools.partial(opsmith.compile(encoder(2), x, weights="int8", activations="int8"), x)


def compiling(scale: int) -> Job:
    x = torch.randn(1, 128, 384)
    # The first trace of a process also imports PyTorch's compiler.
    opsmith.compile(encoder(1), x)
    return functools.partial(opsmith.compile, encoder(2 * scale), x, weights="int8")


def opening(scale: int) -> Job:
    path = Path(tempfile.gettempdir(), "program")
    opsmith.compile(encoder(2 * scale), torch.randn(1, 128, 384)).save(path)
    return functools.partial(opsmith.load, path)


def quantizing(scale: int) -> Job:
    model = encoder(2 * scale)
    copies = iter([copy.deepcopy(model) for _ in range(CALLS)])
    return lambda: opsmith.quantize_(next(copies), "int4")


def publisher_of(rows: int) -> tuple[Any, torch.Tensor]:
    """And the weights of its one table."""
    tables = nn.TableBatchedEmbedding({"t": (rows, 64)})
    example = torch.arange(4), torch.tensor([0, 1, 4])
    return opsmith.Publisher(tables.eval(), example, tables="int8"), tables.weights["t"].detach()


def publishing(scale: int) -> Job:
    publisher, _ = publisher_of(500_000 * scale)
    return functools.partial(publisher.save, Path(tempfile.gettempdir(), "base"))


def applying(rows: int, changed: int) -> Job:
    (publisher, weights), folder = publisher_of(rows), Path(tempfile.gettempdir())
    publisher.save(folder / "base")
    for number in range(CALLS):
        weights[torch.randperm(rows)[:changed]] += 1
        publisher.save_delta(folder / str(number))
    program = opsmith.load(folder / "base")
    return lambda: program.apply_delta(folder / str(program.deltas_applied))


def generating(requests: int, prompt_tokens: int) -> Job:
    from opsmith.bench.language import random_llama

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
    folder = Path(tempfile.gettempdir(), "model")
    random_llama.write(
        random_llama.LLAMA_1B | sizes | {"num_attention_heads": 8, "vocab_size": 4096}, folder
    )
    model = opsmith.LanguageModel.load(folder, "int8")
    batches = iter(torch.randint(4096, (CALLS, requests, prompt_tokens)).tolist())
    return lambda: model.generate(next(batches), 8, stop_tokens=[])


ON_TWO_RANKS = ("all-reduce", "all-to-all")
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
    "all-to-all": all_to_all,
    "raw ids": raw_ids,
    "dense step": dense_step,
    "HSTU step": hstu,
    "quantize_, layers": quantizing,
    "compiling, layers": compiling,
    "opening a program, layers": opening,
    "running a program, batch": program_batch,
    "publishing, rows": publishing,
    "applying a delta, its rows": lambda scale: applying(500_000, 20_000 * scale),
    "applying a delta, the table's rows": lambda scale: applying(200_000 * scale, 20_000),
    "generating, requests": lambda scale: generating(8 * scale, 128),
    "generating, a prompt's tokens": lambda scale: generating(1, 512 * scale),
}
