"""A quantized weight as a tensor that model code can use like the float one."""

from opsmith._weights import aten, checkpoint, functions
from opsmith._weights.tensor import QuantizedWeight

__all__ = ["QuantizedWeight", "aten", "checkpoint", "functions"]
