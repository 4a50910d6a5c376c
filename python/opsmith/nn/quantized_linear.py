"""A linear layer whose weights are packed once, in any number format."""

from typing import Any, Literal

import torch
from torch import Tensor

from opsmith import _products
from opsmith._ops.library import direct, ops
from opsmith._products import Clamp
from opsmith.formats import Block, ScaledMatrix
from opsmith.nn._packed import Activations, PackedLayer, WithInputGradient

_linear, _linear_of_codes = direct(ops.linear.default), direct(ops.linear_of_codes.default)


def is_conv1d(layer: torch.nn.Module) -> bool:
    """The linear layer of `transformers` that stores its weights transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def weight_of(layer: Any) -> Tensor:
    """`[out_features, in_features]`."""
    weight: Tensor = layer.weight
    return weight.T if is_conv1d(layer) else weight


class QuantizedLinear(PackedLayer):
    """Build one with `from_float` or `from_codes`. The constructor makes one that is empty until
    a `state_dict` is loaded into it, and takes no memory until then.

    Args:
        weights: "float32", "float16", "bfloat16", "int8", "int4", "fp8_e4m3", "fp8_e5m2",
            "hifloat8", "mxfp8" or "mxfp4", or another of `ScaledMatrix`'s formats.
        activations: "int8" quantizes each row of the input on the fly, for integer or mxfp4
            weights. That is faster, and less accurate where a row has outliers.
        group_size: How many inputs share a scale, a multiple of 8; by default all of an output's.
            A pair is a block of outputs and inputs, and `(None, None)` a single scale.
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
        super().__init__(
            (out_features, in_features), weights, bias, activations, group_size, offsets
        )
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        weights: str,
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> "QuantizedLinear":
        """Quantizes a layer. One on the meta device gives an empty layer."""
        return cls._from_weight(
            weight_of(linear), linear.bias, weights, activations, group_size, offsets
        )

    @classmethod
    def _from_weight(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        weights: str,
        activations: Activations,
        group_size: int | Block | None,
        offsets: bool,
    ) -> "QuantizedLinear":
        layer = cls(
            weight.size(1),
            weight.size(0),
            weights,
            bias is not None,
            activations=activations,
            group_size=group_size,
            offsets=offsets,
        )
        layer._quantize(weight, bias, group_size, offsets)
        return layer

    @classmethod
    def from_codes(
        cls, matrix: ScaledMatrix, bias: Tensor | None = None, *, activations: Activations = None
    ) -> "QuantizedLinear":
        """Packs weights `[out_features, in_features]` that were quantized elsewhere."""
        rows, columns = matrix.shape
        layer = cls(columns, rows, matrix.format, bias is not None, activations=activations)
        layer._assign(matrix, bias)
        return layer

    def forward(
        self,
        x: Tensor | ScaledMatrix,
        residual: Tensor | None = None,
        *,
        clamp: Clamp = (None, None),
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`(x @ weight.T + bias + residual).clamp(*clamp)`, by default in the dtype of `x`.

        `x` is float32, float16 or bfloat16, or is quantized already, and then gives float32.
        Gradients reach `x` and `residual`, as if the layer had its dequantized weights.
        """
        packed, bias = self._loaded(), self._buffers["bias"]
        if torch.is_grad_enabled() and (
            getattr(x, "requires_grad", False) or (residual is not None and residual.requires_grad)
        ):
            tracked = isinstance(x, Tensor) and x.requires_grad
            out: Tensor = (
                _WithGradient.apply(x, bias, self)
                if tracked
                else self.forward(x, out_dtype=torch.float32)
            )
            out = out if residual is None else out + residual
            out = out if clamp == (None, None) else out.clamp(*clamp)
            return out.to(out_dtype or getattr(x, "dtype", torch.float32))
        if isinstance(x, ScaledMatrix):
            rest = (bias, residual, *clamp, out_dtype or torch.float32)
            of_codes: Tensor = _linear_of_codes(*x._arguments(), packed, self.out_features, *rest)
            return of_codes
        quantize = self.activations is not None
        result: Tensor = _linear(
            x, packed, self.out_features, bias, quantize, residual, *clamp, out_dtype
        )
        return result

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
        out: Tensor = ops.linear_static(
            x, self._loaded(), self.out_features, bias, *scales, *clamp, requantization
        )
        return out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"


class _WithGradient(WithInputGradient):
    @staticmethod
    def forward(x: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        arguments = (layer._loaded(), layer.out_features, bias, layer.activations is not None)
        out: Tensor = _linear(x, *arguments, None, None, None, torch.float32)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight = WithInputGradient.weight(ctx)
        of_bias = gradient.sum_to_size(len(weight)) if ctx.needs_input_grad[1] else None
        return _products.linear(gradient, weight.T, out_dtype=ctx.dtype), of_bias, None
