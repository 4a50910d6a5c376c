"""`opsmith bench language`: language models beside llama.cpp.

The models' files, about 14 GB, are kept in `~/.cache/opsmith/bench/language`.
"""

from collections.abc import Callable

from opsmith.bench import harness
from opsmith.bench.language import (
    accuracy,
    files,
    in_transformers,
    memory,
    peer,
    sharing,
    speed,
    timing,
)
from opsmith.bench.report import Table


def _memory(model: files.Model, settings: harness.Settings) -> Table:
    paths = {f"{form}, saved": model.saved(form) for form in model.rivals}
    paths["Q4_K_M, GGUF"] = model.gguf("Q4_K_M")
    return memory.table(model.name, paths, timing.PROMPT_TOKENS, model.new_tokens, settings.threads)


def run(settings: harness.Settings) -> list[Table]:
    parts: dict[str, tuple[Callable[[files.Model, harness.Settings], Table], files.Model]] = {
        "smollm2": (speed.one_request, files.SMOLLM2),
        "1b": (speed.one_request, files.LLAMA_1B),
        "long": (speed.long_context, files.SMOLLM2),
        "batch": (speed.many_requests, files.SMOLLM2),
        "accuracy": (accuracy.table, files.SMOLLM2),
        "ranks": (sharing.table, files.LLAMA_1B),
        "memory": (_memory, files.LLAMA_1B),
        "transformers": (in_transformers.table, files.SMOLLM2),
    }
    chosen = settings.select(parts)
    harness.progress(build := peer.start())
    bound = accuracy.MOST_DIVERGENCE
    title = f"The peer, which is timed only if its KL divergence from opsmith is within {bound}"
    tables = [Table(title, [{"llama.cpp": build.replace(" |", ",")}])]
    for name, (measure, model) in chosen.items():
        harness.progress(f"language: {name}")
        tables.append(measure(model, settings))
    return tables
