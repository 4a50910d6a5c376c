"""`opsmith bench collective`: two ranks of one thread, beside gloo."""

import functools
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.nn import functional

import opsmith
from opsmith.bench import harness
from opsmith.bench.report import Row, Table
from opsmith.formats import ScaledMatrix
from opsmith.nn import QuantizedLinear

_RANKS, _K, _N = 2, 2048, 4096
_ALL_REDUCE_TARGETS = {8 << 10: 50, 256 << 10: None, 4 << 20: 4, 64 << 20: None}
_ROTATED_BYTES = 96 << 20
_TURN_SECONDS = 0.02


def _seconds_in_step(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """As `harness.median_seconds`, but all ranks make as many calls, and the slower one counts."""

    def turn(call: Callable[[], object], count: int) -> float:
        distributed.barrier()
        call()  # Brings the ranks closer together than gloo's barrier does.
        times = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        # Not the mean: some of gloo's calls wait milliseconds for its own thread to get a core.
        taken = torch.tensor(statistics.median(times))
        distributed.all_reduce(taken, distributed.ReduceOp.MAX)
        return float(taken)

    counts = [max(int(_TURN_SECONDS / turn(call, 5)), 3) for call in calls]
    rounds = max(int(seconds / _TURN_SECONDS), 7)
    times = [list(map(turn, calls, counts)) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def _summed(tensor: Tensor) -> Tensor:
    distributed.all_reduce(tensor)
    return tensor


def _all_reduce(communicator: opsmith.Communicator, size: int, seconds: float) -> Row:
    values = torch.randn(size // 4)
    harness.require_same("gloo", communicator.all_reduce(values.clone()), _summed(values))
    # Zeros, because sums in place would soon overflow.
    tensors = itertools.cycle(torch.zeros(max(min(_ROTATED_BYTES // size, 64), 2), size // 4))
    ours, gloo = _seconds_in_step(
        [lambda: communicator.all_reduce(next(tensors)), lambda: _summed(next(tensors))], seconds
    )
    return {
        "KiB": size >> 10,
        "opsmith us": 1e6 * ours,
        "gloo us": 1e6 * gloo,
        "x gloo": gloo / ours,
        "target": _ALL_REDUCE_TARGETS[size],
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
        together, alone, stock = _seconds_in_step(rivals, seconds)
        yield {
            "operands": name,
            "M": m,
            "fused ms": 1e3 * together,
            "local ms": 1e3 * alone,
            "fused / local": together / alone,
            "at most": 1.05,
            "bfloat16 F.linear + gloo ms": 1e3 * stock,
            "x that": stock / together,
        }


def _rank(rank: int, folder: Path, chosen: Sequence[str], seconds: float) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), rank=rank, world_size=_RANKS
    )
    communicator = opsmith.Communicator()
    sizes = _ALL_REDUCE_TARGETS if "all_reduce" in chosen else {}
    names = ("bfloat16", "int8") if "fused" in chosen else ()
    with torch.inference_mode():
        sums = [_all_reduce(communicator, size, seconds) for size in sizes]
        products = [row for name in names for row in _fused(communicator, name, seconds)]
    (folder / f"{rank}.json").write_text(json.dumps([sums, products]))
    distributed.destroy_process_group()


def run(settings: harness.Settings) -> list[Table]:
    chosen = list(settings.select(dict.fromkeys(("all_reduce", "fused"))))
    harness.progress("collectives, on two ranks")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), chosen, settings.seconds), _RANKS)  # type: ignore[attr-defined]
        sums, products = json.loads((Path(folder) / "0.json").read_text())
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
        ),
    ]
