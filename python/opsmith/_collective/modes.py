"""Which product the arguments of `matmul_all_reduce` describe."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith._collective import operands
from opsmith._collective.operands import BLOCK, FLOATS, MX_BLOCK
from opsmith._collective.term import Term
from opsmith._ops.library import ops
from opsmith.formats import ScaledMatrix
from opsmith.nn.quantized_linear import QuantizedLinear

Weights = ScaledMatrix | QuantizedLinear

_FP8 = ("fp8_e4m3", "fp8_e5m2")


class Scales(NamedTuple):
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None
    antiquant_group_size: int
    dequant_scale: Tensor | None
    pertoken_scale: Tensor | None
    group_sizes: Sequence[int] | None

    def refuse(self, reason: str, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if isinstance(value, Tensor) or value:
                raise ValueError(f"{name} does not apply, because {reason}")

    def check_group_sizes(self, *allowed: Sequence[int]) -> None:
        given = self.group_sizes or (0, 0, 0)
        if len(given) != 3 or not any(
            all(size in (0, known) for size, known in zip(given, sizes, strict=True))
            for sizes in allowed
        ):
            raise ValueError(
                f"with these scales group_sizes is {list(allowed[0])}, got {list(given)}"
            )

    @property
    def form(self) -> str:
        """How `dequant_scale` and `pertoken_scale` are laid out."""
        if any(
            s is not None and s.element_size() == 1
            for s in (self.dequant_scale, self.pertoken_scale)
        ):
            return "mx"
        return (
            "block"
            if self.pertoken_scale is not None and self.pertoken_scale.dim() > 1
            else "token"
        )


def term_of(
    x: ScaledMatrix, leading: Sequence[int], weights: Weights, bias: Tensor | None, scales: Scales
) -> Term:
    if isinstance(weights, QuantizedLinear):
        scales.refuse(
            "x2 has its own", "antiquant_scale", "antiquant_offset", "antiquant_group_size"
        )
    if x.format in FLOATS:
        scales.refuse(f"x1 is {x.format}", "dequant_scale", "pertoken_scale")
        scales.check_group_sizes((0, 0, 0))
        return _of_floats(x, weights, bias, scales)
    scales.refuse(
        f"x1 is {x.format}", "antiquant_scale", "antiquant_offset", "antiquant_group_size"
    )
    if isinstance(weights, ScaledMatrix):
        if weights.format != x.format and not (x.format in _FP8 and weights.format in _FP8):
            raise ValueError(f"x1 is {x.format}, which does not pair with x2 of {weights.format}")
        if scales.dequant_scale is None:
            raise ValueError(f"x1 and x2 are {x.format}, so dequant_scale is needed")
    if scales.form == "token" and x.format != "fp4_e2m1":
        return _with_outer_scales(x, weights, bias, scales)
    return _with_blocks(x, leading, weights, bias, scales)


def _packed(weights: Weights) -> Tensor:
    if isinstance(weights, QuantizedLinear):
        return weights._packed_bytes()
    packed: Tensor = ops.pack_weights(*weights._arguments())
    return packed


def outputs_of(weights: Weights) -> int:
    return weights.out_features if isinstance(weights, QuantizedLinear) else weights.shape[0]


def _is_transposed(weights: ScaledMatrix) -> bool:
    """Whether the caller stores a row per output."""
    return weights.codes.stride(1) == 1


def _of_floats(x: ScaledMatrix, weights: Weights, bias: Tensor | None, scales: Scales) -> Term:
    if isinstance(weights, QuantizedLinear):
        return Term(x, _packed(weights), weights.activations is not None, bias)
    if weights.format in FLOATS:
        if weights.format != x.format:
            raise ValueError(f"x1 is {x.format}, but x2 is {weights.format}")
        scales.refuse("x2 is floats", "antiquant_scale", "antiquant_offset", "antiquant_group_size")
        return Term(x, weights.codes, bias=bias)
    if scales.antiquant_scale is None:
        raise ValueError(f"x2 is {weights.format}, so antiquant_scale is needed")
    if "int" not in weights.format:
        scales.refuse(f"x2 is {weights.format}", "antiquant_offset")
    (n, k), group = weights.shape, scales.antiquant_group_size
    if group < 0 or group % 8:
        raise ValueError(f"antiquant_group_size must be 0 or a multiple of 8, got {group}")
    if k == 0:
        return Term(x, x.codes.new_empty((n, 0)), bias=bias)

    def arranged(name: str, array: Tensor) -> Tensor:
        if group:
            return operands.by_output(name, array, n, -(-k // group), _is_transposed(weights))
        return operands.per_channel(name, array, n)[:, None]

    scale, offset = scales.antiquant_scale, scales.antiquant_offset
    if offset is not None:
        operands.require_shape("antiquant_offset", offset, scale.shape)
    scaled = dataclasses.replace(
        weights,
        scales=arranged("antiquant_scale", scale),
        offsets=None if offset is None else arranged("antiquant_offset", offset),
        block=(1, group or None),
    )
    return Term(x, _packed(scaled), bias=bias)


def _with_outer_scales(
    x: ScaledMatrix, weights: Weights, bias: Tensor | None, scales: Scales
) -> Term:
    scales.check_group_sizes((0, 0, 0))
    columns, rows = scales.dequant_scale, scales.pertoken_scale
    if columns is not None:
        columns = operands.per_channel(
            "dequant_scale", operands.unpacked(columns), outputs_of(weights)
        )
    if rows is not None:
        operands.require_shape("pertoken_scale", rows, [x.shape[0]])
    if x.format != "int8":
        return Term(x, _packed(weights), inner_bias=bias, row_scales=rows, column_scales=columns)
    if bias is not None and bias.dtype != torch.int32:
        raise ValueError(f"x1 is int8, so bias must be int32, got {bias.dtype}")
    if isinstance(weights, QuantizedLinear):
        return Term(x, _packed(weights), bias=bias, row_scales=rows, column_scales=columns)
    x = ScaledMatrix(x.codes.view(torch.int8), "int8")
    return Term(
        x, weights.codes.view(torch.int8), bias=bias, row_scales=rows, column_scales=columns
    )


def _with_blocks(
    x: ScaledMatrix, leading: Sequence[int], weights: Weights, bias: Tensor | None, scales: Scales
) -> Term:
    (m, k), n = x.shape, outputs_of(weights)
    of_x, of_weights = scales.pertoken_scale, scales.dequant_scale
    if of_x is None or x.format == "int8":
        raise ValueError("scales by block need x1 in 8-bit or 4-bit floats, and pertoken_scale")
    mx = scales.form == "mx" or x.format == "fp4_e2m1"
    if mx:
        scales.check_group_sizes((1, 1, MX_BLOCK))
        of_x = operands.mx_scales("pertoken_scale", of_x, m, k)
    else:
        scales.check_group_sizes((BLOCK, BLOCK, BLOCK), (1, BLOCK, BLOCK))
        if bias is not None:
            raise ValueError(f"bias does not apply with scales in blocks of {BLOCK}")
        of_x = operands.block_scales_by_row(of_x, leading, k)
    if isinstance(weights, QuantizedLinear) or of_weights is None:
        scales.refuse("x2 has its own", "dequant_scale")
    elif mx:
        of_weights = operands.mx_scales("dequant_scale", of_weights, n, k)
        weights = dataclasses.replace(weights, scales=of_weights, block=(1, MX_BLOCK))
    else:
        blocks = (-(-n // BLOCK), -(-k // BLOCK))
        of_weights = operands.by_output(
            "dequant_scale", of_weights, *blocks, _is_transposed(weights)
        )
        weights = dataclasses.replace(weights, scales=of_weights, block=(BLOCK, BLOCK))
    x = dataclasses.replace(x, scales=of_x, block=(1, MX_BLOCK if mx else BLOCK))
    return Term(x, _packed(weights), bias=bias)


def compression_of(
    term: Term, n: int, mode: int, first: Tensor | None, second: Tensor | None
) -> tuple[str, Tensor | None, Tensor | None]:
    if mode not in (0, 1):
        raise ValueError(f"comm_quant_mode must be 0 or 1, got {mode}")
    if first is None and second is None:
        if mode == 1 and (term.x.format not in _FP8 or term.row_scales is None):
            raise ValueError("comm_quant_mode=1 needs x1 in e4m3fn or e5m2, with a scale per token")
        return term.x.format if mode == 1 else "float32", None, None
    if first is None or second is None or term.x.format != "int8" or mode == 1:
        raise ValueError(
            "comm_quant_scale_1 and comm_quant_scale_2 go together, "
            "with int8 x1 and comm_quant_mode=0"
        )
    operands.require_shape("comm_quant_scale_1", first, [n], [1, n])
    operands.require_shape("comm_quant_scale_2", second, first.shape)
    return "int8", first.reshape(n), second.reshape(n)
