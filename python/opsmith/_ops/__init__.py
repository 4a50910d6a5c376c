"""Loads `torch.ops.opsmith`, and adds each operator's fake kernel and gradient."""

from opsmith._ops import embedding, gemm, jagged, permute, serving, sparse

__all__ = ["embedding", "gemm", "jagged", "permute", "serving", "sparse"]
