"""What the layers with a quantized weight have in common."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from opsmith._number_formats import SIGNED_BYTE_FORMATS
from opsmith._torch_private import any_requires_grad, is_tracing, tangents_are_possible
from opsmith._weights.contents import Contents
from opsmith._weights.layout import Activations, Layout, Order
from opsmith._weights.products import KERNEL_FLOATS, has_codes
from opsmith._weights.tensor import QuantizedWeight, contents_from_bytes


class PackedLayer(nn.Module):
    """`weight` is a `QuantizedWeight`, unless the program has put another tensor in its place."""

    _order: ClassVar[Order]
    weight: Any
    bias: Any

    @property
    def weights(self) -> str:
        """The name of the weights' format."""
        return str(getattr(self.weight, "format", self.weight.dtype)).removeprefix("torch.")

    @property
    def activations(self) -> Activations:
        return getattr(self._parameters.get("weight"), "activations", None)

    def fit_scales_(self, input_scale: float, output_scale: float) -> None:
        """Readies int8 weights for `forward_static`, if some output's are next to nothing.

        Training leaves such outputs. Their scale is too small to requantize by, or to hold their
        bias in int32, so it is raised. That changes a weight by far less than the output resolves.
        """
        matrix = self._codes().scaled_matrix()
        if (
            matrix.format not in SIGNED_BYTE_FORMATS
            or matrix.scales is None
            or matrix.block != (1, None)
        ):
            raise ValueError(f"{self} does not have int8 weights with a scale for each output")
        bias = torch.zeros(1) if self.bias is None else self.bias.detach().float().abs()
        scales = matrix.scales.maximum(bias[:, None].clamp(min=output_scale) * 2**-30 / input_scale)
        codes = (matrix.codes * (matrix.scales / scales)).round().to(torch.int8)
        contents = self.weight._contents
        fitted = dataclasses.replace(matrix, codes=codes, scales=scales)
        contents.become(Contents.packing(fitted, contents.layout))

    def _hold(self, contents: Contents, dtype: torch.dtype, bias: Tensor | None) -> None:
        outputs = contents.layout.matrix_shape[0]
        if bias is not None and bias.shape != (outputs,):
            raise ValueError(f"bias must have shape [{outputs}], got {list(bias.shape)}")
        self.weight = QuantizedWeight._parameter(contents, dtype)
        self.bias = None if bias is None else frozen_copy(bias)

    def _plain_call(self, x: Any, residual: Any) -> tuple[Tensor, Any, Any, bool, bool] | None:
        """If one operator does it all: the packed bytes, their plans, the bias, whether to quantize
        `x`, and whether `x`, and nothing else, needs a gradient.

        Every check here costs a small layer a percent of its time, and spares `direct` its own.
        """
        if is_compiling() or type(x) is not Tensor or has_torch_function_unary(x):
            return None
        parameters: dict[str, Any] = self._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias", self)
        if (
            type(weight) is not QuantizedWeight
            or bias is self
            or x.dtype not in KERNEL_FLOATS
            or x.layout is not torch.strided
            or not (residual is None or type(residual) is Tensor)
            or is_tracing()
            or tangents_are_possible()
        ):
            return None
        if (tracked := is_grad_enabled()) and any_requires_grad(weight, bias, residual):
            return None
        contents = weight._contents
        layout, packed = contents.layout, contents.tensors.get("packed")
        if packed is None or not weight._is_whole or layout.order != self._order:
            return None
        quantize = layout.activations is not None
        return packed, contents.plans, bias, quantize, tracked and x.requires_grad

    def _codes(self) -> Any:
        weight: Any = self._parameters.get("weight")
        if not (isinstance(weight, QuantizedWeight) and weight._has_codes and weight._is_whole):
            raise ValueError(f"this call needs quantized weights, but those of {self} are floats")
        return weight

    def _operand(self) -> Any:
        """What an operator takes for `packed`. A program that is being recorded gets the weight."""
        weight = self._codes()
        return (
            weight
            if is_compiling() or is_tracing()
            else weight._contents.tensors.get("packed", weight)
        )

    def _plans(self) -> Tensor | None:
        """What an operator takes for `plans`. A handle means nothing in a recorded program."""
        return None if is_compiling() or is_tracing() else self._codes()._contents.plans

    def _packed_bytes(self) -> Tensor:
        """For the collectives, whose programs are never saved."""
        weight = self._codes()
        if not is_compiling():
            weight._contents.require_values()
        packed: Tensor = weight.packed
        return packed

    def _format(self) -> str:
        return str(self.weight._contents.layout) if has_codes(self.weight) else self.weights

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_layout" in state:
            self._upgrade_pickle()

    def _upgrade_pickle(self) -> None:
        """Version 0.1.0 kept the codes and their description in the layer, and the bias as a
        buffer."""
        state = vars(self)
        layout = self._released_layout().holding(state.pop("_layout"))
        del state["weights"], self._buffers["_packed"]
        self._non_persistent_buffers_set.discard("_packed")
        layout = layout.with_activations(state.pop("activations"))
        contents, bias = contents_from_bytes(layout, state.pop("_stored", {})), self.bias
        del self._buffers["bias"]
        self.register_parameter("bias", None)
        self._hold(contents, torch.float32 if bias is None else bias.dtype, bias)

    def _released_layout(self) -> Layout:
        raise NotImplementedError


def frozen_copy(bias: Tensor) -> nn.Parameter:
    """On the CPU. A bias on the meta device gives zeros, into which a checkpoint can be loaded."""
    with torch.inference_mode(False):
        copy = torch.zeros(bias.shape, dtype=bias.dtype, device="cpu")
        return nn.Parameter(copy if bias.is_meta else copy.copy_(bias.detach()), False)


def autocast_dtype(otherwise: Any) -> Any:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else otherwise


def differ_in_float_type(x: Any, weight: Tensor) -> bool:
    """A quantized layer takes any floats, unlike a float one. `torch.fx` passes no tensor."""
    return isinstance(x, Tensor) and x.dtype != weight.dtype and x.is_floating_point()
