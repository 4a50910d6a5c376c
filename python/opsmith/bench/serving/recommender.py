"""A whole DLRM with int8 tables, beside TorchRec's own quantized model."""

import contextlib
import copy
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opsmith
from opsmith._ops.library import ops
from opsmith.bench import harness
from opsmith.bench.report import Row, Table
from opsmith.bench.torchrec.dlrm import BAG_LENGTH, DENSE_FEATURES, FEATURES, ROWS, dlrm_of

# So many samples name ten times as many bytes of rows as a large last-level cache holds.
_SAMPLES = 16384
_CHANGED_ROWS, _DELTAS_A_SECOND, _DELTAS_A_TURN = 2000, 4, 2

Request = tuple[Tensor, Tensor, Tensor]


def _requests(samples: int) -> list[Request]:
    bags = len(FEATURES) * samples
    return [
        (
            torch.rand(samples, DENSE_FEATURES),
            torch.randint(ROWS, (bags * BAG_LENGTH,), dtype=torch.int32),
            torch.full((bags,), BAG_LENGTH, dtype=torch.int32),
        )
        for _ in range(_SAMPLES // samples)
    ]


def _arguments(request: Request) -> tuple[Tensor, Any]:
    from torchrec import KeyedJaggedTensor

    return request[0], KeyedJaggedTensor(FEATURES, request[1], lengths=request[2])


def stock_models(model: torch.nn.Module) -> tuple[Any, Any]:
    """TorchRec's quantized model, eager and scripted, as its guide to inference makes them."""
    from torchrec.fx.tracer import Tracer
    from torchrec.inference.modules import quantize_embeddings
    from torchrec.quant.embedding_modules import MODULE_ATTR_REGISTER_TBES_BOOL

    # The float tables are only read, so the copy shares them.
    eager: Any = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    setattr(eager.sparse_arch.embedding_bag_collection, MODULE_ATTR_REGISTER_TBES_BOOL, True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        eager = quantize_embeddings(eager, torch.qint8, inplace=True)
        graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(eager)
        return eager, torch.jit.script(torch.fx.GraphModule(eager, graph))


def _latency(program: Any, model: torch.nn.Module, samples: int, seconds: float) -> tuple[Row, Row]:
    requests = _requests(samples)

    def call_of(served: Any) -> harness.Call:
        # Each has features of its own, since TorchRec keeps in them what it has worked out.
        calls = [_arguments(request) for request in requests]
        return lambda n: served(*calls[n % len(calls)])

    # The plug-in has its own copy of the tables, which it moves to huge pages.
    calls = [call_of(each) for each in (program, *stock_models(model), *stock_models(model))]
    conditions: list[harness.Condition] = [contextlib.nullcontext] * 3 + [harness.plugged_in] * 2
    with torch.inference_mode():
        for call, condition in zip(calls, conditions, strict=True):
            with condition():
                results: list[Any] = [calls[0](0), call(0)]
            harness.require_same("TorchRec's result", results[0], results[1], 1e-5)
        times = [1e6 * t for t in harness.median_seconds(calls, 10 * seconds, conditions)]
    ours, eager, scripted, plugged_eager, plugged_scripted = times
    return {
        "batch": str(samples),
        "opsmith µs": ours,
        "stock eager µs": eager,
        "stock scripted µs": scripted,
        "x the faster": min(eager, scripted) / ours,
    }, {
        "batch": str(samples),
        "eager µs": plugged_eager,
        "x stock eager": eager / plugged_eager,
        "scripted µs": plugged_scripted,
        "x stock scripted": scripted / plugged_scripted,
    }


def _serve_from_python(program: Any, requests: Sequence[Request], seconds: float) -> Tensor:
    calls, times = [_arguments(request) for request in requests], [0.0]
    with torch.inference_mode():
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            program(*calls[len(times) % len(calls)])
            times.append(time.perf_counter() - start)
    return torch.tensor(times[1:], dtype=torch.float64)


def _serve_from_cxx(program: Any, requests: Sequence[Request], seconds: float) -> Tensor:
    inputs = [torch.stack(arrays) for arrays in zip(*requests, strict=True)]
    times: Tensor = ops._time_requests(program._handles[0], inputs, seconds)
    return times


class _Server:
    """A program that request threads call, while a third thread applies deltas."""

    def __init__(self, model: Any, publisher: Any, folder: Path) -> None:
        self._model, self._publisher, self._path = model, publisher, folder / "delta"
        publisher.save(folder / "base")
        self.program = opsmith.load(folder / "base")
        self.applying_seconds: list[float] = []

    def _next_deltas(self) -> list[Path]:
        paths = [self._path.with_suffix(f".{n}") for n in range(_DELTAS_A_TURN)]
        for path in paths:
            for weight in self._model.parameters():
                weight.data[torch.randint(len(weight), (_CHANGED_ROWS,))] *= 1.001
            self._publisher.save_delta(path)
        return paths

    def turn(self, serve: Callable[..., Tensor], shares: Sequence[Any], deltas: bool) -> Tensor:
        """The time of each request, with a thread for each share of the requests."""
        paths, start = self._next_deltas() if deltas else [], threading.Barrier(len(shares) + 1)

        def work(requests: Sequence[Request]) -> Tensor:
            torch.set_num_threads(1)
            start.wait()
            return serve(self.program, requests, _DELTAS_A_TURN / _DELTAS_A_SECOND)

        with harness.threads(1), ThreadPoolExecutor(len(shares)) as pool:
            results = [pool.submit(work, share) for share in shares]
            start.wait()
            for path in paths:
                time.sleep(0.75 / _DELTAS_A_SECOND)
                begun = time.perf_counter()
                self.program.apply_delta(path)
                self.applying_seconds.append(time.perf_counter() - begun)
            return torch.cat([result.result() for result in results])

    def row(self, caller: str, samples: int, seconds: float) -> Row:
        harness.progress(f"request threads in {caller}, batch {samples}")
        serve = _serve_from_python if caller == "Python" else _serve_from_cxx
        self.applying_seconds.clear()
        requests = _requests(samples)
        halves = [requests[::2], requests[1::2]]
        cases = [([requests], False), (halves, False), (halves, True)]
        turns = [[self.turn(serve, *case) for case in cases] for _ in range(1 + int(6 * seconds))]
        rates = [
            statistics.median(len(times) for times in each) * _DELTAS_A_SECOND / _DELTAS_A_TURN
            for each in zip(*turns, strict=True)
        ]
        quiet, fresh = (
            torch.cat([turn[i] for turn in turns]).quantile(0.99).item() for i in (1, 2)
        )
        return {
            "called from": caller,
            "batch": str(samples),
            "one thread, a second": rates[0],
            "two threads": rates[1],
            "x one": rates[1] / rates[0],
            "p99 µs": 1e6 * quiet,
            "with deltas": 1e6 * fresh,
            "ms to apply one": 1e3 * statistics.median(self.applying_seconds),
        }


def run(seconds: float) -> list[Table]:
    torch.manual_seed(0)
    model = dlrm_of("DLRM", "cpu").eval()
    publisher = opsmith.Publisher(model, _arguments(_requests(256)[0]), tables="int8")
    latency = Table(
        "A DLRM with int8 tables, called from Python.",
        name="DLRM requests",
        charted={"x the faster": "DLRM request / TorchRec"},
    )
    plug_in = Table(
        "TorchRec's quantized DLRM with the plug-in alone.", name="DLRM requests with the plug-in"
    )
    with tempfile.TemporaryDirectory() as folder:
        server = _Server(model, publisher, Path(folder))
        for samples in (1, 256):
            harness.progress(f"DLRM, batch {samples}")
            rows = _latency(server.program, model, samples, seconds)
            latency.rows.append(rows[0])
            plug_in.rows.append(rows[1])
        cases = [("C++", 1), ("C++", 256), ("Python", 1), ("Python", 32), ("Python", 256)]
        threads = [server.row(caller, samples, seconds) for caller, samples in cases]
    title = (
        f"Request threads of one core each. {_DELTAS_A_SECOND} deltas a second change "
        f"{_CHANGED_ROWS} rows of each table."
    )
    return [latency, plug_in, Table(title, threads, name="request threads")]
