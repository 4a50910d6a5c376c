"""Layers that quantize their input to int8, beside the same layer in our own float32."""

import torch

from opsmith.bench import harness
from opsmith.bench.gemm.rotation import Layers
from opsmith.bench.report import Row, Table

SHAPES = ((256, 768, 3072), (256, 4096, 4096), (1024, 1024, 1024), (32, 384, 384))
"""M, K and N."""

_WEIGHTS = {
    "int8": ("int8 + qd8", None, False),
    "int7": ("int7 + qd8", None, False),
    "int4, groups of 32": ("int4 + qd8", 32, False),
    "the same with offsets": ("int4 + qd8", 32, True),
}


def _row(m: int, k: int, n: int, seconds: float) -> Row:
    source, x = torch.nn.Linear(k, n), torch.randn(m, k)
    rivals = [Layers(source, "float32"), *(Layers(source, *given) for given in _WEIGHTS.values())]
    float32, *others = harness.median_seconds([rival.call(x) for rival in rivals], seconds)
    return {
        "M x K x N": f"{m} x {k} x {n}",
        "float32 ms": 1e3 * float32,
        "GFLOP/s": 2 * m * k * n / float32 / 1e9,
        **{name: float32 / time for name, time in zip(_WEIGHTS, others, strict=True)},
    }


def run(chosen: bool, seconds: float) -> Table:
    table = Table(
        "With activations='int8': our float32 layer's time over each format's.",
        name="integer products",
    )
    for shape in SHAPES if chosen else ():
        harness.progress(f"integer products, {shape}")
        table.rows.append(_row(*shape, seconds))
    return table
