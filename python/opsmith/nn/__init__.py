"""PyTorch modules on opsmith's operators."""

from opsmith._weights import QuantizedWeight
from opsmith.nn.conv import Conv2d
from opsmith.nn.disk_embedding import DiskEmbedding, DiskStatistics
from opsmith.nn.dynamic_embedding import DynamicEmbedding, DynamicStatistics
from opsmith.nn.embedding import TableBatchedEmbedding
from opsmith.nn.parallel_linear import ColumnParallelLinear, RowParallelLinear
from opsmith.nn.quantized_embedding import QuantizedTableBatchedEmbedding
from opsmith.nn.quantized_linear import QuantizedLinear
from opsmith.nn.quantized_table import QuantizedTable
from opsmith.nn.sparse_conv import SparseConv2d

__all__ = [
    "ColumnParallelLinear",
    "Conv2d",
    "DiskEmbedding",
    "DiskStatistics",
    "DynamicEmbedding",
    "DynamicStatistics",
    "QuantizedLinear",
    "QuantizedTable",
    "QuantizedTableBatchedEmbedding",
    "QuantizedWeight",
    "RowParallelLinear",
    "SparseConv2d",
    "TableBatchedEmbedding",
]
