"""PyTorch modules on opsmith's operators."""

from opsmith.nn.conv import Conv2d, SparseConv2d
from opsmith.nn.disk_embedding import DiskEmbedding, DiskStatistics
from opsmith.nn.embedding import TableBatchedEmbedding
from opsmith.nn.parallel_linear import ColumnParallelLinear, RowParallelLinear
from opsmith.nn.quantized_embedding import QuantizedTableBatchedEmbedding
from opsmith.nn.quantized_linear import QuantizedLinear
from opsmith.nn.quantized_table import QuantizedTable

__all__ = [
    "ColumnParallelLinear",
    "Conv2d",
    "DiskEmbedding",
    "DiskStatistics",
    "QuantizedLinear",
    "QuantizedTable",
    "QuantizedTableBatchedEmbedding",
    "RowParallelLinear",
    "SparseConv2d",
    "TableBatchedEmbedding",
]
