"""Weights that are packed once, in any number format, and their checkpoints."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor

from opsmith import _memory, formats
from opsmith._ops.library import ops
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


class PackedLayer(torch.nn.Module):
    """A matrix with a row for each output, and a bias. It takes no memory until it has weights."""

    bias: Tensor | None
    _packed: Tensor

    def __init__(
        self,
        shape: tuple[int, int],
        weights: str,
        bias: bool,
        activations: Activations,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> None:
        super().__init__()
        options = _quantizer_options(weights, group_size, offsets)
        # The shapes and dtypes of the weights, whose values live only in `_packed`.
        self._layout = ScaledMatrix.empty(shape, weights, **options, device="meta")
        group = self._layout.block[1]
        if group is not None and group < shape[1] and group % 8:
            raise ValueError(f"group_size must be a multiple of 8, got {group}")
        if activations not in (None, "int8"):
            raise ValueError(f"activations must be None or 'int8', got {activations!r}")
        if activations and self._layout.format not in _INTEGER_PRODUCTS:
            raise ValueError(f"activations='int8' needs integer or mxfp4 weights, got {weights!r}")
        self.weights, self.activations = weights, activations
        self.register_buffer(
            "bias", torch.zeros(shape[0], dtype=torch.float32, device="cpu") if bias else None
        )
        self.register_buffer("_packed", torch.empty(0, dtype=torch.uint8, device="cpu"), False)

    def weight(self) -> ScaledMatrix:
        """A copy of the codes and scales. A method, as in PyTorch's quantized layers."""
        return _unpacked(self._loaded(), self._layout)

    def fit_scales_(self, input_scale: float, output_scale: float) -> None:
        """Readies int8 weights for `forward_static`, if some output's are next to nothing.

        Training leaves such outputs. Their scale is too small to requantize by, or to hold their
        bias in int32, so it is raised. That changes a weight by far less than the output resolves.
        """
        matrix = self.weight()
        if matrix.format != "int8" or matrix.scales is None or matrix.block != (1, None):
            raise ValueError(f"{self} does not have int8 weights with a scale for each output")
        bias = torch.zeros(1) if self.bias is None else self.bias.float().abs()
        scales = matrix.scales.maximum(bias[:, None].clamp(min=output_scale) * 2**-30 / input_scale)
        codes = (matrix.codes * (matrix.scales / scales)).round().to(torch.int8)
        self._assign(dataclasses.replace(matrix, codes=codes, scales=scales), None)

    def extra_repr(self) -> str:
        block = "" if self._layout.block == (1, None) else f", block={self._layout.block}"
        return f"{self.weights}{block}{', activations=int8' if self.activations else ''}"

    def _quantize(
        self,
        weight: Tensor,
        bias: Tensor | None,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> None:
        if not weight.is_meta:
            values = weight.detach().to(
                "cpu", torch.float32 if weight.dtype == torch.float64 else weight.dtype
            )
            matrix = formats.quantize(
                values, self.weights, **_quantizer_options(self.weights, group_size, offsets)
            )
            if (
                self.weights == "float16"
                and matrix.codes.isinf().any()
                and not values.isinf().any()
            ):
                raise ValueError(f"a weight of {float(values.abs().max())} overflows float16")
            self._assign(matrix, bias)

    def _loaded(self) -> Tensor:
        packed: Any = self._buffers["_packed"]
        if not packed.numel():
            raise RuntimeError(f"{self} has no weights yet: load a state_dict into it")
        return packed  # type: ignore[no-any-return]

    def _assign(self, matrix: ScaledMatrix, bias: Tensor | None) -> None:
        if bias is not None and bias.shape != (matrix.shape[0],):
            raise ValueError(f"bias must have shape [{matrix.shape[0]}], got {list(bias.shape)}")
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


class WithInputGradient(torch.autograd.Function):
    """The base of a packed layer's function of `(x, bias, layer, ...)`. It has no forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, ctx.layer = inputs[:3]
        ctx.shape, ctx.dtype = x.shape, x.dtype
        # The layer may be given other weights before the backward pass.
        ctx.layout = ctx.layer._layout
        ctx.save_for_backward(ctx.layer._loaded())

    @staticmethod
    def weight(ctx: Any) -> Tensor:
        """In float32, as the forward pass had it."""
        return _unpacked(ctx.saved_tensors[0], ctx.layout).dequantize()


def _unpacked(packed: Tensor, layout: ScaledMatrix) -> ScaledMatrix:
    matrix = layout._empty_like("cpu")
    ops.unpack_weights_into(packed, *matrix._arguments())
    return matrix


def _kind(name: str, array: Tensor) -> object:
    """Codes keep their dtype. Scales and offsets may be any float, or else any byte, as e8m0."""
    return array.dtype if name == "codes" else array.dtype.itemsize == 1
