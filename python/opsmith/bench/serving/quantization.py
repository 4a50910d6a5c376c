"""Row-wise quantization of a whole table."""

import importlib
import itertools

import torch

from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

_VALUES = 2**24
_INPUTS = 4


def _case(width: int, dtype: torch.dtype, bits: int, seconds: float) -> Row:
    inputs = [torch.rand(_VALUES // width, width).to(dtype) for _ in range(_INPUTS)]
    theirs = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
    calls: list[harness.Call] = [
        lambda n: ops.float_or_half_to_fused_nbit_rowwise(inputs[n % _INPUTS], bits),
        lambda n: theirs(inputs[n % _INPUTS], bits),
    ]
    ours = ops.float_or_half_to_fused_nbit_rowwise(inputs[0], bits)
    harness.require_same("FBGEMM's quantization", ours, theirs(inputs[0], bits))
    mine, peer = harness.median_seconds(calls, seconds)
    return {
        "width": str(width),
        "input": str(dtype).removeprefix("torch."),
        "bits": str(bits),
        "opsmith ms": 1e3 * mine,
        "GB/s read": inputs[0].nbytes / mine / 1e9,
        "x FBGEMM": peer / mine,
    }


def run(seconds: float) -> Table:
    importlib.import_module("fbgemm_gpu")
    harness.progress("quantization")
    cases = itertools.product((32, 128), (torch.float32, torch.float16), (8, 4, 2))
    return Table(
        "Row-wise quantization of 16M values.",
        [_case(*c, seconds) for c in cases],
        charted={"x FBGEMM": "Row-wise quantization / FBGEMM"},
    )
