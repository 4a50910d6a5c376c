"""How far a step raises the resident memory of a fresh process, on Linux."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from opsmith.bench.embedding.trainers import Opsmith
from opsmith.bench.embedding.workloads import WORKLOADS, Batch

_STATUS = Path("/proc/self/status")


def bytes_per_id(workload_name: str) -> float | None:
    """The peak beyond tables, optimizer state, inputs and outputs."""
    if not _STATUS.exists():
        return None
    # Every sizeable block gets pages of its own, so none can hide in memory freed earlier.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"}
    command = [sys.executable, "-m", __name__, workload_name, str(torch.get_num_threads())]
    return float(subprocess.check_output(command, env=environment, text=True))


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


def _measure(workload_name: str) -> float:
    workload = WORKLOADS[workload_name]
    trainer = Opsmith(workload, "rowwise_adagrad")
    batch = workload.batches("uniform", 1)[0]
    gradient = torch.ones(workload.output_shape(batch))
    # One id per table loads the code, but leaves no scratch memory to reuse.
    tables = len(workload.tables)
    tiny = Batch(torch.zeros(tables, dtype=torch.int64), torch.arange(tables + 1))
    trainer.step(tiny, torch.ones_like(trainer.module(*tiny)))

    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    out = trainer.step(batch, gradient)
    return (_status_bytes("VmHWM") - before - out.nbytes) / len(batch.indices)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    print(_measure(sys.argv[1]))
