"""A matrix product fused with an all-reduce."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith._collective import modes, operands
from opsmith._collective.communicator import Communicator
from opsmith._collective.gradients import without_gradient
from opsmith._collective.operands import DTypeName
from opsmith._collective.term import Term
from opsmith._ops.library import direct, ops
from opsmith._weights.products import KERNEL_FLOATS
from opsmith.formats import FractalNZ, ScaledMatrix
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
    call = _Call(
        x1,
        x2,
        bias,
        x3,
        modes.Scales(
            antiquant_scale,
            antiquant_offset,
            antiquant_group_size,
            dequant_scale,
            pertoken_scale,
            group_sizes,
        ),
        (comm_quant_mode, comm_quant_scale_1, comm_quant_scale_2),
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
    """The arguments of `matmul_all_reduce`."""

    x1: Tensor
    x2: Tensor | FractalNZ | QuantizedLinear
    bias: Tensor | None
    x3: Tensor | None
    scales: modes.Scales
    compression: tuple[int, Tensor | None, Tensor | None]
    declared: dict[str, DTypeName]
    y_dtype: torch.dtype | None
    reduce_op: str
    comm_turn: int


def _sum_in_any_mode(call: _Call, communicator: Communicator) -> Tensor:
    def compute() -> Tensor:
        term, y = _term_and_output(call)
        communicator._sum_products(term, operands.as_rows(y))
        return y

    given = {
        "x1": call.x1,
        "x2": _tensor_of(call.x2),
        "bias": call.bias,
        "x3": call.x3,
        "antiquant_scale": call.scales.antiquant_scale,
        "antiquant_offset": call.scales.antiquant_offset,
        "dequant_scale": call.scales.dequant_scale,
        "pertoken_scale": call.scales.pertoken_scale,
        "comm_quant_scale_1": call.compression[1],
        "comm_quant_scale_2": call.compression[2],
    }
    try:
        return without_gradient(compute, _checked_tensors(given))
    except ValueError as error:
        raise ValueError(f"matmul_all_reduce: {error}") from None


def _term_and_output(call: _Call) -> tuple[Term, Tensor]:
    x1, x2, bias, x3, scales, compression, declared, y_dtype, reduce_op, comm_turn = call
    if x1 is None or x2 is None:
        raise ValueError("x1 and x2 are needed")
    if reduce_op != "sum" or comm_turn != 0:
        raise ValueError(
            f"reduce_op must be 'sum' and comm_turn 0, got {reduce_op!r} and {comm_turn}"
        )
    operands.check_scale_format("dequant_scale", scales.dequant_scale, declared["dequant_scale"])
    operands.check_scale_format("pertoken_scale", scales.pertoken_scale, declared["pertoken_scale"])
    x = operands.activations(x1, declared["x1"])
    weights: modes.Weights
    if not isinstance(x2, QuantizedLinear):
        weights = operands.weights(x2, declared["x2"], x.shape[1])
    elif declared["x2"] is None:
        weights = x2
    else:
        raise ValueError("x2_dtype does not apply, because x2 is a layer, which knows its format")
    n = modes.outputs_of(weights)
    if bias is not None:
        operands.require_shape("bias", bias, [n])
    term = modes.term_of(x, x1.shape[:-1], weights, bias, scales)
    if isinstance(x2, QuantizedLinear) and x2.bias is not None:
        if bias is not None:
            raise ValueError("x2 has a bias of its own, and another is given")
        term = term._replace(bias=x2.bias)
    y = x1.new_empty((*x1.shape[:-1], n), dtype=y_dtype or _default_dtype(x, scales.dequant_scale))
    if x3 is not None and x3.dtype != y.dtype:
        raise ValueError(f"x3 must be {y.dtype}, as the result is; got {x3.dtype}")
    if y.dtype not in KERNEL_FLOATS:
        raise ValueError(f"y_dtype must be float32, float16 or bfloat16, got {y.dtype}")
    return term._replace(
        residual=_residual_rows("x3", x3, y),
        compression=modes.compression_of(term, n, *compression),
    ), y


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
        added = (layer.bias, _residual_rows("residual", residual, y))
        term = Term(
            operands.activations(x, None),
            layer._packed_bytes(),
            layer.activations is not None,
            *(added if communicator.rank == 0 else (None, None)),
        )
        communicator._sum_products(term, operands.as_rows(y))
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
            raise ValueError(f"{name} must be a dense CPU tensor")
    return list(tensors.values())


def _default_dtype(x: ScaledMatrix, dequant_scale: Tensor | None) -> torch.dtype:
    if x.format in operands.FLOATS:
        return x.codes.dtype
    if x.format != "int8":
        raise ValueError(f"x1 is {x.format}, so y_dtype is needed")
    narrow = dequant_scale is not None and dequant_scale.dtype == torch.bfloat16
    return torch.bfloat16 if narrow else torch.float16


def _residual_rows(name: str, residual: Tensor | None, y: Tensor) -> Tensor | None:
    if residual is None:
        return None
    operands.require_shape(name, residual, y.shape)
    return operands.as_rows(residual)
