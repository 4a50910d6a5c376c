"""llama.cpp through its C interface. The package's `Llama` class would add time to each token."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp  # type: ignore[import-not-found, unused-ignore]
import numpy as np
import torch
from torch import Tensor

from opsmith.bench.language.timing import Job, Stopwatch

_LEAST_FEATURES = {"x86_64": "AVX2", "amd64": "AVX2", "aarch64": "NEON", "arm64": "NEON"}
_ERROR_LEVEL = 4
# llama.cpp reads its cache in multiples of this many tokens.
_CACHE_STEP = 256


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        sys.stderr.write(text.decode(errors="replace"))


_LOGGER = llama_cpp.llama_log_callback(_log_errors)


def start() -> str:
    """Returns the release and its features. Refuses a build that is too slow to be a fair peer."""
    llama_cpp.llama_log_set(_LOGGER, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode().strip(" |")
    least = _LEAST_FEATURES.get(platform.machine().lower())
    if least and not re.search(rf"\b{least} = 1", features):
        raise RuntimeError(
            f"llama.cpp was built without {least}, so its times cannot be compared. Build "
            f"llama-cpp-python from its source package on this machine. It reports {features}"
        )
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


class Context:
    """A cache, and one choice of llama.cpp's settings."""

    def __init__(self, model: Any, job: Job, threads: int, flash: bool, unified: bool) -> None:
        self.settings = f"flash attention {'on' if flash else 'off'}"
        if job.requests > 1:
            self.settings += ", unified cache" if unified else ", separate caches"
        vocabulary = llama_cpp.llama_model_get_vocab(model)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(vocabulary)  # type: ignore[arg-type, unused-ignore]
        length = -(-(job.prompt_tokens + job.new_tokens) // _CACHE_STEP) * _CACHE_STEP
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = job.requests * length
        options.n_seq_max, options.kv_unified = job.requests, unified
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context: Any = llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context with {self.settings}")
        self._batch: Any = llama_cpp.llama_batch_init(options.n_batch, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def _decode(self, sequences: list[list[int]], start: int, every_token: bool = False) -> Any:
        """Returns a view of the logits: a row for each sequence, or for every token."""
        if start == 0:
            memory: Any = llama_cpp.llama_get_memory(self._context)
            llama_cpp.llama_memory_clear(memory, False)
        batch, count = self._batch, 0
        for number, ids in enumerate(sequences):
            for offset, token in enumerate(ids):
                batch.token[count], batch.pos[count] = token, start + offset
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, number
                batch.logits[count] = every_token or offset == len(ids) - 1
                count += 1
        batch.n_tokens = count
        if (status := llama_cpp.llama_decode(self._context, batch)) != 0:
            raise RuntimeError(f"llama_decode returned {status} with {self.settings}")
        shape = count if every_token else len(sequences), self.vocabulary_size
        logits: Any = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, shape)

    def steps(self, prompts: list[list[int]], count: int) -> Iterator[list[int]]:
        """Gives each sequence's likeliest token, `count` times. The prompts are equally long."""
        sequences, position = prompts, 0
        for _ in range(count):
            tokens = self._decode(sequences, position).argmax(1).tolist()
            yield tokens
            position += len(sequences[0])
            sequences = [[token] for token in tokens]

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        (watch := Stopwatch()).lap()
        laps = [watch.lap() for _ in self.steps(prompts, 1 + new_tokens)]
        return laps[0], sum(laps[1:])

    def logits(self, ids: list[int]) -> Tensor:
        return torch.tensor(self._decode([ids], 0, every_token=True))


@contextlib.contextmanager
def opened(path: Path, job: Job, threads: int) -> Iterator[list[Context]]:
    """Gives a context for each choice of settings that may be the fastest for this job."""
    options = llama_cpp.llama_model_default_params()
    options.n_gpu_layers = 0
    options.use_extra_bufts = True  # This repacks the weights for the CPU's kernels.
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
    if not model:
        raise RuntimeError(f"llama.cpp could not open {path}")
    with contextlib.ExitStack() as stack:
        stack.callback(llama_cpp.llama_model_free, model)
        yield [
            stack.enter_context(contextlib.closing(Context(model, job, threads, flash, unified)))
            for flash in (True, False)
            for unified in ((False, True) if job.requests > 1 else (False,))
        ]
