"""Loads `torch.ops.opsmith`, and adds each operator's fake kernel and gradient."""

from opsmith._ops import (
    attention,
    collective,
    conv,
    dense,
    elementwise,
    embedding,
    formats,
    gemm,
    graph,
    language,
    lending,
    library,
    portable,
    random,
    serving,
    signal,
    sparse,
)

__all__ = [
    "attention",
    "collective",
    "conv",
    "dense",
    "elementwise",
    "embedding",
    "formats",
    "gemm",
    "graph",
    "language",
    "lending",
    "portable",
    "random",
    "serving",
    "signal",
    "sparse",
]

library.enforce_contract()
