"""Fake kernels and derivatives of the sparse and jagged operators."""

from opsmith._ops.sparse import arithmetic, jagged, permute, positions, raw_ids, regroup

__all__ = ["arithmetic", "jagged", "permute", "positions", "raw_ids", "regroup"]
