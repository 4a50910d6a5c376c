"""Benchmark results, as tables or JSON."""

import json
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path

import torch

from opsmith import info
from opsmith.bench.harness import geometric_mean

Row = dict[str, str | float | None]
_MEAN = "geometric mean"


@dataclass
class Table:
    """Column names carry the units. None is a figure that could not be measured."""

    title: str
    rows: list[Row] = field(default_factory=list)
    charted: dict[str, str] = field(default_factory=dict)
    """A label for each column that is a peer's time over opsmith's."""

    def comparisons(self) -> dict[str, list[float]]:
        cases = [row for row in self.rows if _MEAN not in row.values()]
        return {
            label: ratios
            for column, label in self.charted.items()
            if (ratios := [x for row in cases if isinstance(x := row.get(column), float)])
        }

    def add_geometric_mean(self) -> None:
        """Of each column of figures, as a last row."""
        if not self.rows:
            return
        mean: Row = {}
        for key, first in self.rows[0].items():
            figures = (x for row in self.rows if not isinstance(x := row[key], str))
            label = "" if mean else _MEAN
            mean[key] = label if isinstance(first, str) else geometric_mean(figures)
        self.rows.append(mean)


def machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    peers = {
        d.name: d.version
        for d in distributions()
        if d.name.startswith(("fbgemm", "torchrec")) or d.name in ("onnxruntime", "openvino")
    }
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return {"cpu": model[1] if model else platform.machine(), **gpu, **info(), **peers}


def as_json(tables: Sequence[Table]) -> str:
    return json.dumps({"machine": machine(), "tables": [asdict(t) for t in tables]}, indent=2)


def print_json(tables: Sequence[Table]) -> None:
    print(as_json(tables))


def _cell(value: str | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_tables(tables: Sequence[Table]) -> None:
    # Here, so that JSON needs nothing but PyTorch.
    import rich.box
    import rich.console
    import rich.table

    console = rich.console.Console(width=None if sys.stdout.isatty() else 200, markup=False)
    console.print(", ".join(f"{key}: {value}" for key, value in machine().items() if value))
    for table in filter(lambda table: table.rows, tables):
        console.print(f"\n{table.title}", style="bold")
        shown = rich.table.Table(box=rich.box.MARKDOWN)
        for column, value in table.rows[0].items():
            shown.add_column(column, justify="left" if isinstance(value, str) else "right")
        for row in table.rows:
            shown.add_row(*map(_cell, row.values()))
        console.print(shown)
