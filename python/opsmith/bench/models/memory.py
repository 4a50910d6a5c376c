"""The peak memory of opening a saved model and running it, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import torch

import opsmith
from opsmith.bench import harness


def peak_megabytes(model: Path, inputs: Path, threads: int) -> float:
    """`model` is a program or an ONNX file. What the imports take is left out."""
    command = [sys.executable, __file__, str(model), str(inputs), str(threads)]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout) / 1e6


def _measure(model: str, inputs: str, threads: str) -> int:
    import onnxruntime

    given = torch.load(inputs)
    torch.set_num_threads(int(threads))
    before = harness.reset_peak_memory()
    if model.endswith(".onnx"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        session = onnxruntime.InferenceSession(model, options)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
        for _ in range(3):
            session.run(None, feed)
    else:
        program = opsmith.load(model)
        for _ in range(3):
            program(*given)
    return harness.peak_memory() - before


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
