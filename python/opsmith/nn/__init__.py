"""PyTorch modules on opsmith's operators."""

from opsmith.nn.embedding import TableBatchedEmbedding

__all__ = ["TableBatchedEmbedding"]
