"""Trains recommenders, and serves PyTorch and language models, fast on CPUs."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from opsmith import (
    _ops,
    _transformers,
    audio,
    fbgemm,
    fft,
    formats,
    functional,
    gpu,
    nn,
    optim,
    random,
)
from opsmith._accelerate import accelerate_
from opsmith._attention import block_copy, copy_blocks, paged_attention, write_kv_cache
from opsmith._collective import process_group
from opsmith._collective.communicator import Communicator
from opsmith._collective.matmul import matmul_all_reduce
from opsmith._compile.frontend import compile
from opsmith._compile.program import Profile, Program, load
from opsmith._gemm import gemm, gemm_batch, linear
from opsmith._info import Info, info
from opsmith._interaction import dot_interaction
from opsmith._jagged_attention import hstu_attention, jagged_attention
from opsmith._language.model import GenerationStatistics, LanguageModel
from opsmith._quantize import quantize_
from opsmith._quantize.report import QuantizationReport, quantization_report

__version__ = version("opsmith")
__all__ = [
    "Communicator",
    "GenerationStatistics",
    "Info",
    "LanguageModel",
    "Profile",
    "Program",
    "QuantizationReport",
    "__version__",
    "_ops",
    "accelerate_",
    "audio",
    "block_copy",
    "compile",
    "copy_blocks",
    "dot_interaction",
    "fbgemm",
    "fft",
    "formats",
    "functional",
    "gemm",
    "gemm_batch",
    "gpu",
    "hstu_attention",
    "info",
    "jagged_attention",
    "linear",
    "load",
    "matmul_all_reduce",
    "nn",
    "optim",
    "paged_attention",
    "quantization_report",
    "quantize_",
    "random",
    "write_kv_cache",
]


_transformers.register_when_imported()
process_group.register()
del process_group


def __dir__() -> list[str]:
    return sorted({*globals(), "Published", "Publisher", "QuantizationConfig", "torchrec"})


def __getattr__(name: str) -> Any:
    # These wait for their first use, because they import packages that are optional or slow.
    if name == "QuantizationConfig":
        return import_module("opsmith._transformers.config").QuantizationConfig
    if name in ("Published", "Publisher"):
        return getattr(import_module("opsmith._compile.publisher"), name)
    if name == "torchrec":
        return import_module("opsmith.torchrec")
    raise AttributeError(f"module 'opsmith' has no attribute {name!r}")
