"""The quantized form of the `Conv1D` of `transformers`, which this module imports."""

from transformers.pytorch_utils import Conv1D

from opsmith.nn.quantized_linear import LinearLayer, QuantizedLinear


@QuantizedLinear.register
class QuantizedConv1D(LinearLayer, Conv1D):  # type: ignore[misc]
    """A `QuantizedLinear` whose `weight` is [in_features, out_features]. It is not an `nn.Linear`,
    because other libraries tell by a layer's class which way round its weight lies."""

    _order = "columns"

    __repr__ = LinearLayer.__repr__
