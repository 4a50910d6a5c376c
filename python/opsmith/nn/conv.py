"""Convolutions whose weights are packed once."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from opsmith._contract.direct import direct, undifferentiated
from opsmith._epilogue import Activation, Clamp, finished
from opsmith._number_formats import BYTE_INTEGER_FORMATS
from opsmith._ops.library import ops
from opsmith._torch_private import is_autocasting
from opsmith._weights.contents import Contents
from opsmith._weights.derived import current
from opsmith._weights.layout import Activations, Layout, Order, Scheme
from opsmith._weights.products import window_of
from opsmith.functional._operands import Pair, Quantization, Quantized, codes_of, pair
from opsmith.nn._packed import PackedLayer, autocast_dtype, differ_in_float_type
from opsmith.nn.sparse_conv import SparseConv2d

# Pickles of version 0.1.0 look for the sparse layer in this module.
__all__ = ["Conv2d", "ConvTranspose2d", "SparseConv2d"]

FloatConv = nn.Conv2d | nn.ConvTranspose2d

_convolve = undifferentiated(ops.convolve.default)
_convolve_static = direct(ops.convolve_static.default)


def layout_for(conv: FloatConv, scheme: Scheme, shape: Sequence[int]) -> Layout:
    if scheme.activations and scheme.weights not in BYTE_INTEGER_FORMATS:
        raise ValueError(f"activations='int8' needs int8 or uint8 weights, got {scheme.weights!r}")
    if conv.transposed:
        layout = scheme.layout(shape, "transposed_filters", conv.groups)
    else:
        layout = scheme.layout(shape, "filters")
    if scheme.activations and not layout.per_output:
        raise ValueError("a convolution with activations='int8' takes neither groups nor offsets")
    return layout


@torch.no_grad()
def folded(conv: FloatConv, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of both layers, in float64."""
    if norm.running_mean is None or norm.running_var is None:
        raise ValueError("a batch norm with no running statistics cannot be folded")
    if norm.num_features != conv.out_channels:
        raise ValueError(
            f"a batch norm of {norm.num_features} channels cannot follow {conv.out_channels}"
        )
    weight, bias = current(conv, "weight"), current(conv, "bias")
    gain, shift = current(norm, "weight"), current(norm, "bias")
    scale = (norm.running_var.double() + norm.eps).rsqrt() * (1 if gain is None else gain)
    centred = (0 if bias is None else bias.double()) - norm.running_mean.double()
    if conv.transposed:
        by_group = weight.unflatten(0, (conv.groups, -1)) * scale.view(conv.groups, 1, -1, 1, 1)
        weight = by_group.flatten(0, 1)
    else:
        weight = weight * scale.view(-1, 1, 1, 1)
    return weight, centred * scale + (0 if shift is None else shift)


class _WithInputGradient(torch.autograd.Function):
    """The gradient that a frozen layer passes back: its filters' convolution in reverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, arguments: tuple[Any, ...]) -> Any:
        ctx.save_for_backward(weight)
        ctx.size, ctx.settings = x.shape[2:], arguments[3:6]
        return _convolve(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (window, groups, output_padding), (height, width) = ctx.settings, ctx.size
        weight, stride, dilation = ctx.saved_tensors[0].to(gradient.dtype), window[2:4], window[4:6]
        top, left = window[6:8]
        if output_padding is not None:
            found = nn.functional.conv2d(
                gradient, weight, None, stride, (top, left), dilation, groups
            )
            return found[..., :height, :width], None, None
        found = nn.functional.conv_transpose2d(
            gradient, weight, None, stride, 0, 0, groups, dilation
        )
        # This crops the padding, and gives zeros to any last pixels that no window reached.
        edges = (-left, width + left - found.size(3), -top, height + top - found.size(2))
        return nn.functional.pad(found, edges), None, None


class ConvLayer(PackedLayer):
    """The calls of a quantized convolution, transposed or not. It reads its settings in each call,
    because programs change them on a finished model."""

    in_channels: int
    out_channels: int
    groups: int
    transposed: bool
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    output_padding: Any
    padding_mode: Any

    def forward(
        self,
        input: Tensor,
        output_size: Pair | None = None,
        *,
        residual: Tensor | None = None,
        clamp: Clamp = (None, None),
        activation: Activation = None,
    ) -> Tensor:
        """`activation(convolution + bias + residual).clamp(*clamp)`, in the input's dtype.

        Derivatives are those of a float layer with the dequantized weights.
        """
        if isinstance(input, Tensor) and input.dim() == 3:
            batch = None if residual is None else residual[None]
            return self.forward(
                input[None], output_size, residual=batch, clamp=clamp, activation=activation
            )[0]
        more: Any = (
            self._padding_for(input, output_size) if self.transposed or output_size else None
        )
        if plain := self._plain_call(input, residual):
            packed, plans, bias, quantize, tracked = plain
            x = input.to(autocast_dtype(input.dtype)) if is_autocasting() else input
            window = window_of(self.kernel_size, self.stride, self.dilation, self.padding)
            layer = (packed, bias, self.out_channels, window, self.groups, more, quantize)
            if not tracked:
                return _convolve(x, *layer, residual, *clamp, activation, plans)
            arguments = (*layer, None, None, None, None, plans)
            out = cast(Tensor, _WithInputGradient.apply(x, self._parameters["weight"], arguments))
            return finished(out, residual, clamp, out.dtype, activation)
        weight, bias = self.weight, self.bias
        if differ_in_float_type(input, weight):
            weight, bias = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
        settings = (input, weight, bias, self.stride, self.padding)
        if self.transposed:
            out = nn.functional.conv_transpose2d(*settings, more, self.groups, self.dilation)
        else:
            out = nn.functional.conv2d(*settings, self.dilation, self.groups)
        return finished(out, residual, clamp, out.dtype, activation)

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
        bias = self._parameters["bias"]
        codes = _convolve_static(
            x.codes,
            self._operand(),
            bias if bias is None or bias.dtype == torch.float32 else bias.float(),
            self.out_channels,
            window_of(self.kernel_size, self.stride, self.dilation, self.padding),
            self.groups,
            self.output_padding if self.transposed else None,
            x.scale,
            x.zero_point,
            scale,
            zero_point,
            *codes_of(clamp, output),
            requantization == "rndnu",
            self._plans(),
        )
        return Quantized(codes, scale, zero_point)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "output_padding")
        usual = ((1, 1), (1, 1), (0, 0), (1, 1), 1, (0, 0))
        given = [
            f"{name}={value}"
            for name, plain in zip(names, usual, strict=True)
            if (value := getattr(self, name)) != plain
        ]
        return ", ".join([str(self.in_channels), str(self.out_channels), *given, self._format()])

    def _padding_for(self, x: Tensor, output_size: Pair | None) -> Any:
        if output_size is None:
            return self.output_padding
        if not self.transposed:
            raise ValueError("only a transposed convolution takes output_size")
        wanted = pair(
            "output_size", output_size if isinstance(output_size, int) else output_size[-2:]
        )
        window = window_of(self.kernel_size, self.stride, self.dilation, self.padding)
        least = [
            (pixels - 1) * stride + (taps - 1) * gap + 1 - before - after
            for axis, pixels in enumerate(x.shape[2:])
            for taps, stride, gap, before, after in [window[axis::2]]
        ]
        more = (wanted[0] - least[0], wanted[1] - least[1])
        if not all(0 <= n < stride for n, stride in zip(more, self.stride, strict=True)):
            raise ValueError(
                f"output_size must be {least}, or less than a stride more, got {wanted}"
            )
        return more

    def _released_layout(self) -> Layout:
        window = vars(self).pop("_window")
        self.transposed, self.padding_mode = self.output_padding is not None, "zeros"
        self.padding = self.padding if window[6:8] == window[8:] else "same"
        self.output_padding = self.output_padding or (0, 0)
        inputs, outputs, groups = self.in_channels, self.out_channels, self.groups
        if not self.transposed:
            return Layout((outputs, inputs // groups, *self.kernel_size), "filters")
        self.__class__ = ConvTranspose2d
        return Layout((inputs, outputs // groups, *self.kernel_size), "transposed_filters", groups)


class Conv2d(ConvLayer, nn.Conv2d, metaclass=abc.ABCMeta):
    """A 2-D convolution with packed weights, for inference.

    Build one with `from_float`. The constructor makes one that is empty until a `state_dict` is
    loaded into it. Channels-last images are the fast ones; a result has the layout of its input.

    Args:
        output_padding: If given, the convolution is transposed.
        weights: Any format of `QuantizedLinear`, with its `group_size` and `offsets`.
        activations: "int8" quantizes each image on the fly, for int8 or uint8 weights that have
            neither groups nor offsets.
    """

    _order: ClassVar[Order] = "filters"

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
        group_size: int | None = None,
        offsets: bool = False,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{groups} groups cannot share {in_channels} inputs and {out_channels} outputs"
            )
        size, steps = pair("kernel_size", kernel_size), pair("stride", stride)
        gaps = pair("dilation", dilation)
        edges: Any = padding if isinstance(padding, str) else pair("padding", padding)
        window_of(size, steps, gaps, edges)
        shared = (in_channels, out_channels, size, steps, edges)
        if output_padding is None:
            super().__init__(*shared, gaps, groups, bias, device="meta")
        else:
            self.__class__ = ConvTranspose2d  # type: ignore[assignment]
            more = pair("output_padding", output_padding)
            nn.ConvTranspose2d.__init__(self, *shared, more, groups, bias, gaps, device="meta")  # type: ignore[arg-type]
        layout = layout_for(
            self, Scheme(weights, activations, group_size, offsets), self.weight.shape
        )
        self._hold(Contents(layout), self.weight.dtype, self.bias)

    @classmethod
    def from_float(
        cls,
        conv: FloatConv,
        weights: str = "float32",
        *,
        activations: Activations = None,
        group_size: int | None = None,
        offsets: bool = False,
        batch_norm: nn.BatchNorm2d | None = None,
    ) -> "Conv2d":
        """Packs a layer, with the batch norm that follows it. On the meta device it is empty."""
        if conv.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got {conv.padding_mode!r}")
        weight, bias = current(conv, "weight"), current(conv, "bias")
        dtype = weight.dtype
        if batch_norm is not None:
            weight, bias = folded(conv, batch_norm)
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
            output_padding=conv.output_padding if conv.transposed else None,
            weights=weights,
            activations=activations,
            group_size=group_size,
            offsets=offsets,
        )
        contents = Contents.quantized(weight, layer.weight._contents.layout)
        layer._hold(contents, dtype, None if bias is None else bias.to(dtype))
        return layer


@Conv2d.register
class ConvTranspose2d(ConvLayer, nn.ConvTranspose2d):
    """A `Conv2d` that is transposed. It is not an `nn.Conv2d`, because other libraries tell by a
    layer's class what its weight means."""

    _order: ClassVar[Order] = "transposed_filters"
