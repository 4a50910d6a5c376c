"""`opsmith bench random`: filling existing tensors, beside PyTorch's CPU generator."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from opsmith.bench import harness
from opsmith.bench.report import Row, Table
from opsmith.random import Engine, Generator

_COUNT, _TENSORS = 1 << 22, 4
_WEIGHTS = torch.arange(1.0, 101)
# The parameters, and PyTorch's way.
_DISTRIBUTIONS: dict[str, tuple[tuple[object, ...], Callable[[Tensor], Tensor]]] = {
    "uniform": ((), Tensor.uniform_),
    "normal": ((), Tensor.normal_),
    "log_normal": ((0, 0.5), lambda x: x.log_normal_(0, 0.5)),
    "bernoulli": ((0.3,), lambda x: x.bernoulli_(0.3)),
    "poisson": ((20,), lambda x: torch.poisson(x.fill_(20))),
    "discrete": ((_WEIGHTS,), lambda x: torch.multinomial(_WEIGHTS, len(x), True)),
}


def _row(name: str, engine: Engine, dtype: torch.dtype, seconds: float) -> Row:
    parameters, theirs = _DISTRIBUTIONS[name]
    ours, tensors = (
        getattr(Generator(1, engine), name + "_"),
        torch.zeros(_TENSORS, _COUNT, dtype=dtype).unbind(),
    )
    moments = [
        torch.stack(torch.std_mean(x.double()))
        for x in (ours(tensors[0], *parameters), theirs(tensors[1]))
    ]
    harness.require_same(f"PyTorch's {name}", moments[0], moments[1], 20 / _COUNT**0.5)
    own, stock = harness.median_seconds(
        [
            lambda n: ours(tensors[n % _TENSORS], *parameters),
            lambda n: theirs(tensors[n % _TENSORS]),
        ],
        seconds / 2,
    )
    return {
        "distribution": name,
        "engine": engine,
        "type": str(dtype).removeprefix("torch."),
        "million/s": _COUNT / own / 1e6,
        "PyTorch's": _COUNT / stock / 1e6,
        "x PyTorch": stock / own,
    }


def run(settings: harness.Settings) -> list[Table]:
    table = Table(
        f"Filling {_COUNT} elements. PyTorch's generator uses one thread for most of these.",
        charted={"x PyTorch": "Random numbers / PyTorch"},
    )
    for name in settings.select(_DISTRIBUTIONS):
        harness.progress(name)
        for engine in get_args(Engine)[: None if name == "uniform" else 1]:
            wide = engine == "philox" and name in ("uniform", "normal")
            for dtype in (torch.float32, torch.float64)[: 1 + wide]:
                table.rows.append(_row(name, engine, dtype, settings.seconds))
    return [table]
