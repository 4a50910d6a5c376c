"""A linear layer whose weights are packed once, in any number format."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opsmith import _memory, _products, formats
from opsmith._ops.library import ops
from opsmith._products import Clamp
from opsmith.formats import Block, ScaledMatrix

Activations = Literal["int8"] | None

_ARRAY_KEYS = {"codes": "weight", "scales": "weight_scale", "offsets": "weight_offset"}
_ZERO_POINT_KEY = "weight_zero_point"
_INTEGER_PRODUCTS = ("int8", "uint8", "int4", "uint4", "fp4_e2m1")


def _quantizer_options(
    weights: str, group_size: int | Block | None, offsets: bool
) -> dict[str, Any]:
    block = group_size if isinstance(group_size, tuple) else (1, group_size)
    # A float32 scale would add a quarter to a group of 32 four-bit codes.
    narrow = weights.endswith("int4") and block[1] is not None
    return {
        "block": block,
        "scale_dtype": torch.bfloat16 if narrow else torch.float32,
        "offsets": offsets,
        "zero_point": {"uint8": 128, "uint4": 8}.get(weights, 0),
    }


def is_conv1d(layer: torch.nn.Module) -> bool:
    """The linear layer of `transformers` that stores its weights transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def weight_of(layer: Any) -> Tensor:
    """`[out_features, in_features]`."""
    weight: Tensor = layer.weight
    return weight.T if is_conv1d(layer) else weight


class QuantizedLinear(torch.nn.Module):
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

    bias: Tensor | None
    _packed: Tensor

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
        super().__init__()
        options = _quantizer_options(weights, group_size, offsets)
        # The shapes and dtypes of the weights, whose values live only in `_packed`.
        self._layout = ScaledMatrix.empty(
            (out_features, in_features), weights, **options, device="meta"
        )
        group = self._layout.block[1]
        if group is not None and group < in_features and group % 8:
            raise ValueError(f"group_size must be a multiple of 8, got {group}")
        if activations not in (None, "int8"):
            raise ValueError(f"activations must be None or 'int8', got {activations!r}")
        if activations and self._layout.format not in _INTEGER_PRODUCTS:
            raise ValueError(f"activations='int8' needs integer or mxfp4 weights, got {weights!r}")
        self.in_features, self.out_features = in_features, out_features
        self.weights, self.activations = weights, activations
        self.register_buffer(
            "bias", torch.zeros(out_features, dtype=torch.float32, device="cpu") if bias else None
        )
        self.register_buffer("_packed", torch.empty(0, dtype=torch.uint8, device="cpu"), False)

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
        if not weight.is_meta:
            values = weight.detach().to(
                "cpu", torch.float32 if weight.dtype == torch.float64 else weight.dtype
            )
            matrix = formats.quantize(
                values, weights, **_quantizer_options(weights, group_size, offsets)
            )
            if weights == "float16" and matrix.codes.isinf().any() and not values.isinf().any():
                raise ValueError(f"a weight of {float(values.abs().max())} overflows float16")
            layer._assign(matrix, bias)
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
                _WithGradient.apply(x, self)
                if tracked
                else self.forward(x, out_dtype=torch.float32)
            )
            out = out if residual is None else out + residual
            out = out if clamp == (None, None) else out.clamp(*clamp)
            return out.to(out_dtype or getattr(x, "dtype", torch.float32))
        if isinstance(x, ScaledMatrix):
            rest = (bias, residual, *clamp, out_dtype or torch.float32)
            of_codes: Tensor = ops.linear_of_codes(
                *x._arguments(), packed, self.out_features, *rest
            )
            return of_codes
        quantize = self.activations is not None
        result: Tensor = ops.linear.default(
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

    def weight(self) -> ScaledMatrix:
        """A copy of the codes and scales. A method, as in PyTorch's quantized layers."""
        matrix = self._layout._empty_like("cpu")
        ops.unpack_weights_into(self._loaded(), *matrix._arguments())
        return matrix

    def extra_repr(self) -> str:
        block = "" if self._layout.block == (1, None) else f", block={self._layout.block}"
        activations = ", activations=int8" if self.activations else ""
        return f"{self.in_features}, {self.out_features}, {self.weights}{block}{activations}"

    def _loaded(self) -> Tensor:
        packed: Any = self._buffers["_packed"]
        if not packed.numel():
            raise RuntimeError(f"{self} has no weights yet: load a state_dict into it")
        return packed  # type: ignore[no-any-return]

    def _assign(self, matrix: ScaledMatrix, bias: Tensor | None) -> None:
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias must have shape [{self.out_features}], got {list(bias.shape)}")
        self._packed = _memory.use_huge_pages(ops.pack_weights(*matrix._arguments()))
        self._layout = matrix._empty_like("meta")
        if bias is not None:
            self.bias = bias.detach().to("cpu", torch.float32, copy=True)

    # The packed bytes suit one instruction set, so checkpoints and pickles hold the codes instead.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        matrix = self.weight() if self._packed.numel() else self._layout
        for name, array in matrix._arrays().items():
            destination[prefix + _ARRAY_KEYS[name]] = array
        if matrix.zero_point or matrix.format.startswith("uint"):
            destination[prefix + _ZERO_POINT_KEY] = torch.tensor(matrix.zero_point, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        missing, _, errors = rest[2:5]
        others, arrays, faults = dict(state_dict), {}, []
        for name, expected in self._layout._arrays().items():
            key = _ARRAY_KEYS[name]
            if (given := others.pop(prefix + key, None)) is None:
                missing.append(prefix + key)
                faults.append("")
            elif given.shape != expected.shape or _kind(name, given) != _kind(name, expected):
                faults.append(
                    f"{prefix}{key} must be {expected.dtype} {list(expected.shape)} for {self}, "
                    f"got {given.dtype} {list(given.shape)}"
                )
            else:
                arrays[name] = given.detach().cpu()
        zero_point = int(others.pop(prefix + _ZERO_POINT_KEY, self._layout.zero_point))
        errors.extend(filter(None, faults))
        if not faults:
            self._assign(dataclasses.replace(self._layout, zero_point=zero_point, **arrays), None)
        super()._load_from_state_dict(others, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        if self._packed.numel():
            # As bytes, because plain pickle cannot restore PyTorch's 8-bit floats.
            arrays = self.weight()._arrays().items()
            state["_stored"] = {name: array.view(torch.uint8) for name, array in arrays}
            state["_buffers"] = {**self._buffers, "_packed": self._packed.new_empty(0)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if stored := self.__dict__.pop("_stored", None):
            arrays = {
                name: stored[name].view(like.dtype) for name, like in self._layout._arrays().items()
            }
            self._assign(dataclasses.replace(self._layout, **arrays), None)


def _kind(name: str, array: Tensor) -> object:
    """Codes keep their dtype. Scales and offsets may be any float, or else any byte, as e8m0."""
    return array.dtype if name == "codes" else array.dtype.itemsize == 1


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer, ctx.dtype = layer, x.dtype
        return layer.forward(x, out_dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = ctx.layer.weight().dequantize()
        return _products.linear(gradient, weight.T, out_dtype=ctx.dtype), None
