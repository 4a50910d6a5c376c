"""Loads `torch.ops.opsmith`, and adds each operator's fake kernel and gradient."""

from opsmith._ops import embedding

__all__ = ["embedding"]
