"""Fills in the figures of README.md and docs/performance.md from one run of `opsmith bench`.

A page asks for a table with a line such as `<!-- figures: int8 models -->`, and what follows it up
to `<!-- end -->` is replaced. The prose around those places holds no figure of the run.
"""

import argparse
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from opsmith.bench import report
from opsmith.bench.report import Row, Table

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"(<!-- figures: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
# Ratios vary by about this much from run to run, so a case within it of 1 is level.
NOISE = 0.05
PEERS = {
    "torch": "PyTorch",
    "fbgemm": "FBGEMM",
    "torchrec": "TorchRec",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ai-edge-litert": "LiteRT",
    "llama_cpp_python": "llama-cpp-python",
    "transformers": "transformers",
    "scipy": "SciPy",
}
MODELS = {
    "minilm-1x32": "MiniLM, 1 x 32",
    "minilm-16x128": "MiniLM, 16 x 128",
    "resnet-50": "ResNet-50",
    "mobilenet-v2": "MobileNetV2",
    "vit-base": "ViT-B/16",
    "smollm2": "SmolLM2",
    "1b": "Llama 1B",
}


class Headline(NamedTuple):
    job: str
    peer: str
    panel: str
    """The part of the chart that shows it."""
    ratios: dict[str, float]


def markdown(rows: Sequence[Row]) -> str:
    def line(cells: Sequence[Any]) -> str:
        texts = (report.cell_text(MODELS.get(cell, cell)).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    rule = "".join("|---" if isinstance(cell, str) else "|--:" for cell in rows[0].values())
    return line(list(rows[0])) + f"{rule}|\n" + "".join(line(list(row.values())) for row in rows)


def summary(tables: Sequence[Table], of_limits: bool) -> list[Row]:
    """A row for each comparison of operators. Whole models have tables of their own."""
    rows: list[Row] = []
    for table in tables:
        for column, label in (table.limits if of_limits else table.charted).items():
            if table.name or not (cases := table.cases(column)):
                continue
            ratios = [ratio for _, ratio in cases]
            subject, other = label.split(" / ")
            row: Row = {"operators": subject, "against": other, "cases": len(cases)}
            row |= {"mean": statistics.geometric_mean(ratios), "best": max(ratios)}
            if not of_limits:
                row["cases lost"] = sum(ratio < 1 - NOISE for ratio in ratios)
            rows.append(
                row | {"worst": min(ratios), "that case": cases[ratios.index(min(ratios))][0]}
            )
    return rows


def headlines(named: Mapping[str, Any]) -> list[Headline]:
    def rows(name: str) -> Any:
        return named[name].rows

    def models(kind: str) -> dict[str, float]:
        timed = (row for row in rows(f"{kind} models") if row["model"] in MODELS)
        return {f"{MODELS[row['model']]}, {kind}": row["x best peer"] for row in timed}

    def tokens(column: str, what: str) -> dict[str, float]:
        return {
            f"{MODELS[model]} {row['opsmith']}, {what}": row[column]
            for model in ("smollm2", "1b")
            for row in rows(f"{model} speed")
            if row["opsmith"] == row["llama.cpp"]
        }

    steps = {
        f"{row['model']} step, bags of {row['bag length']}"
        + ", 2 ranks" * (row["ranks"] == "2"): row["x stock"]
        for row in rows("DLRM training")
        if "autocast" not in row["model"]
    }
    requests = {
        f"DLRM request of {row['batch']}": row["x the faster"] for row in rows("DLRM requests")
    }
    engines = "The fastest of ONNX Runtime, OpenVINO and XNNPACK"
    recommenders, compiled = "Against TorchRec", "Against ONNX Runtime,\nOpenVINO and XNNPACK"
    language = "Against llama.cpp"
    return [
        Headline("Training DLRM and DLRM_DCN", "TorchRec on FBGEMM", recommenders, steps),
        Headline(
            "Serving DLRM with int8 tables", "TorchRec's quantized model", recommenders, requests
        ),
        Headline(
            "MiniLM, ViT, ResNet-50 and MobileNetV2 in float32",
            engines,
            compiled,
            models("float32"),
        ),
        Headline("The same in int8", "The same", compiled, models("int8")),
        Headline(
            "A language model reading a prompt",
            "llama.cpp, on the same GGUF file",
            language,
            tokens("prompt: x", "prompt"),
        ),
        Headline(
            "A language model giving new tokens", "The same", language, tokens("new: x", "new")
        ),
    ]


def headline_row(headline: Headline) -> Row:
    ratios = headline.ratios.values()
    speed = (
        f"{min(ratios):.2f} to {max(ratios):.2f}"
        if min(ratios) < 1.5
        else f"{min(ratios):.1f} to {max(ratios):.1f}"
    )
    return {"Job": headline.job, "Instead of": headline.peer, "Times as fast": speed}


def draw(lines: Sequence[Headline], path: Path) -> None:
    panels: dict[str, dict[str, float]] = {}
    for line in lines:
        panels.setdefault(line.panel, {}).update(line.ratios)
    figure = Figure((11.5, 3.8), layout="constrained")
    for axes, (title, ratios) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colors = ["#1f77b4" if ratio >= 1 else "#d95f02" for ratio in ratios.values()]
        axes.bar_label(
            axes.barh(list(ratios), list(ratios.values()), color=colors), fmt="%.2f", padding=2
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1.2 * max(ratios.values())), ylim=(len(ratios) - 0.4, -0.6))
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Times as fast as the peer, which is the line at 1", fontsize="medium")
    # Text stays text, which keeps the file small, and the same figures give the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opsmith"}):
        figure.savefig(path, metadata={"Date": None})


def machine_text(machine: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {machine[key]}" for key, name in PEERS.items())
    return (
        f"The machine is {machine['cpu']}, with {machine['threads']} threads at the level "
        f"`{machine['isa']}`.\n"
        f"The peers are {versions}.\n"
    )


def filled(page: str, figures: Mapping[str, str]) -> str:
    def fill(place: re.Match[str]) -> str:
        if place[2] not in figures:
            raise SystemExit(f"the results have no table {place[2]!r}; run all of `opsmith bench`")
        return f"{place[1]}{figures[place[2]]}{place[3]}"

    return PLACE.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file of `opsmith bench --save`")
    machine, tables = report.load(parser.parse_args().results)
    named = {table.name: table for table in tables if table.name and table.rows}
    try:
        lines = headlines(named)
    except KeyError as name:
        raise SystemExit(f"the results have no table {name}; run all of `opsmith bench`") from None
    figures = {name: markdown(table.rows) for name, table in named.items()} | {
        "machine": machine_text(machine),
        "headlines": markdown([headline_row(line) for line in lines]),
        "operators": markdown(summary(tables, of_limits=False)),
        "limits": markdown(summary(tables, of_limits=True)),
    }
    paths = [ROOT / "README.md", ROOT / "docs/performance.md"]
    for path, text in [(path, filled(path.read_text(), figures)) for path in paths]:
        path.write_text(text)
    draw(lines, ROOT / "docs/performance.svg")


if __name__ == "__main__":
    main()
