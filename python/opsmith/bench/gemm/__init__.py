"""`opsmith bench gemm`: square products beside two BLAS libraries, and linear layers."""

import os

import torch

from opsmith import info
from opsmith.bench import harness
from opsmith.bench.gemm import integers, layers, squares
from opsmith.bench.report import Table

# The peers read these as they load, so they have to be set outside.
_HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def run(settings: harness.Settings) -> list[Table]:
    facts = info()
    held = all(os.environ.get(name) == value for name, value in _HELD_TO_AVX2.items())
    if facts["isa"] == "avx2" != facts["available_isas"][-1] and not held:
        variables = " ".join(f"{name}={value}" for name, value in _HELD_TO_AVX2.items())
        raise RuntimeError(f"to compare at AVX2 on this machine, hold the peers to it: {variables}")
    chosen = settings.select({**squares.DTYPES, **layers.SHAPES, "integers": None})
    with torch.inference_mode():
        return [
            squares.run([name for name in chosen if name in squares.DTYPES], settings),
            *layers.run([name for name in chosen if name in layers.SHAPES], settings.seconds),
            integers.run("integers" in chosen, settings.seconds),
        ]
