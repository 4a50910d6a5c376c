"""`opsmith bench torchrec`: training recommenders, beside stock TorchRec, FBGEMM and gloo."""

from typing import Any

from opsmith.bench import harness
from opsmith.bench.embedding.workloads import WORKLOADS
from opsmith.bench.report import Table
from opsmith.bench.torchrec import all_to_all, attention, dlrm, tables

_OTHERS = ("dlrm", "dlrm-two-ranks", "dlrm-variants", "all-to-all", "attention")


def run(settings: harness.Settings) -> list[Table]:
    modules = Table(
        "A step of FBGEMM's training module.",
        charted={"speed-up": "FBGEMM's training module with the plug-in / without it"},
    )
    summary = Table("The same, as geometric means.")
    steps = Table(
        "A whole step of TorchRec's DLRM. Two ranks share the batch and the threads.",
        name="DLRM training",
        charted={"x stock": "DLRM step / stock TorchRec"},
    )
    exchanges = Table(
        "All-to-all on two ranks of one thread, by the size of each one's tensor.",
        charted={"x gloo": "All-to-all / gloo"},
    )
    attentions = Table(
        "Attention within 32 sequences of at most 256, with 2 heads of 64, forward and backward.",
        charted={"speed-up": "Jagged attention / padded PyTorch"},
    )
    for name, workload in settings.select({**WORKLOADS, **dict.fromkeys(_OTHERS)}).items():
        if workload is not None:
            modules.rows += tables.rows_of(name, workload, settings.seconds)
        elif name == "dlrm-two-ranks":
            steps.rows += dlrm.on_two_ranks(settings)
        elif name == "all-to-all":
            exchanges.rows += all_to_all.rows(settings.seconds)
        elif name == "attention":
            attentions.rows += attention.rows(settings.seconds)
        else:
            cases = dlrm.PLAIN if name == "dlrm" else dlrm.VARIANTS
            steps.rows += dlrm.on_one_rank(cases, settings.seconds)
    timed: list[dict[str, Any]] = modules.rows
    for name in (*WORKLOADS, "all"):
        if ratios := [row["speed-up"] for row in timed if name in (row["workload"], "all")]:
            summary.rows.append({"workload": name, "speed-up": harness.geometric_mean(ratios)})
    return [modules, summary, steps, exchanges, attentions]
