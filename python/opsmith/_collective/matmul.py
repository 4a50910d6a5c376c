"""A matrix product fused with an all-reduce."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith._collective import dtypes
from opsmith._collective.communicator import Communicator
from opsmith._collective.dtypes import DTypeName
from opsmith._collective.gradients import without_gradient
from opsmith._collective.term import Term
from opsmith._ops.library import direct, ops
from opsmith._weights.products import KERNEL_FLOATS
from opsmith.formats import FractalNZ
from opsmith.nn.quantized_linear import QuantizedLinear

_layer_all_reduce = direct(ops._layer_all_reduce.default)


def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor | FractalNZ | QuantizedLinear,
    communicator: Communicator,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: torch.dtype | None = None,
    x1_dtype: DTypeName = None,
    x2_dtype: DTypeName = None,
    dequant_scale_dtype: DTypeName = None,
    pertoken_scale_dtype: DTypeName = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """The sum over ranks of `x1 @ x2 + bias + x3`, with torch_npu's keywords.

    `bias` and `x3` count once for each rank that passes them, and so does a layer's own bias.
    docs/collective.md gives each mode's formula and shapes. There is no gradient.

    Args:
        x1: `[..., K]`.
        x2: `[K, N]`, so pass `weight.t()`; or a layer, whose weights are packed already.
        comm_mode: Names a transport of Ascend's, and has no effect.
    """
    if not isinstance(communicator, Communicator):
        raise TypeError(
            f"matmul_all_reduce: expected an opsmith.Communicator, got {communicator!r}"
        )
    if (
        isinstance(x2, QuantizedLinear)
        and bias is x3 is antiquant_scale is antiquant_offset is dequant_scale is None
        and comm_quant_scale_1 is comm_quant_scale_2 is None
        and group_sizes is None
        and x1_dtype is x2_dtype is dequant_scale_dtype is pertoken_scale_dtype is None
        and (reduce_op == "sum" and antiquant_group_size == comm_turn == comm_quant_mode == 0)
        and _goes_directly(communicator, x1, pertoken_scale)
    ):
        floats = x1.dtype in KERNEL_FLOATS
        if (floats and pertoken_scale is None) or (x1.dtype == torch.int8 and y_dtype):
            rest = (x2._parameters["bias"], None, pertoken_scale, y_dtype)
            return communicator._together(_sum_directly, communicator, x1, x2, *rest)
    options = {
        "bias": bias,
        "x3": x3,
        "antiquant_scale": antiquant_scale,
        "antiquant_offset": antiquant_offset,
        "dequant_scale": dequant_scale,
        "pertoken_scale": pertoken_scale,
        "comm_quant_scale_1": comm_quant_scale_1,
        "comm_quant_scale_2": comm_quant_scale_2,
    }
    call = _Call(
        x1,
        x2,
        options,
        {
            "antiquant_group_size": antiquant_group_size,
            "group_sizes": group_sizes or (0, 0, 0),
            "comm_quant_mode": comm_quant_mode,
        },
        {
            "x1": x1_dtype,
            "x2": x2_dtype,
            "dequant_scale": dequant_scale_dtype,
            "pertoken_scale": pertoken_scale_dtype,
        },
        y_dtype,
        reduce_op,
        comm_turn,
    )
    return communicator._together(_sum_in_any_mode, call, communicator)


class _Call(NamedTuple):
    """The arguments of `matmul_all_reduce`. The tensors and numbers go to the core as they are."""

    x1: Tensor
    x2: Tensor | FractalNZ | QuantizedLinear
    tensors: dict[str, Any]
    numbers: dict[str, Any]
    declared: dict[str, DTypeName]
    y_dtype: torch.dtype | None
    reduce_op: str
    comm_turn: int


def _sum_in_any_mode(call: _Call, communicator: Communicator) -> Tensor:
    def compute() -> Tensor:
        term, y = _term_and_output(call)
        communicator._sum_products(term, y)
        return y

    try:
        given = {"x1": call.x1, "x2": _tensor_of(call.x2), **call.tensors}
        return without_gradient(compute, _checked_tensors(given))
    except ValueError as error:
        raise ValueError(f"matmul_all_reduce: {error}") from None


def _term_and_output(call: _Call) -> tuple[Term, Tensor]:
    x1, x2, tensors, numbers, declared, y_dtype, reduce_op, comm_turn = call
    if x1 is None or x2 is None:
        raise ValueError("x1 and x2 are needed")
    if x1.dim() == 0:
        raise ValueError("x1 needs at least one axis")
    if reduce_op != "sum" or comm_turn != 0:
        raise ValueError(
            f"reduce_op must be 'sum' and comm_turn 0, got {reduce_op!r} and {comm_turn}"
        )
    for name in ("dequant_scale", "pertoken_scale"):
        dtypes.check_scale_format(name, tensors[name], declared[name])
    x1_format = dtypes.codes_format("x1", x1, declared["x1"])
    if isinstance(x2, QuantizedLinear):
        if declared["x2"] is not None:
            raise ValueError("x2_dtype does not apply, because x2 is a layer with its own format")
        term, n = _term_of_layer(x1, x1_format, x2, x2.bias), x2.out_features
    else:
        x2 = x2.to_matrix() if isinstance(x2, FractalNZ) else x2
        if x2.dim() != 2:
            raise ValueError(
                f"x2 must be a matrix, or a formats.FractalNZ; got shape {list(x2.shape)}"
            )
        x2_format = dtypes.codes_format("x2", x2, declared["x2"])
        term, n = (
            Term(x1, x2, x1_format, x2_format),
            dtypes.outputs_of(x2, x2_format, x1, x1_format),
        )
    y_dtype = y_dtype or dtypes.default_output(x1, x1_format, tensors["dequant_scale"])
    if tensors["x3"] is not None and tensors["x3"].dtype != y_dtype:
        raise ValueError(f"x3 must be {y_dtype}, as the result is; got {tensors['x3'].dtype}")
    if y_dtype not in KERNEL_FLOATS:
        raise ValueError(f"y_dtype must be float32, float16 or bfloat16, got {y_dtype}")
    return term._replace(**tensors, **numbers), x1.new_empty((*x1.shape[:-1], n), dtype=y_dtype)


def _term_of_layer(x: Tensor, format: str, layer: QuantizedLinear, bias: Tensor | None) -> Term:
    quantize = layer.activations is not None
    return Term(x, layer._packed_bytes(), format, layer_bias=bias, quantize_input=quantize)


def sum_layers(
    x: Tensor, layer: QuantizedLinear, communicator: Communicator, residual: Tensor | None
) -> Tensor:
    """The sum over ranks of a layer of floats. Only rank 0 adds its bias and residual."""
    if _goes_directly(communicator, x, residual) and x.dtype in KERNEL_FLOATS:
        added = (layer._parameters["bias"], residual) if communicator.rank == 0 else (None, None)
        return _sum_directly(communicator, x, layer, *added, None, None)
    return _sum_layers_in_python(x, layer, communicator, residual)


def _sum_layers_in_python(
    x: Tensor, layer: QuantizedLinear, communicator: Communicator, residual: Tensor | None
) -> Tensor:
    def compute() -> Tensor:
        if x.dtype not in KERNEL_FLOATS or x.dim() == 0:
            raise ValueError(
                f"x must be float32, float16 or bfloat16 rows, got {x.dtype} {list(x.shape)}"
            )
        y = x.new_empty((*x.shape[:-1], layer.out_features))
        if residual is not None and residual.shape != y.shape:
            raise ValueError(
                f"residual must have shape {list(y.shape)}, got {list(residual.shape)}"
            )
        bias, added = (layer.bias, residual) if communicator.rank == 0 else (None, None)
        term = _term_of_layer(x, dtypes.format_of("x", x, None), layer, bias)
        communicator._sum_products(term._replace(x3=added), y)
        return y

    return without_gradient(compute, _checked_tensors({"x": x, "residual": residual}))


def _goes_directly(communicator: Communicator, x: object, other: object) -> bool:
    """Whether nothing about two tensors, of which the second is optional, needs Python."""
    return (
        communicator._across is None
        and (type(x) is Tensor and x.is_cpu and not (x.requires_grad or x.is_sparse))
        and (other is None or _goes_directly(communicator, other, None))
    )


def _sum_directly(
    communicator: Communicator,
    x: Tensor,
    layer: QuantizedLinear,
    bias: Tensor | None,
    residual: Tensor | None,
    row_scales: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    quantize = layer.activations is not None and x.dtype != torch.int8
    weights = (layer._packed_bytes(), layer.out_features, quantize)
    y: Tensor = _layer_all_reduce(
        communicator._handle, x, *weights, bias, residual, row_scales, dtype
    )
    return y


def _tensor_of(x2: Tensor | FractalNZ | QuantizedLinear) -> Tensor | None:
    if isinstance(x2, QuantizedLinear):
        return None
    return x2.storage if isinstance(x2, FractalNZ) else x2


def _checked_tensors(given: dict[str, Tensor | None]) -> list[Tensor]:
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided):
            others = ", a formats.FractalNZ or an nn.QuantizedLinear" if name == "x2" else ""
            raise ValueError(f"{name} must be a dense CPU tensor{others}")
    return list(tensors.values())
