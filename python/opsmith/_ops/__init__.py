"""Loads `torch.ops.opsmith`, and adds each operator's fake kernel and gradient."""

from opsmith._ops import (
    collective,
    embedding,
    gemm,
    jagged,
    kv_cache,
    lending,
    library,
    networks,
    permute,
    portable,
    serving,
    signal,
    sparse,
)

__all__ = [
    "collective",
    "embedding",
    "gemm",
    "jagged",
    "kv_cache",
    "lending",
    "networks",
    "permute",
    "portable",
    "serving",
    "signal",
    "sparse",
]

library.enforce_contract()
