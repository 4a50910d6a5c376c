"""Whole pretrained models, beside ONNX Runtime, OpenVINO and XNNPACK."""

import contextlib
import functools
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import opsmith
from opsmith.bench import harness
from opsmith.bench.models import memory, peers
from opsmith.bench.models.peers import Contender
from opsmith.bench.models.workloads import WORKLOADS, Workload
from opsmith.bench.report import Row, Table

_PEERS = ("ONNX Runtime", "OpenVINO", "XNNPACK")
# Forms whose times are closer than this count as equally fast, and the more exact one is taken.
_SAME_SPEED = 1.03


def _opened(form: str, path: Path) -> Contender:
    program = opsmith.load(path)
    return Contender("opsmith", form, lambda inputs: program(*inputs), path)


def _ours(workload: Workload, folder: Path, int8: bool) -> Iterator[Contender]:
    forms: dict[str, dict[str, Any]] = {"float32": {}}
    if int8:
        way: dict[str, Any] = {"calibration": workload.samples}
        way = {"activations": "int8"} if workload.is_transformer else way
        forms = {name: {"weights": name, **way} for name in ("int8", "int7")}
    for form, options in forms.items():
        opsmith.compile(workload.model, workload.inputs[0], **options).save(path := folder / form)
        yield _opened(form, path)


def _seconds(contenders: Sequence[Contender], workload: Workload, seconds: float) -> list[float]:
    def call(contender: Contender, number: int) -> Tensor:
        return contender.run(workload.inputs[number % len(workload.inputs)])

    @contextlib.contextmanager
    def warmed_up(contender: Contender) -> Iterator[None]:
        # The last library's threads stop spinning, and this one's weights come back into the cache.
        time.sleep(0.1)
        warm = time.perf_counter() + 0.05
        while time.perf_counter() < warm:
            call(contender, 0)
        yield

    calls = [functools.partial(call, each) for each in contenders]
    return harness.median_seconds(
        calls, seconds, [functools.partial(warmed_up, each) for each in contenders]
    )


def _compare(
    workload: Workload, onnx: Path, int8: bool, settings: harness.Settings
) -> tuple[Row, Row]:
    """Gives the times, and the memory."""
    contenders = [
        *_ours(workload, onnx.parent, int8),
        *peers.onnx_runtime(workload, onnx, settings.threads, int8),
        *peers.open_vino(workload, onnx, settings.threads, int8),
    ]
    if not workload.is_transformer and harness.has_package("ai_edge_litert"):
        from opsmith.bench.models.xnnpack import Network

        contenders.append(Contender("XNNPACK", "", Network(workload, settings.threads, int8)))
    expected = torch.cat([workload.model(*inputs) for inputs in workload.inputs])
    errors = {}
    for each in contenders:
        found = torch.cat([each.run(inputs).clone() for inputs in workload.inputs])
        errors[id(each)] = float((found - expected).norm() / expected.norm())
        if not int8:
            harness.require_same(f"{each.library}'s result", expected, found, 2e-3)
    times = dict(
        zip(map(id, contenders), _seconds(contenders, workload, 20 * settings.seconds), strict=True)
    )
    for each in contenders:
        figures = f"{1e3 * times[id(each)]:.2f} ms, error {errors[id(each)]:.2g}"
        harness.progress(f"  {each.library} ({each.form}): {figures}")

    def best(libraries: Sequence[str], allowed: Any = lambda _: True) -> Contender:
        own = [each for each in contenders if each.library in libraries and allowed(each)]
        fastest = min(times[id(each)] for each in own)
        close = [each for each in own if times[id(each)] <= _SAME_SPEED * fastest]
        return min(close, key=lambda each: errors[id(each)])

    def milliseconds(library: str) -> float | None:
        return min(
            (1e3 * times[id(each)] for each in contenders if each.library == library), default=None
        )

    peer = best(_PEERS)
    # Weights of 7 bits count only if the result is as exact as the peer's.
    ours = best(
        ["opsmith"], lambda each: each.form != "int7" or errors[id(each)] <= errors[id(peer)]
    )
    in_onnx_runtime = best(_PEERS[:1])
    own_time = 1e3 * times[id(ours)]
    row: Row = {
        "opsmith ms": own_time,
        **{f"{name} ms": milliseconds(name) for name in _PEERS},
    }
    row["x best peer"] = min(filter(None, map(milliseconds, _PEERS))) / own_time
    if int8:
        row |= {
            "weights": ours.form,
            "error %": 100 * errors[id(ours)],
            "best peer's error %": 100 * errors[id(peer)],
        }
    torch.save(workload.inputs[0], inputs_file := onnx.with_name("inputs"))
    kind = "int8" if int8 else "float32"
    return row, {
        f"{name}, {kind} MB": memory.peak_megabytes(path, inputs_file, settings.threads)
        for name, path in (("opsmith", ours.path), ("ONNX Runtime", in_onnx_runtime.path))
        if path is not None
    }


class _Chain(nn.Module):
    """A layer that wakes every thread, and then nodes that have next to nothing to do."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.nodes, self.layer = nodes, nn.Linear(256, 256)

    def forward(self, x: Tensor) -> Tensor:
        few: Tensor = self.layer(x)[0, :8]
        for _ in range(self.nodes):
            few = few.softmax(0)
        return few


def _cost_of_a_node(settings: harness.Settings) -> Table:
    x, count = torch.randn(16, 256), 500
    short, long = (opsmith.compile(_Chain(nodes), x) for nodes in (1, 1 + count))
    times = harness.median_seconds([lambda _: short(x), lambda _: long(x)], settings.seconds)
    row: Row = {
        "program": "softmaxes of 8 numbers",
        "microseconds a node": 1e6 * (times[1] - times[0]) / count,
    }
    return Table("What a node costs, with its kernel", [row], name="cost of a node")


@torch.no_grad()
def run(settings: harness.Settings) -> list[Table]:
    tables = [
        Table(
            f"Whole models in {kind}",
            name=f"{kind} models",
            charted={"x best peer": f"Models in {kind} / the fastest peer"},
        )
        for kind in ("float32", "int8")
    ]
    peaks = Table("Peak memory of opening a saved model and running it", name="memory of models")
    chosen = settings.select({**WORKLOADS, "nodes": None})
    # The peers' tools print a great deal, and some of it where the JSON goes.
    logging.disable(logging.WARNING)
    try:
        for name, make in chosen.items():
            if make is None:
                continue
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.redirect_stdout(sys.stderr),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                harness.progress(f"models: {name}")
                workload = make()
                onnx = peers.export(workload, Path(folder))
                peaks.rows.append({"model": name})
                for table, int8 in zip(tables, (False, True), strict=True):
                    times, megabytes = _compare(workload, onnx, int8, settings)
                    table.rows.append({"model": name, **times})
                    peaks.rows[-1] |= megabytes
    finally:
        logging.disable(logging.NOTSET)
    for table in tables:
        table.add_geometric_mean()
    return [*tables, peaks, *([_cost_of_a_node(settings)] if "nodes" in chosen else [])]
