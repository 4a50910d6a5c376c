"""A linear layer whose weights are packed once, in any number format."""

import abc
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from opsmith._contract.direct import undifferentiated
from opsmith._epilogue import Activation, Clamp, finished
from opsmith._ops.library import direct, ops
from opsmith._torch_private import is_autocasting
from opsmith._weights.contents import Contents
from opsmith._weights.derived import current
from opsmith._weights.layout import Activations, Layout, Order, Scheme
from opsmith.formats import Block, ScaledMatrix
from opsmith.nn._packed import PackedLayer, autocast_dtype, differ_in_float_type

_linear = undifferentiated(ops.linear.default)
_linear_of_codes = direct(ops.linear_of_codes.default)


def is_conv1d(layer: torch.nn.Module) -> bool:
    """The linear layer of `transformers` that stores its weights transposed."""
    return any(is_conv1d_class(kind) for kind in type(layer).__mro__)


def is_conv1d_class(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def weight_of(layer: Any) -> Tensor:
    """`[out_features, in_features]`."""
    weight: Tensor = current(layer, "weight")
    return weight.T if is_conv1d(layer) else weight


class _WithInputGradient(torch.autograd.Function):
    """The gradient that a frozen layer passes back, in fewer steps than the dispatcher takes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, arguments: tuple[Any, ...]) -> Any:
        ctx.save_for_backward(weight)
        return _linear(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        weight = weight.T if weight._contents.layout.order == "columns" else weight
        return gradient @ weight.to(gradient.dtype), None, None


class LinearLayer(PackedLayer):
    """The calls of a quantized linear layer, whichever way round its weight lies."""

    _order: ClassVar[Order] = "rows"
    in_features: int
    out_features: int

    def forward(
        self,
        input: Tensor | ScaledMatrix,
        residual: Tensor | None = None,
        *,
        clamp: Clamp = (None, None),
        out_dtype: torch.dtype | None = None,
        activation: Activation = None,
        gated: bool = False,
    ) -> Tensor:
        """`activation(input @ weight.T + bias + residual).clamp(*clamp)`, by default in the input's
        dtype. If `gated`, the activation of the first half of the outputs multiplies the second
        half, and the residual is added to that product.

        The input is floats, or is quantized already, and then gives float32. Derivatives are those
        of a float layer with the dequantized weights.
        """
        if plain := self._plain_call(input, residual):
            packed, plans, bias, quantize, tracked = plain
            dtype = out_dtype or (autocast_dtype(None) if is_autocasting() else None)
            low, high = clamp
            # The dispatcher takes longer to fill in a default than to convert an argument.
            arguments = (packed, self.out_features, bias, quantize, residual, low, high, dtype)
            if not tracked:
                return _linear(input, *arguments, activation, gated, plans)
            if low is None and high is None and activation is None and not gated:
                weight: Any = self._parameters["weight"]
                plain_steps = (*arguments, None, False, plans)
                return cast(Tensor, _WithInputGradient.apply(input, weight, plain_steps))
        if isinstance(input, ScaledMatrix):
            return self._forward_codes(
                input, residual, clamp, out_dtype or torch.float32, activation, gated
            )
        bias = self.bias
        weight = self.weight if self._order == "rows" else self.weight.T
        fused = residual is not None or clamp != (None, None) or activation is not None or gated
        if not fused and out_dtype is None and not differ_in_float_type(input, weight):
            return nn.functional.linear(input, weight, bias)
        # The result is rounded only once, as in a plain call.
        wide = torch.promote_types(input.dtype, torch.float32)
        out = nn.functional.linear(
            input.to(wide), weight.to(wide), None if bias is None else bias.to(wide)
        )
        dtype = out_dtype or (input.dtype if out.dtype == wide else out.dtype)
        return finished(out, residual, clamp, dtype, activation, gated)

    def _forward_codes(
        self,
        x: ScaledMatrix,
        residual: Tensor | None,
        clamp: Clamp,
        dtype: torch.dtype,
        activation: Activation,
        gated: bool,
    ) -> Tensor:
        if residual is not None and residual.requires_grad and torch.is_grad_enabled():
            product = self._forward_codes(x, None, (None, None), torch.float32, None, False)
            return finished(product, residual, clamp, dtype, activation, gated)
        rest = (self.out_features, self.bias, residual, *clamp, dtype, activation, gated)
        out: Tensor = _linear_of_codes(*x._arguments(), self._operand(), *rest)
        return out

    def forward_static(
        self,
        x: Tensor,
        input_scale: float,
        input_zero_point: int,
        output_scale: float,
        output_zero_point: int,
        *,
        bias: Tensor | None = None,
        clamp: tuple[int, int] = (-128, 255),
        requantization: Literal["fp32", "rndnu"] = "fp32",
    ) -> Tensor:
        """From int8 to int8, or uint8 to uint8, for integer weights with no groups or offsets.

        `bias` is int32, in units of the input's scale times the weight's. By default it is the
        layer's own, rounded to those units.
        """
        if bias is None and self.bias is not None:
            bias = self.bias.float()
        scales = (input_scale, input_zero_point, output_scale, output_zero_point)
        rest = (*scales, *clamp, requantization, self._plans())
        out: Tensor = ops.linear_static(x, self._operand(), self.out_features, bias, *rest)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self._format()}"

    def _released_layout(self) -> Layout:
        return Layout((self.out_features, self.in_features))


class QuantizedLinear(LinearLayer, nn.Linear, metaclass=abc.ABCMeta):
    """A linear layer with packed weights, for inference.

    Build one with `from_float` or `from_codes`. The constructor makes one that is empty until
    a `state_dict` is loaded into it, and takes no memory until then.

    Args:
        weights: "float32", "float16", "bfloat16", "int8", "int7", "int6", "int5", "int4",
            "fp8_e4m3", "fp8_e5m2", "hifloat8", "mxfp8", "mxfp4", or another of `ScaledMatrix`'s.
        activations: "int8" quantizes each row of the input on the fly, for integer or mxfp4
            weights. That is faster, and less accurate where a row has outliers.
        group_size: How many inputs share a scale, by default all of an output's. It is a multiple
            of 8, or of 16 for 5 and 6 bits. A pair is a block of outputs and inputs, and
            `(None, None)` a single scale.
        offsets: Give integer weights an offset beside each scale.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weights: str,
        bias: bool = True,
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> None:
        layout = Scheme(weights, activations, group_size, offsets).layout(
            (out_features, in_features)
        )
        super().__init__(in_features, out_features, bias, "meta")
        self._hold(Contents(layout), self.weight.dtype, self.bias)

    @classmethod
    def from_float(
        cls,
        linear: nn.Linear,
        weights: str,
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> "QuantizedLinear":
        """Quantizes a layer. One on the meta device gives an empty layer."""
        scheme = Scheme(weights, activations, group_size, offsets)
        return cls._from_weight(weight_of(linear), current(linear, "bias"), scheme)

    @classmethod
    def _from_weight(cls, weight: Tensor, bias: Tensor | None, scheme: Scheme) -> "QuantizedLinear":
        contents = Contents.quantized(weight, scheme.layout(weight.shape))
        layer = cls(weight.size(1), weight.size(0), scheme.weights)
        layer._hold(contents, weight.dtype, bias)
        return layer

    @classmethod
    def from_codes(
        cls, matrix: ScaledMatrix, bias: Tensor | None = None, *, activations: Activations = None
    ) -> "QuantizedLinear":
        """Packs weights `[out_features, in_features]` that were quantized elsewhere."""
        rows, columns = matrix.shape
        layer = cls(columns, rows, matrix.format, activations=activations)
        contents = Contents.packing(matrix, layer.weight._contents.layout)
        layer._hold(contents, torch.float32, None if bias is None else bias.float())
        return layer
