"""FBGEMM's training module, with the plug-in on and off."""

import gc

from opsmith.bench import harness
from opsmith.bench.embedding.contest import Contest
from opsmith.bench.embedding.trainers import Fbgemm
from opsmith.bench.embedding.workloads import Workload
from opsmith.bench.report import Row


def rows_of(name: str, workload: Workload, seconds: float) -> list[Row]:
    contest = Contest(workload, seconds)
    rows: list[Row] = []
    for optimizer in ("sgd", "adagrad", "rowwise_adagrad"):
        harness.progress(f"{name}, {optimizer}")
        # Two modules, because the plug-in moves its tables to huge pages.
        modules = [Fbgemm(workload, optimizer) for _ in range(2)]
        contest.require_agreement(modules[0], modules[1], our_condition=harness.plugged_in)
        for ids, (ours, stock) in contest.race(modules, [harness.plugged_in]).items():
            times: Row = {"plug-in ms": ours, "stock ms": stock, "speed-up": stock / ours}
            rows.append({"workload": name, "optimizer": optimizer, "ids": ids, **times})
        del modules
        gc.collect()
    return rows
