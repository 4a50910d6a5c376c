"""`opsmith bench serving`: a whole DLRM beside TorchRec, quantized lookups and quantization beside
FBGEMM, and tables on disk."""

from opsmith.bench import harness
from opsmith.bench.embedding.workloads import WORKLOADS
from opsmith.bench.report import Table
from opsmith.bench.serving import disk, lookups, quantization, recommender


def run(settings: harness.Settings) -> list[Table]:
    pooled = {name: workload for name, workload in WORKLOADS.items() if workload.pooled}
    chosen = settings.select({**pooled, "dlrm": None, "quantization": None, "disk": None})
    tables = lookups.run({name: w for name, w in chosen.items() if w}, settings.seconds)
    if "dlrm" in chosen and harness.has_package("torchrec"):
        tables += recommender.run(settings.seconds)
    if "quantization" in chosen:
        tables.append(quantization.run(settings.seconds))
    if "disk" in chosen:
        tables.append(disk.run())
    return tables
