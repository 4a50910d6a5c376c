"""Benchmark results, as tables or JSON."""

import json
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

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
    name: str = ""
    """By which docs/performance.md asks for the table, if it shows all of it."""
    charted: dict[str, str] = field(default_factory=dict)
    """A label, "subject / peer", for each column that is a peer's time over opsmith's."""
    limits: dict[str, str] = field(default_factory=dict)
    """The same for each column that compares with less work than the job needs, such as a copy."""

    def cases(self, column: str) -> list[tuple[str, float]]:
        """The name of each case that has a figure in this column, and that figure."""
        return [
            (", ".join(cell for cell in row.values() if isinstance(cell, str) and cell), figure)
            for row in self.rows
            if isinstance(figure := row.get(column), float) and _MEAN not in row.values()
        ]

    def comparisons(self) -> dict[str, list[float]]:
        return {
            label: [ratio for _, ratio in cases]
            for column, label in self.charted.items()
            if (cases := self.cases(column))
        }

    def add_geometric_mean(self) -> None:
        """Of each column that has a figure in every row, as a last row."""
        if not self.rows:
            return
        mean: Row = {}
        for key, first in self.rows[0].items():
            figures = [x for row in self.rows if not isinstance(x := row[key], str)]
            if isinstance(first, str):
                mean[key] = "" if mean else _MEAN
            else:
                mean[key] = None if None in figures else geometric_mean(figures)
        self.rows.append(mean)


_PEERS = (
    "ai-edge-litert",
    "llama_cpp_python",
    "onnxruntime",
    "openvino",
    "scipy",
    "torchrec",
    "transformers",
)


def machine() -> dict[str, object]:
    text = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", text)
    peers = {d.name: d.version for d in distributions() if d.name in _PEERS}
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    family = re.search(r"cpu family\s*: (.*)", text)
    cpu = (model[1] if model else platform.machine()) + (f" (family {family[1]})" if family else "")
    return {"cpu": cpu, **gpu, **info(), **peers}


def as_json(tables: Sequence[Table]) -> str:
    return json.dumps({"machine": machine(), "tables": [asdict(t) for t in tables]}, indent=2)


def save(tables: Sequence[Table], path: Path) -> None:
    path.write_text(as_json(tables) + "\n")


def load(path: Path) -> tuple[dict[str, Any], list[Table]]:
    """The machine and the tables of a file that `save` wrote."""
    results = json.loads(path.read_text())
    return results["machine"], [Table(**fields) for fields in results["tables"]]


def print_json(tables: Sequence[Table]) -> None:
    print(as_json(tables))


def cell_text(value: str | float | None) -> str:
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
            shown.add_row(*map(cell_text, row.values()))
        console.print(shown)
