"""Every comparison with a peer, in one picture."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from opsmith.bench.report import Table, machine

FORMATS = FigureCanvasBase.get_supported_filetypes()
_FASTER, _SLOWER = "#1f77b4", "#d95f02"


def draw(tables: Sequence[Table], path: Path) -> None:
    lines = {label: ratios for table in tables for label, ratios in table.comparisons().items()}
    if not lines:
        raise ValueError("these workloads have no comparison with a peer to chart")
    figure = Figure((9, 1.2 + 0.27 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for y, ratios in enumerate(lines.values()):
        colors = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.scatter(ratios, [y] * len(ratios), 40, colors, marker="|", alpha=0.6)
        mean = statistics.geometric_mean(ratios)
        axes.scatter(mean, y, 20, "black", marker="D")
        axes.text(1.01, y, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.set_xlabel("The peer's time over opsmith's: each case, and the geometric mean")
    axes.set_title("{cpu}, {isa}, {threads} threads".format_map(machine()), parse_math=False)
    # Text stays text in an SVG file, which keeps it small.
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
