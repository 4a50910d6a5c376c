"""`opsmith bench gpu`: lookups and block copy beside a plain copy, training beside PyTorch's sparse
embeddings, and products beside the vendor's BLAS."""

import itertools
from collections.abc import Sequence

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
# A timing covers this many calls and one wait, so that launching overlaps with running.
QUEUED_CALLS = 10

_BATCHES = 8


def _seconds(calls: Sequence[harness.Call], seconds: float) -> list[float]:
    def queued(call: harness.Call) -> harness.Call:
        def run(number: int) -> None:
            for i in range(QUEUED_CALLS):
                call(number * QUEUED_CALLS + i)
            torch.get_device_module(DEVICE).synchronize()

        return run

    with opsmith.gpu.deferred_checks():
        times = harness.median_seconds([queued(call) for call in calls], seconds)
    return [time / QUEUED_CALLS for time in times]


def _beside_a_copy(call: harness.Call, moved: float, seconds: float) -> Row:
    """`moved` counts the bytes read and the bytes written."""
    source, destination = torch.zeros(2, PROBE_BYTES, dtype=torch.uint8, device=DEVICE)
    ours, copy = _seconds([call, lambda _: destination.copy_(source)], seconds)
    rate, bandwidth = moved / ours / 1e9, 2 * PROBE_BYTES / copy / 1e9
    return {
        "µs": 1e6 * ours,
        "GB/s": rate,
        "copy GB/s": bandwidth,
        "share": rate / bandwidth,
        "target": 0.7,
    }


def _on_device(batches: Sequence[Batch]) -> list[Batch]:
    return [Batch(*(tensor.to(DEVICE) for tensor in batch)) for batch in batches]


def _lookup(name: str, workload: Workload, row_type: str, seconds: float) -> Row:
    on_cpu = workload.batches("uniform", _BATCHES)
    batches = _on_device(on_cpu)
    floats = trainers.Opsmith(workload, "sgd").module
    assert isinstance(floats, opsmith.nn.TableBatchedEmbedding)
    module = opsmith.nn.QuantizedTableBatchedEmbedding.from_float(floats, row_type)
    expected = module(*on_cpu[0])
    module.to(DEVICE)
    harness.require_same("the CPU's lookup", module(*batches[0]).cpu(), expected, 1e-4)
    by_table = zip(workload.ids_by_table(on_cpu[0]), module.tables.values(), strict=True)
    moved = sum(len(ids) * table.weight.size(1) for ids, table in by_table)
    moved += expected.nbytes + sum(tensor.nbytes for tensor in on_cpu[0])
    figures = _beside_a_copy(lambda n: module(*batches[n % _BATCHES]), moved, seconds)
    return {"workload": name, "rows": row_type, **figures}


def _training(
    name: str, workload: Workload, optimizer: str, distribution: str, seconds: float
) -> Row:
    with torch.device(DEVICE):
        ours = trainers.Opsmith(workload, optimizer)
        theirs = trainers.Pytorch(workload, optimizer)
    batches = _on_device(workload.batches(distribution, _BATCHES))
    theirs.prepare(batches)
    gradients = [torch.randn(workload.output_shape(b), device=DEVICE) for b in batches]
    for own, other in zip(ours.weights, theirs.weights, strict=True):
        other.detach().copy_(own)

    def stepper(trainer: trainers.Trainer) -> harness.Call:
        return lambda n: trainer.step(batches[n % _BATCHES], gradients[n % _BATCHES])

    steps = [stepper(ours), stepper(theirs)]
    for step in steps:
        step(0)
    for own, other in zip(ours.weights, theirs.weights, strict=True):
        harness.require_same("PyTorch's update", own, other.detach(), 1e-3)
    fused, stock = _seconds(steps, seconds)
    return {
        "workload": name,
        "optimizer": optimizer,
        "ids": distribution,
        "µs": 1e6 * fused,
        "x PyTorch": stock / fused,
        "target": 3,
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


def _product(side: int, dtype: torch.dtype, seconds: float) -> Row:
    # Sums of these are exact in every type, and the vendor's int8 kernel wants `b` by columns.
    a, b = torch.randint(-2, 3, (2, _BATCHES, side, side), device=DEVICE).to(dtype)
    peer = torch._int_mm if dtype == torch.int8 else torch.mm

    def ours(number: int) -> Tensor:
        return opsmith.gemm(a[number % _BATCHES], b[number % _BATCHES].T)

    def theirs(number: int) -> Tensor:
        return peer(a[number % _BATCHES], b[number % _BATCHES].T)

    tolerance = {torch.float16: 0.25, torch.bfloat16: 2}.get(dtype, 0)
    if (ours(0) - theirs(0)).abs().max() > tolerance:
        raise RuntimeError("the vendor's product differs from opsmith's")
    own, vendor = _seconds([ours, theirs], seconds)
    operations = (8 if dtype.is_complex else 2) * side**3
    return {
        "side": side,
        "type": str(dtype).removeprefix("torch."),
        "TOP/s": operations / own / 1e12,
        "vendor TOP/s": operations / vendor / 1e12,
        "ratio": vendor / own,
    }


def _beside_the_vendor(name: str, seconds: float) -> Row:
    x = torch.randn(_BATCHES, SIGNAL_POINTS // 1024, 1024, device=DEVICE)
    if name == "fft":
        signals = torch.complex(x, x.flip(1))
        harness.require_same(
            "torch.fft", opsmith.fft.fft(signals[0]), torch.fft.fft(signals[0]), 1e-3
        )
        calls: list[harness.Call] = [
            lambda n: opsmith.fft.fft(signals[n % _BATCHES]),
            lambda n: torch.fft.fft(signals[n % _BATCHES]),
        ]
    else:
        fill = getattr(opsmith.random.Generator(1), name + "_")
        calls = [lambda n: fill(x[n % _BATCHES]), lambda n: getattr(x[n % _BATCHES], name + "_")()]
    own, vendor = _seconds(calls, seconds)
    return {"workload": name, "µs": 1e6 * own, "x PyTorch": vendor / own}


def run(settings: harness.Settings) -> list[Table]:
    lookups = Table("GPU lookups of uniform ids. GB/s counts what is read and what is written.")
    steps = Table(
        "GPU training steps, beside sparse EmbeddingBag and torch.optim.",
        charted={"x PyTorch": "GPU embedding step / PyTorch"},
    )
    copies = Table("GPU block copy.")
    products = Table("GPU square products, beside torch.mm.")
    signals = Table(
        f"GPU transforms of length 1024, and random numbers: {SIGNAL_POINTS} of each.",
        charted={"x PyTorch": "GPU FFT and random numbers / PyTorch"},
    )
    seconds = settings.seconds
    for name in settings.select({**WORKLOADS, **COPIES, **SQUARES, **dict.fromkeys(_SIGNALS)}):
        harness.progress(name)
        if name in WORKLOADS:
            for row_type in ("float32", "float16", "int8", "int4"):
                lookups.rows.append(_lookup(name, WORKLOADS[name], row_type, seconds))
            for optimizer, ids in itertools.product(("sgd", "adagrad", "adam"), DISTRIBUTIONS):
                steps.rows.append(_training(name, WORKLOADS[name], optimizer, ids, seconds))
        elif name in _SIGNALS:
            signals.rows.append(_beside_the_vendor(name, seconds))
        elif name in COPIES:
            copies.rows.append(_copy(name, seconds))
        else:
            reals = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8)
            for dtype in (*reals, torch.complex64, torch.complex128):
                products.rows.append(_product(SQUARES[name], dtype, seconds))
    return [lookups, steps, copies, products, signals]
