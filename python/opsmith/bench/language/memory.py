"""The time and peak memory of opening a model and generating, in a process of its own."""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch

import opsmith
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

_CACHE_BYTES = 1 << 30
# A saved file needs none of these.
_IMPORTS_FOR_GGUF = (
    "opsmith._language.building",
    "torch._dynamo",
    "torch.export",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
)


def table(
    name: str, paths: Mapping[str, Path], prompt_tokens: int, new_tokens: int, threads: int
) -> Table:
    result = Table(
        f"{name}: opening a file and generating, with the imports left out", name="language memory"
    )
    for label, path in paths.items():
        command = [sys.executable, __file__, *map(str, (path, prompt_tokens, new_tokens, threads))]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        result.rows.append({"file": label, **json.loads(done.stdout)})
    return result


def _measure(path: Path, prompt_tokens: int, new_tokens: int, threads: int) -> Row:
    torch.set_num_threads(threads)
    load = opsmith.LanguageModel.load
    for module in _IMPORTS_FOR_GGUF if path.suffix == ".gguf" else ():
        importlib.import_module(module)
    before, start = harness.reset_peak_memory(), time.perf_counter()
    model = load(path, cache_bytes=_CACHE_BYTES)
    seconds = time.perf_counter() - start
    model.generate(list(range(prompt_tokens)), new_tokens, stop_tokens=[])
    peak, size = harness.peak_memory() - before, path.stat().st_size
    counts = model.statistics()
    cache = _CACHE_BYTES * counts.computed_tokens / counts.cache_tokens
    return {
        "file MB": size / 1e6,
        "cache in use MB": cache / 1e6,
        "peak MB": peak / 1e6,
        "x file and cache": peak / (size + cache),
        "seconds a GB to open": seconds / (size / 1e9),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
