"""Linear layers in each format, beside PyTorch's, our own float32, and memory's speed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opsmith
from opsmith import _memory
from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.gemm.rotation import GROUP, ROTATED_BYTES, Layers, copies, rotating
from opsmith.bench.report import Row, Table

SHAPES = {"4096x4096": (4096, 4096), "4096x11008": (4096, 11008), "768x3072": (768, 3072)}
"""K and N."""

_SINGLE_ROW_FORMATS = (
    *("float32", "float16", "bfloat16", "int8", "fp8_e4m3", "fp8_e5m2", "hifloat8", "mxfp8"),
    *("int4", "mxfp4", "int8 + qd8", "int4 + qd8", "mxfp4 + qd8"),
)


class _Race(NamedTuple):
    name: str
    ours: harness.Call
    peer_name: str
    peer: harness.Call | None


def _peer(
    what: str, function: Callable[[Tensor], Tensor], weight: Tensor, expected: Tensor
) -> tuple[str, harness.Call]:
    harness.require_same(what, expected.float(), function(weight).float(), 0.05)
    return what, rotating(function, copies(weight, weight.nbytes))


def _weight_only_peer(layers: Layers, x: Tensor) -> tuple[str, harness.Call]:
    """PyTorch's kernels are vectorised for bfloat16 inputs."""
    matrix, narrow = layers.first.weight.scaled_matrix(), x.bfloat16()
    assert matrix.scales is not None
    scales = matrix.scales.bfloat16()
    if matrix.format == "int8":
        return _peer(
            "int8pack_mm",
            lambda w: torch._weight_int8pack_mm(narrow, w, scales[:, 0]),
            matrix.codes,
            layers.first(x),
        )
    codes = torch.stack([matrix.codes % 16, matrix.codes // 16], dim=2).flatten(1) ^ 8
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=2).contiguous()
    return _peer(
        "int4pack_mm",
        lambda w: torch._weight_int4pack_mm_for_cpu(narrow, w, GROUP, pairs),
        packed,
        layers.first(x),
    )


def _integer_race(k: int, n: int, m: int) -> _Race:
    x = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    # On weights of all eight bits, oneDNN's AVX2 kernel saturates and gives wrong sums.
    weight = torch.randint(-64, 64, (n, k), dtype=torch.int8)
    exact = (x.double() @ weight.double().T).int()
    harness.require_same("the exact product", opsmith.gemm(x, weight.T), exact)
    harness.require_same("torch._int_mm", torch._int_mm(x, weight.T), exact)
    ours = rotating(lambda w: opsmith.gemm(x, w.T), copies(weight, weight.nbytes))
    theirs = rotating(lambda w: torch._int_mm(x, w.T), copies(weight, weight.nbytes))
    return _Race("int8 x int8", ours, "_int_mm", theirs)


def _races(source: torch.nn.Linear, x: Tensor) -> Iterator[_Race]:
    for name in ("float32", "bfloat16", "float16"):
        layers, given = Layers(source, name), x.to(getattr(torch, name))
        weight = source.weight.to(given.dtype)
        peer = _peer(
            "F.linear", functools.partial(functional.linear, given), weight, layers.first(given)
        )
        yield _Race(name, layers.call(given), *peer)
    yield _integer_race(source.in_features, source.out_features, len(x))
    for name in ("int8 + qd8", "int4 + qd8"):
        layers = Layers(source, name)
        yield _Race(name, layers.call(x), *_weight_only_peer(layers, x))
    for name in ("fp8_e4m3", "fp8_e5m2", "hifloat8", "mxfp8", "mxfp4", "mxfp4 + qd8"):
        yield _Race(name, Layers(source, name).call(x), "", None)


def _many_rows(shape: str, source: torch.nn.Linear, m: int, seconds: float) -> Iterator[Row]:
    x = torch.randn(m, source.in_features)
    float32 = Layers(source, "float32").call(x)
    for race in _races(source, x):
        calls = [race.ours, float32, *([race.peer] if race.peer else [])]
        ours, own_float32, *peer = harness.median_seconds(calls, seconds)
        yield {
            "K x N": shape,
            "M": str(m),
            "weights": race.name,
            "ms": 1e3 * ours,
            "GOP/s": 2 * m * source.weight.numel() / ours / 1e9,
            "peer": race.peer_name,
            "x peer": peer[0] / ours if peer else None,
            "x our float32": own_float32 / ours,
        }


def _one_row(shape: str, source: torch.nn.Linear, seconds: float) -> Iterator[Row]:
    x = torch.randn(1, source.in_features)
    memory = _memory.empty((ROTATED_BYTES >> 10, 1024), torch.uint8).fill_(1)
    in_order = torch.arange(len(memory))
    readers: list[harness.Call] = [
        lambda _: ops._probe_rows(memory, in_order),
        lambda _: memory.view(torch.float32).sum(),
    ]
    for name in _SINGLE_ROW_FORMATS:
        layers = Layers(source, name)
        ours, *reads = harness.median_seconds([layers.call(x), *readers], seconds)
        rate, bandwidth = layers.bytes / ours, memory.nbytes / min(reads)
        yield {
            "K x N": shape,
            "weights": name,
            "ms": 1e3 * ours,
            "GB/s": rate / 1e9,
            "read GB/s": bandwidth / 1e9,
            "share": rate / bandwidth,
        }


def run(shapes: Sequence[str], seconds: float) -> list[Table]:
    single = Table(
        f"One row. Bytes are those of the codes and scales; int4 is in groups of {GROUP}.",
        limits={"share": "Linear layers, one row / reading the weights"},
    )
    many = Table(
        "Many rows. qd8 is activations='int8'.",
        charted={"x peer": "Linear layers, many rows / PyTorch"},
    )
    for shape in shapes:
        harness.progress(f"linear layers, {shape}")
        source = torch.nn.Linear(*SHAPES[shape], bias=False)
        single.rows += _one_row(shape, source, seconds)
        for m in (16, 256):
            many.rows += _many_rows(shape, source, m, seconds)
    return [single, many]
