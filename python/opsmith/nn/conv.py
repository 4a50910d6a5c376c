"""Convolutions whose weights are packed once."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith._products import Clamp
from opsmith.formats import ScaledMatrix
from opsmith.functional._operands import (
    Pair,
    Quantization,
    Quantized,
    codes_of,
    pair,
)
from opsmith.nn._packed import Activations, PackedLayer, WithInputGradient

FloatConv = torch.nn.Conv2d | torch.nn.ConvTranspose2d

_convolve, _convolve_sparse = direct(ops.convolve.default), direct(ops.convolve_sparse.default)


def _filters_of(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """PyTorch's weight as [output channels, height, width, input channels of a group]."""
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.permute(0, 2, 3, 1)


def _folded(
    filters: Tensor, bias: Tensor | None, norm: torch.nn.BatchNorm2d
) -> tuple[Tensor, Tensor]:
    if norm.running_mean is None or norm.running_var is None:
        raise ValueError("a batch norm with no running statistics cannot be folded")
    if norm.num_features != len(filters):
        raise ValueError(
            f"a batch norm of {norm.num_features} channels cannot follow {len(filters)}"
        )
    scale = (norm.running_var.double() + norm.eps).rsqrt() * (
        1 if norm.weight is None else norm.weight
    )
    shifted = (0 if bias is None else bias.double()) - norm.running_mean.double()
    return filters * scale.view(-1, 1, 1, 1), shifted * scale + (
        0 if norm.bias is None else norm.bias
    )


class Conv2d(PackedLayer):
    """Build one with `from_float`. The constructor makes one that is empty until a `state_dict` is
    loaded into it. Channels-last images are the fast ones; a result has the layout of its input.

    Args:
        output_padding: If given, the convolution is transposed.
        weights: Any format of `QuantizedLinear`, with a scale for each output channel.
        activations: "int8" quantizes each image on the fly, for int8 or uint8 weights.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        output_padding: Pair | None = None,
        weights: str = "float32",
        activations: Activations = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{groups} groups cannot share {in_channels} inputs and {out_channels} outputs"
            )
        if activations and weights not in ("int8", "uint8"):
            raise ValueError(f"activations='int8' needs int8 or uint8 weights, got {weights!r}")
        size, steps, gaps = (
            pair("kernel_size", kernel_size),
            pair("stride", stride),
            pair("dilation", dilation),
        )
        super().__init__(
            (out_channels, math.prod(size) * in_channels // groups), weights, bias, activations
        )
        edges: tuple[int, ...]
        if not isinstance(padding, str):
            edges = pair("padding", padding) * 2
        elif padding == "valid" or (padding == "same" and steps == (1, 1)):
            total = [
                (taps - 1) * gap * (padding == "same") for taps, gap in zip(size, gaps, strict=True)
            ]
            edges = (*(n // 2 for n in total), *(n - n // 2 for n in total))
        else:
            raise ValueError(f"padding may be 'valid', or 'same' at stride 1, got {padding!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = size, steps, edges[:2], gaps
        self.output_padding = (
            None if output_padding is None else pair("output_padding", output_padding)
        )
        self._window = (*size, *steps, *gaps, *edges)

    @classmethod
    def from_float(
        cls,
        conv: FloatConv,
        weights: str = "float32",
        *,
        activations: Activations = None,
        batch_norm: torch.nn.BatchNorm2d | None = None,
    ) -> "Conv2d":
        """Packs a layer, with the batch norm that follows it. On the meta device it is empty."""
        if conv.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got {conv.padding_mode!r}")
        with torch.no_grad():
            filters, bias = _filters_of(conv.weight, conv.groups, conv.transposed), conv.bias
            if batch_norm is not None:
                filters, bias = _folded(filters, bias, batch_norm)
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
            bias is not None,
            output_padding=conv.output_padding if conv.transposed else None,
            weights=weights,
            activations=activations,
        )
        layer._quantize(filters.flatten(1), bias)
        return layer

    def forward(
        self,
        x: Tensor,
        output_size: Pair | None = None,
        *,
        residual: Tensor | None = None,
        clamp: Clamp = (None, None),
    ) -> Tensor:
        """`(convolution + bias + residual).clamp(*clamp)`, for float32, float16 or bfloat16.

        Gradients reach `x` and `residual`, as if the layer had its dequantized weights.
        """
        if x.dim() == 3:
            batch = None if residual is None else residual[None]
            return self.forward(x[None], output_size, residual=batch, clamp=clamp)[0]
        more = self.output_padding if output_size is None else self._padding_for(x, output_size)
        bias = self._buffers["bias"]
        if (
            x.requires_grad or (residual is not None and residual.requires_grad)
        ) and torch.is_grad_enabled():
            out: Tensor = _WithGradient.apply(x, bias, self, more)
            out = out if residual is None else out + residual
            return out if clamp == (None, None) else out.clamp(*clamp)
        return self._convolve(x, bias, more, residual, *clamp)

    def _convolve(self, x: Tensor, bias: Tensor | None, more: Any, *epilogue: Any) -> Tensor:
        shape = (self.out_channels, self._window, self.groups, more)
        out: Tensor = _convolve(
            x, self._loaded(), bias, *shape, self.activations is not None, *epilogue
        )
        return out

    def forward_static(
        self,
        x: Quantized,
        output: Quantization,
        *,
        clamp: Clamp = (None, None),
        requantization: Literal["fp32", "rndnu"] = "fp32",
    ) -> Quantized:
        """From codes to codes, for int8 or uint8 weights. `clamp` is in real values.

        The result is channels-last, and has the dtype of `x`.
        """
        if requantization not in ("fp32", "rndnu"):
            raise ValueError(f"requantization must be 'fp32' or 'rndnu', got {requantization!r}")
        scale, zero_point = output
        codes = ops.convolve_static.default(
            x.codes,
            self._loaded(),
            self._buffers["bias"],
            self.out_channels,
            self._window,
            self.groups,
            self.output_padding,
            x.scale,
            x.zero_point,
            scale,
            zero_point,
            *codes_of(clamp, output),
            requantization == "rndnu",
        )
        return Quantized(codes, scale, zero_point)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "output_padding")
        usual = ((1, 1), (1, 1), (0, 0), (1, 1), 1, None)
        given = [
            f"{name}={value}"
            for name, plain in zip(names, usual, strict=True)
            if (value := getattr(self, name)) != plain
        ]
        return ", ".join(
            [str(self.in_channels), str(self.out_channels), *given, super().extra_repr()]
        )

    def _spread(self, size: torch.Size) -> list[int]:
        """The size that a transposed convolution with this window makes, without output padding."""
        return [
            (pixels - 1) * stride + (taps - 1) * gap + 1 - before - after
            for axis, pixels in enumerate(size)
            for taps, stride, gap, before, after in [self._window[axis::2]]
        ]

    def _padding_for(self, x: Tensor, output_size: Pair) -> tuple[int, int]:
        if self.output_padding is None:
            raise ValueError("only a transposed convolution takes output_size")
        wanted = pair(
            "output_size", output_size if isinstance(output_size, int) else output_size[-2:]
        )
        least = self._spread(x.shape[2:])
        more = (wanted[0] - least[0], wanted[1] - least[1])
        if not all(0 <= n < stride for n, stride in zip(more, self.stride, strict=True)):
            raise ValueError(
                f"output_size must be {least}, or less than a stride more, got {wanted}"
            )
        return more


class _WithGradient(WithInputGradient):
    @staticmethod
    def forward(x: Tensor, bias: Tensor | None, layer: Conv2d, output_padding: Any) -> Tensor:
        return layer._convolve(x, bias, output_padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        layer, (height, width) = ctx.layer, ctx.shape[2:]
        weight = (
            WithInputGradient.weight(ctx).unflatten(1, (*layer.kernel_size, -1)).permute(0, 3, 1, 2)
        )
        adjoint = ScaledMatrix(_filters_of(weight, layer.groups, True).flatten(1), "float32")
        least = layer._spread(gradient.shape[2:])
        more = (height - least[0], width - least[1]) if layer.output_padding is None else None
        packed = ops.pack_weights(*adjoint._arguments())
        found = _convolve(
            gradient, packed, None, layer.in_channels, layer._window, layer.groups, more
        )
        of_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[1] else None
        return found[..., :height, :width], of_bias, None, None


class SparseConv2d(torch.nn.Module):
    """A 1x1 convolution that keeps only the weights that are not zero, for inference.

    Here it is channels-first images that are the fast ones.
    """

    offsets: Tensor
    channels: Tensor
    values: Tensor
    bias: Tensor | None

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.register_buffer("offsets", torch.zeros(out_channels + 1, dtype=torch.int64))
        self.register_buffer("channels", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("values", torch.zeros(0))
        self.register_buffer("bias", torch.zeros(out_channels) if bias else None)

    @classmethod
    def from_float(cls, conv: torch.nn.Conv2d) -> "SparseConv2d":
        plain = (*conv.kernel_size, *conv.stride, conv.groups) == (1,) * 5
        if conv.transposed or not plain or conv.padding not in ((0, 0), "same", "valid"):
            raise ValueError(
                f"a sparse layer is 1x1, with no stride, padding or groups, got {conv}"
            )
        layer = cls(conv.in_channels, conv.out_channels, conv.bias is not None)
        weight = conv.weight.detach().to("cpu", torch.float32).flatten(1)
        kept = weight != 0
        layer.offsets[1:] = kept.sum(1).cumsum(0)
        layer.channels, layer.values = kept.nonzero()[:, 1].int(), weight[kept]
        if conv.bias is not None:
            layer.bias = conv.bias.detach().to("cpu", torch.float32, copy=True)
        return layer

    def forward(self, x: Tensor, *, clamp: Clamp = (None, None)) -> Tensor:
        if x.dim() != 4 or x.size(1) != self.in_channels:
            raise ValueError(
                f"x must be [batch, {self.in_channels}, height, width], got {list(x.shape)}"
            )
        # The offsets, channels, values and bias. Finding each by name would cost a microsecond.
        out: Tensor = _convolve_sparse(x, *self._buffers.values(), *clamp)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {len(self.values)} weights"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (values := state_dict.get(prefix + "values")) is not None:
            self.channels, self.values = (
                x.new_zeros(values.numel()) for x in (self.channels, self.values)
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
