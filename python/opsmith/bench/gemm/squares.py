"""Square products beside `torch.mm` and NumPy."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import threadpoolctl
import torch

import opsmith
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "complex64", "complex128")}
_SIZES = (64, 128, 256, 512, 1024, 2048)
_PAIRS = 3


@contextlib.contextmanager
def _after_a_pause() -> Iterator[None]:
    # OpenBLAS's threads and OpenMP's both spin for a while, and would take each other's cores.
    time.sleep(0.15)
    yield


def _case(name: str, size: int, seconds: float) -> Row:
    pairs = torch.randn(_PAIRS, 2, size, size, dtype=DTYPES[name])
    tensors = [(a, b) for a, b in pairs]
    arrays = [(a.numpy(), b.numpy()) for a, b in tensors]
    ours = opsmith.gemm(*tensors[0])
    harness.require_same("torch.mm", ours, torch.mm(*tensors[0]), 1e-3)
    harness.require_same("NumPy", ours, torch.from_numpy(arrays[0][0] @ arrays[0][1]), 1e-3)
    calls: list[harness.Call] = [
        lambda n: opsmith.gemm(*tensors[n % _PAIRS]),
        lambda n: torch.mm(*tensors[n % _PAIRS]),
        lambda n: arrays[n % _PAIRS][0] @ arrays[n % _PAIRS][1],
    ]
    times = harness.median_seconds(calls, seconds, [_after_a_pause] * len(calls))
    operations = (8 if pairs.is_complex() else 2) * size**3
    rates = zip(("opsmith", "torch.mm", "NumPy"), times, strict=True)
    return {
        "dtype": name,
        "size": str(size),
        **{f"{who} GFLOP/s": operations / each / 1e9 for who, each in rates},
        "x the faster": min(times[1:]) / times[0],
    }


def _title() -> str:
    """OpenBLAS chooses its kernels by the CPU's model, so an unknown model may get slow ones."""
    libraries = threadpoolctl.threadpool_info()
    chosen = sorted({each["architecture"] for each in libraries if "architecture" in each})
    return (
        f"Square products. OpenBLAS runs its kernels for {' and '.join(chosen) or 'no CPU'}; "
        "with AVX-512, OPENBLAS_CORETYPE=SkylakeX makes sure of its fastest."
    )


def run(names: Sequence[str], settings: harness.Settings) -> Table:
    table = Table(_title(), charted={"x the faster": "Square products / MKL or OpenBLAS"})
    with threadpoolctl.threadpool_limits(settings.threads, "blas"):
        for name in names:
            harness.progress(f"squares, {name}")
            table.rows += [_case(name, size, settings.seconds) for size in _SIZES]
    return table
