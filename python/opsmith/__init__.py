"""Fast, checked operators for recommendation and language models."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from opsmith import _ops, audio, fbgemm, fft, formats, functional, gpu, nn, optim, random
from opsmith._collective.communicator import Communicator
from opsmith._collective.matmul import matmul_all_reduce
from opsmith._info import Info, info
from opsmith._kv_cache import block_copy, copy_blocks, paged_attention, write_kv_cache
from opsmith._products import gemm, gemm_batch, linear
from opsmith._quantize import quantize_

__version__ = version("opsmith")
__all__ = [
    "Communicator",
    "Info",
    "__version__",
    "_ops",
    "audio",
    "block_copy",
    "copy_blocks",
    "fbgemm",
    "fft",
    "formats",
    "functional",
    "gemm",
    "gemm_batch",
    "gpu",
    "info",
    "linear",
    "matmul_all_reduce",
    "nn",
    "optim",
    "paged_attention",
    "quantize_",
    "random",
    "write_kv_cache",
]


def __getattr__(name: str) -> ModuleType:
    # On first use, because it imports TorchRec, which is optional and slow to load.
    if name == "torchrec":
        return import_module("opsmith.torchrec")
    raise AttributeError(f"module 'opsmith' has no attribute {name!r}")
