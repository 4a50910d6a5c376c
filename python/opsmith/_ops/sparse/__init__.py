"""Fake kernels and derivatives of the sparse and jagged operators."""

from opsmith._ops.sparse import jagged, permute, positions

__all__ = ["jagged", "permute", "positions"]
