"""`opsmith bench collective`: two ranks of one thread, beside gloo."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional

import opsmith
from opsmith.bench import harness, ranks
from opsmith.bench.report import Row, Table
from opsmith.formats import ScaledMatrix
from opsmith.nn import QuantizedLinear

_K, _N = 2048, 4096
_ALL_REDUCE_BYTES = (8 << 10, 256 << 10, 4 << 20, 64 << 20)
_ROTATED_BYTES = 96 << 20


def _summed(tensor: Tensor) -> Tensor:
    distributed.all_reduce(tensor)
    return tensor


def _all_reduce(communicator: opsmith.Communicator, size: int, seconds: float) -> Row:
    values = torch.randn(size // 4)
    harness.require_same("gloo", communicator.all_reduce(values.clone()), _summed(values))
    # Zeros, because sums in place would soon overflow.
    tensors = itertools.cycle(torch.zeros(max(min(_ROTATED_BYTES // size, 64), 2), size // 4))
    ours, gloo = ranks.seconds_in_step(
        [lambda: communicator.all_reduce(next(tensors)), lambda: _summed(next(tensors))], seconds
    )
    return {
        "KiB": str(size >> 10),
        "opsmith us": 1e6 * ours,
        "gloo us": 1e6 * gloo,
        "x gloo": gloo / ours,
    }


def _fused(communicator: opsmith.Communicator, name: str, seconds: float) -> Iterator[Row]:
    dense = torch.randn(_N, _K).div(_K**0.5).bfloat16()
    matrix = opsmith.formats.quantize(dense, name)
    dense = matrix.dequantize(torch.bfloat16)
    copies = _ROTATED_BYTES // matrix.codes.nbytes
    layers = itertools.cycle([QuantizedLinear.from_codes(matrix) for _ in range(copies)])
    weights = itertools.cycle([dense.clone() for _ in range(_ROTATED_BYTES // dense.nbytes)])

    def calls(m: int) -> list[Callable[[], Tensor]]:
        x = torch.randn(m, _K, dtype=torch.bfloat16)
        fused = functools.partial(opsmith.matmul_all_reduce, x)
        local: Tensor | ScaledMatrix = x
        if name == "int8":
            local = opsmith.formats.quantize(x, "int8")
            assert local.scales is not None
            fused = functools.partial(
                opsmith.matmul_all_reduce,
                local.codes,
                pertoken_scale=local.scales[:, 0],
                y_dtype=x.dtype,
            )
        return [
            lambda: fused(next(layers), communicator),
            lambda: next(layers)(local, out_dtype=x.dtype),
            lambda: _summed(functional.linear(x, next(weights))),
        ]

    for m in (1, 64):
        rivals = calls(m)
        harness.require_same("F.linear + gloo", rivals[0]().float(), rivals[2]().float(), 0.08)
        together, alone, stock = ranks.seconds_in_step(rivals, seconds)
        yield {
            "operands": name,
            "M": str(m),
            "fused ms": 1e3 * together,
            "local ms": 1e3 * alone,
            "x local": alone / together,
            "bfloat16 F.linear + gloo ms": 1e3 * stock,
            "x that": stock / together,
        }


def _rank(chosen: Sequence[str], seconds: float) -> list[list[Row]]:
    communicator = opsmith.Communicator()
    sizes = _ALL_REDUCE_BYTES if "all_reduce" in chosen else ()
    names = ("bfloat16", "int8") if "fused" in chosen else ()
    with torch.inference_mode():
        sums = [_all_reduce(communicator, size, seconds) for size in sizes]
        return [sums, [row for name in names for row in _fused(communicator, name, seconds)]]


def run(settings: harness.Settings) -> list[Table]:
    chosen = list(settings.select(dict.fromkeys(("all_reduce", "fused"))))
    harness.progress("collectives, on two ranks")
    sums, products = ranks.on_two_ranks(1, _rank, chosen, settings.seconds)
    return [
        Table(
            "All-reduce of float32 on two ranks of one thread.",
            sums,
            charted={"x gloo": "All-reduce / gloo"},
        ),
        Table(
            f"Matmul + all-reduce, with K = {_K} on each rank and N = {_N}.",
            products,
            charted={"x that": "Matmul + all-reduce / F.linear + gloo"},
            limits={"x local": "Matmul + all-reduce / the product alone"},
        ),
    ]
