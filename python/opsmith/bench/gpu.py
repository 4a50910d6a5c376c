"""`opsmith bench gpu`: lookups and block copy beside a plain copy, training beside PyTorch's sparse
embeddings, and products beside the vendor's BLAS.

A call from Python takes the host longer than many of these kernels take the GPU. So whatever a
graph can capture is timed twice: replayed, which shows the kernels, and called from Python.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import opsmith
from opsmith.bench import harness
from opsmith.bench.attention import BLOCK_SHAPE
from opsmith.bench.embedding import trainers
from opsmith.bench.embedding.workloads import DISTRIBUTIONS, WORKLOADS, Batch, Workload
from opsmith.bench.report import Row, Table

DEVICE = "cuda"
# Layers, blocks, and copies in a call.
COPIES = {"copy-one-layer": (1, 65536, 8192), "copy-all-layers": (32, 2048, 256)}
SQUARES = {"gemm-1024": 1024, "gemm-4096": 4096}
SIGNAL_POINTS = 1 << 24
_SIGNALS = ("fft", "uniform", "normal")
PROBE_BYTES = 1 << 30
# The workloads' batches suit a CPU. Lookups are also timed with this many times the samples.
LARGER_BATCH = 16
# A timing covers this many calls and one wait. Each has its own input and its own output, so that
# the L2 cache does not serve one call with what the last has left there.
QUEUED_CALLS = 16


def _queued(call: harness.Call) -> Callable[[], object]:
    return lambda: [call(number) for number in range(QUEUED_CALLS)]


def _captured(call: harness.Call) -> Callable[[], object]:
    call(0)  # The vendors' libraries set themselves up in their first call.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _queued(call)()
    return graph.replay


def _seconds(queues: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The time of one call in each."""

    def waited_for(queue: Callable[[], object]) -> harness.Call:
        return lambda _: (queue(), torch.get_device_module(DEVICE).synchronize())

    with opsmith.gpu.deferred_checks():
        times = harness.median_seconds([waited_for(queue) for queue in queues], seconds)
    return [time / QUEUED_CALLS for time in times]


def _beside_a_copy(call: harness.Call, moved: int, seconds: float) -> Row:
    """`moved` counts the bytes read and the bytes written."""
    source, destination = torch.empty(2, PROBE_BYTES // 4, device=DEVICE).normal_()
    length = min(moved // 8, len(source))
    pieces = len(source) // length

    def copy_as_much(number: int) -> None:
        start = number % pieces * length // 64 * 64
        destination[start : start + length].copy_(source[start : start + length])

    queues = [_captured(call), _queued(call), _captured(copy_as_much)]
    replayed, called, equal, large = _seconds(
        [*queues, _queued(lambda _: destination.copy_(source))], seconds
    )
    bandwidth = 2 * PROBE_BYTES / large
    return {
        "MB": moved / 1e6,
        "µs": 1e6 * replayed,
        "copy GB/s": bandwidth / 1e9,
        "share": moved / replayed / bandwidth,
        "share of a copy as small": 8 * length / equal / bandwidth,
        "share from Python": moved / called / bandwidth,
    }


def _on_device(batches: Sequence[Batch]) -> list[Batch]:
    return [Batch(*(tensor.to(DEVICE) for tensor in batch)) for batch in batches]


def _lookups(name: str, given: Workload, seconds: float) -> Iterator[Row]:
    floats = trainers.Opsmith(given, "sgd").module
    assert isinstance(floats, opsmith.nn.TableBatchedEmbedding)
    workloads = given, dataclasses.replace(given, samples=LARGER_BATCH * given.samples)
    inputs = [workload.batches("uniform", QUEUED_CALLS) for workload in workloads]
    for row_type in ("float32", "float16", "int8", "int4"):
        module = opsmith.nn.QuantizedTableBatchedEmbedding.from_float(floats, row_type)
        results = [module(*batches[0]) for batches in inputs]
        module.to(DEVICE)
        for workload, batches, expected in zip(workloads, inputs, results, strict=True):
            figures = _lookup(module, workload, _on_device(batches), expected, seconds)
            yield {"workload": name, "samples": workload.samples, "rows": row_type, **figures}


def _lookup(
    module: opsmith.nn.QuantizedTableBatchedEmbedding,
    workload: Workload,
    batches: Sequence[Batch],
    expected: Tensor,
    seconds: float,
) -> Row:
    harness.require_same("the CPU's lookup", module(*batches[0]), expected.to(DEVICE), 1e-4)
    by_table = zip(workload.ids_by_table(batches[0]), module.tables.values(), strict=True)
    moved = sum(len(ids) * table.weight.size(1) for ids, table in by_table)
    moved += expected.nbytes + sum(tensor.nbytes for tensor in batches[0])
    return _beside_a_copy(lambda n: module(*batches[n]), moved, seconds)


def _training(
    name: str, workload: Workload, optimizer: str, distribution: str, seconds: float
) -> Row:
    with torch.device(DEVICE):
        ours = trainers.Opsmith(workload, optimizer)
        theirs = trainers.Pytorch(workload, optimizer)
    batches = _on_device(workload.batches(distribution, QUEUED_CALLS))
    theirs.prepare(batches)
    gradients = [torch.randn(workload.output_shape(b), device=DEVICE) for b in batches]
    for own, other in zip(ours.weights, theirs.weights, strict=True):
        other.detach().copy_(own)

    def stepper(trainer: trainers.Trainer) -> harness.Call:
        return lambda n: trainer.step(batches[n], gradients[n]).shape

    steps = [stepper(ours), stepper(theirs)]
    for step in steps:
        step(0)
    for own, other in zip(ours.weights, theirs.weights, strict=True):
        harness.require_same("PyTorch's update", own, other.detach(), 1e-3)
    fused, stock = _seconds([_queued(step) for step in steps], seconds)
    return {
        "workload": name,
        "optimizer": optimizer,
        "ids": distribution,
        "µs": 1e6 * fused,
        "x PyTorch": stock / fused,
    }


def _copy(name: str, seconds: float) -> Row:
    layers, blocks, count = COPIES[name]
    memory = torch.randn(2 * layers, blocks, *BLOCK_SHAPE, dtype=torch.bfloat16, device=DEVICE)
    keys, values = memory[:layers].unbind(), memory[layers:].unbind()
    mappings = torch.randperm(blocks, device=DEVICE).view(-1, count, 2).unbind()
    expected = memory[:, mappings[0][:, 0]]

    def copy(number: int) -> None:
        opsmith.copy_blocks(keys, values, mappings[number % len(mappings)])

    copy(0)
    harness.require_same("indexing", memory[:, mappings[0][:, 1]], expected)
    return {"workload": name, **_beside_a_copy(copy, 2 * expected.nbytes, seconds)}


def _product(side: int, dtype: torch.dtype, transposed: bool, seconds: float) -> Row:
    shape = (2, QUEUED_CALLS, side, side)
    if dtype == torch.int8:
        a, b = torch.randint(-128, 128, shape, dtype=dtype, device=DEVICE)
    else:
        a, b = torch.randn(shape, dtype=dtype, device=DEVICE)
    lefts, rights = a.unbind(), (b.mT if transposed else b).unbind()
    peer = torch._int_mm if dtype == torch.int8 else torch.mm

    def ours(number: int) -> Tensor:
        return opsmith.gemm(lefts[number], rights[number])

    def theirs(number: int) -> Tensor:
        return peer(lefts[number], rights[number])

    expected = theirs(0)
    tolerance = 0 if dtype == torch.int8 else max(2 * torch.finfo(dtype).eps, 1e-5)
    if (ours(0) - expected).abs().max() > tolerance * expected.abs().max():
        raise RuntimeError("the vendor's product differs from opsmith's")
    queues = [how(call) for how in (_captured, _queued) for call in (ours, theirs)]
    own, vendor, own_called, vendor_called = _seconds(queues, seconds)
    operations = (8 if dtype.is_complex else 2) * side**3
    return {
        "side": side,
        "type": str(dtype).removeprefix("torch."),
        "product": "a @ b.T" if transposed else "a @ b",
        "TOP/s": operations / own / 1e12,
        "vendor TOP/s": operations / vendor / 1e12,
        "ratio": vendor / own,
        "ratio from Python": vendor_called / own_called,
    }


def _products(side: int, seconds: float) -> Iterator[Row]:
    narrow = (torch.float16, torch.bfloat16, torch.int8)
    for dtype, transposed in itertools.product(narrow, (True, False)):
        yield _product(side, dtype, transposed, seconds)
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        yield _product(side, dtype, True, seconds)


def _beside_the_vendor(name: str, seconds: float) -> Row:
    x = torch.randn(QUEUED_CALLS, SIGNAL_POINTS // 1024, 1024, device=DEVICE)
    if name == "fft":
        signals = torch.complex(x, x.flip(1))
        harness.require_same(
            "torch.fft", opsmith.fft.fft(signals[0]), torch.fft.fft(signals[0]), 1e-3
        )
        calls: list[harness.Call] = [
            lambda n: opsmith.fft.fft(signals[n]),
            lambda n: torch.fft.fft(signals[n]),
        ]
    else:
        fill = getattr(opsmith.random.Generator(1), name + "_")
        calls = [lambda n: fill(x[n]), lambda n: getattr(x[n], name + "_")()]
    own, vendor = _seconds([_queued(call) for call in calls], seconds)
    return {"workload": name, "µs": 1e6 * own, "x PyTorch": vendor / own}


def run(settings: harness.Settings) -> list[Table]:
    lookups = Table(
        "GPU lookups of uniform ids, replayed. The shares are of a large copy's bandwidth, and "
        "count what is read and what is written."
    )
    steps = Table(
        "GPU training steps from Python, beside sparse EmbeddingBag and torch.optim.",
        charted={"x PyTorch": "GPU embedding step / PyTorch"},
    )
    copies = Table("GPU block copy, replayed.")
    products = Table("GPU square products, replayed, beside torch.mm.")
    signals = Table(
        f"GPU transforms of length 1024, and random numbers: {SIGNAL_POINTS} of each.",
        charted={"x PyTorch": "GPU FFT and random numbers / PyTorch"},
    )
    seconds = settings.seconds
    for name in settings.select({**WORKLOADS, **COPIES, **SQUARES, **dict.fromkeys(_SIGNALS)}):
        harness.progress(name)
        if name in WORKLOADS:
            lookups.rows.extend(_lookups(name, WORKLOADS[name], seconds))
            for optimizer, ids in itertools.product(("sgd", "adagrad", "adam"), DISTRIBUTIONS):
                steps.rows.append(_training(name, WORKLOADS[name], optimizer, ids, seconds))
        elif name in _SIGNALS:
            signals.rows.append(_beside_the_vendor(name, seconds))
        elif name in COPIES:
            copies.rows.append(_copy(name, seconds))
        else:
            products.rows.extend(_products(SQUARES[name], seconds))
    return [lookups, steps, copies, products, signals]
