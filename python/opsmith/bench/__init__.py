"""`opsmith bench`: each family's speed beside its peers."""

import argparse
import importlib

import torch

from opsmith.bench import harness, report

# Each with the packages that it cannot do without.
FAMILIES = {
    "collective": [],
    "conv": [],
    "elementwise": [],
    "embedding": [],
    "fft": ["scipy"],
    "gemm": ["numpy", "threadpoolctl"],
    "gpu": [],
    "kv_cache": [],
    "random": [],
    "serving": ["fbgemm_gpu"],
    "sparse": ["fbgemm_gpu"],
    "torchrec": ["fbgemm_gpu", "torchrec"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="by default, all of them")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--only", metavar="NAME", nargs="+", default=(), help="run only these workloads"
    )
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="how long to time each comparison (default: 1)"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.threads < 1:
        raise ValueError(f"--threads must be at least 1, got {arguments.threads}")
    if arguments.only and arguments.family is None:
        raise ValueError("--only needs a family, such as: opsmith bench embedding --only small")
    torch.set_num_threads(arguments.threads)
    settings = harness.Settings(arguments.threads, arguments.seconds, tuple(arguments.only))
    tables: list[report.Table] = []
    for family in [arguments.family] if arguments.family else FAMILIES:
        missing = [name for name in FAMILIES[family] if not harness.has_package(name)]
        if family == "gpu" and not torch.cuda.is_available():
            missing.append("a GPU")
        if missing:
            if arguments.family:
                raise RuntimeError(f"bench {family} needs {' and '.join(missing)}")
            harness.progress(f"{family}: skipped, for want of {' and '.join(missing)}")
            continue
        tables += importlib.import_module(f"opsmith.bench.{family}").run(settings)
    (report.print_json if arguments.json else report.print_tables)(tables)
