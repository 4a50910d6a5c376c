"""How far a step raises the resident memory of a fresh process, on Linux."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from opsmith.bench import harness
from opsmith.bench.embedding.trainers import Opsmith
from opsmith.bench.embedding.workloads import WORKLOADS

_STATUS = Path("/proc/self/status")


def bytes_per_id(workload_name: str) -> float | None:
    """The peak beyond tables, optimizer state, inputs and outputs."""
    if not _STATUS.exists():
        return None
    # Every sizeable block gets pages of its own, so none can hide in memory freed earlier.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"}
    program = (
        f"import {__name__} as m; print(m._measure({workload_name!r}, {torch.get_num_threads()}))"
    )
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, env=environment, text=True))


def _measure(workload_name: str, threads: int) -> float:
    torch.set_num_threads(threads)
    workload = WORKLOADS[workload_name]
    trainer = Opsmith(workload, "rowwise_adagrad")
    batch = workload.batches("uniform", 1)[0]
    gradient = torch.ones(workload.output_shape(batch))
    # Loads the code. Scratch memory belongs to the calling thread, and ends with it.
    warm_up = threading.Thread(target=trainer.step, args=(batch, gradient))
    warm_up.start()
    warm_up.join()
    time.sleep(0.2)

    before = harness.reset_peak_memory()
    out = trainer.step(batch, gradient)
    return (harness.peak_memory() - before - out.nbytes) / len(batch.indices)
