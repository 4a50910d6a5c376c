"""The operations that run on a quantized weight's codes.

Each gives None for operands that the kernels do not take, and the caller then dequantizes. None of
them records a gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith import _torch_private as private
from opsmith._ops import portable
from opsmith._ops.library import direct, ops
from opsmith._weights.contents import Contents
from opsmith._weights.layout import Layout
from opsmith._weights.tensor import Geometry, QuantizedWeight

KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def on_contents(operator: private.Operator) -> Callable[..., Any]:
    """`operator`, with a weight's `Contents` in place of its packed bytes."""
    position, on_packed = portable.position_of_packed(operator), direct(operator)

    def call(*arguments: Any) -> Any:
        before, contents, after = (
            arguments[:position],
            arguments[position],
            arguments[position + 1 :],
        )
        if (packed := contents.tensors.get("packed")) is not None and not private.is_tracing():
            return on_packed(*before, packed, *after)
        with private.untraced():
            arrays, layout = contents.portable(), contents.layout
        sizes = [layout.matrix_shape[1], *(size or 0 for size in layout.block), layout.zero_point]
        described = (arrays["codes"], arrays.get("scales"), arrays.get("offsets"), layout.format)
        return portable.TWINS[operator](*before, *described, sizes, *after)

    return call


_linear, _linear_sliced = on_contents(ops.linear.default), on_contents(ops.linear_sliced.default)
_gather, _convolve = on_contents(ops.gather_weights.default), on_contents(ops.convolve.default)


def has_codes(weight: Any) -> bool:
    return type(weight) is QuantizedWeight and weight._has_codes


def _takes(*operands: Any) -> bool:
    """Whether each is absent, or is plain floats on the CPU."""
    return all(
        x is None
        or (
            isinstance(x, Tensor)
            and type(x) is not QuantizedWeight
            and x.dtype in KERNEL_FLOATS
            and x.is_cpu
            and x.layout == torch.strided
            and not x.is_nested
        )
        for x in operands
    )


@functools.lru_cache(4096)
def _first_row(shape: tuple[int, ...], order: str, view: Geometry) -> int | None:
    """If a view [..., outputs, inputs] is consecutive rows of the matrix, the first of them."""
    if order not in ("rows", "columns") or len(view.size) not in (2, 3) or 0 in view.size:
        return None
    outputs, inputs = shape[-2:] if order == "rows" else (shape[-1], shape[-2])
    *stack, count, width = view.size
    if order == "rows":
        first, rest = divmod(view.offset, inputs)
        strides, fits = (count * inputs, inputs, 1), rest == 0
    else:
        matrix, output = divmod(view.offset, inputs * outputs)
        first, strides = matrix * outputs + output, (inputs * outputs, 1, outputs)
        fits = output + count <= outputs and (count == outputs or not stack)
    axes = zip(view.size, view.stride, strides[-len(view.size) :], strict=True)
    in_order = all(size == 1 or given == wanted for size, given, wanted in axes)
    return first if fits and in_order and width == inputs else None


def first_row(weight: Any, view: Geometry) -> int | None:
    layout = weight._contents.layout
    return _first_row(layout.shape, layout.order, view) if weight._has_codes else None


def linear(x: Any, weight: Any, view: Geometry, bias: Any = None) -> Tensor | None:
    """`x @ view.T + bias`, for a matrix that is a view of the weight."""
    first = first_row(weight, view) if len(view.size) == 2 else None
    if first is None or not _takes(x, bias) or x.dim() == 0:
        return None
    contents, count = weight._contents, view.size[0]
    fused = bias if bias is not None and bias.dim() == 1 and bias.size(0) == count else None
    arguments = (x, contents, count, fused, contents.layout.activations is not None)
    whole = count == contents.layout.matrix_shape[0]
    out: Tensor = _linear(*arguments) if whole else _linear_sliced(*arguments, first)
    return out if fused is bias else out + bias


def linear_by_groups(x: Any, weight: Any, stack: Geometry, ends: Tensor) -> Tensor | None:
    """`x[:ends[0]] @ stack[0].T`, then `x[ends[0]:ends[1]] @ stack[1].T`, and so on."""
    first = first_row(weight, stack) if len(stack.size) == 3 else None
    if first is None or not _takes(x) or x.dim() != 2 or ends.shape != stack.size[:1]:
        return None
    quantize = weight._contents.layout.activations is not None
    out: Tensor = _linear_sliced(x, weight._contents, stack.size[1], None, quantize, first, ends)
    return out


def _rows(contents: Contents, rows: Tensor, dtype: torch.dtype) -> Tensor:
    columns = contents.layout.matrix_shape[1]
    if dtype not in KERNEL_FLOATS:
        return _rows(contents, rows, torch.float32).to(dtype)
    values: Tensor = _gather(contents, rows, columns, dtype)
    return values


def embedding(weight: Any, indices: Tensor) -> Tensor | None:
    """`weight[indices]`, for indices that are not negative."""
    if type(weight) is not QuantizedWeight or indices.dtype not in (torch.int32, torch.int64):
        return None
    view, contents = weight._geometry, weight._contents
    if not (weight._is_whole and first_row(weight, view) == 0 and indices.is_cpu):
        return None
    if len(view.size) == 3:
        indices = indices[..., None] * view.size[1] + torch.arange(view.size[1], device="cpu")
    return _rows(contents, indices.reshape(-1), weight.dtype).view(*indices.shape, view.size[-1])


def _pair(given: Any) -> tuple[int, int]:
    return (given, given) if isinstance(given, int) else (given[0], given[-1])


def window_of(size: Any, stride: Any, dilation: Any, padding: Any) -> tuple[int, ...]:
    """As the operators take it. Each is one number or a pair; `padding` also "valid" or "same"."""
    if type(size) is type(stride) is type(dilation) is type(padding) is tuple:
        window: tuple[int, ...] = size + stride + dilation + padding + padding
        if len(window) == 10:
            return window
    size, stride, dilation = _pair(size), _pair(stride), _pair(dilation)
    if not isinstance(padding, str):
        return (*size, *stride, *dilation, *_pair(padding) * 2)
    if padding != "valid" and (padding != "same" or stride != (1, 1)):
        raise ValueError(f"padding may be 'valid', or 'same' at stride 1, got {padding!r}")
    total = [
        (taps - 1) * gap * (padding == "same") for taps, gap in zip(size, dilation, strict=True)
    ]
    return (*size, *stride, *dilation, *(n // 2 for n in total), *(n - n // 2 for n in total))


def holds_filters(layout: Layout, transposed: bool, groups: int) -> bool:
    if transposed:
        return layout.order == "transposed_filters" and layout.groups == groups
    return layout.order == "filters"


def convolve(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    output_padding: Sequence[int] | None,
    groups: int,
) -> Tensor | None:
    """It is transposed if it has `output_padding`."""
    if not (has_codes(weight) and weight._is_whole and _takes(x, bias) and x.dim() == 4):
        return None
    layout = weight._contents.layout
    if not holds_filters(layout, output_padding is not None, groups):
        return None
    window = window_of(layout.shape[2:], stride, dilation, padding)
    more = None if output_padding is None else _pair(output_padding)
    shape = (layout.matrix_shape[0], window, groups, more)
    out: Tensor = _convolve(x, weight._contents, bias, *shape, layout.activations is not None)
    return out


def dequantized(weight: QuantizedWeight) -> Tensor:
    """A plain tensor. Only the rows that the view covers are decoded."""
    contents, (size, stride, offset) = weight._contents, weight._geometry
    if not weight._has_codes:
        return contents.tensors["floats"].as_strided(size, stride, offset)
    layout = contents.layout
    rows, columns = layout.matrix_shape
    # The smallest part that is consecutive both in the matrix and in the float weight.
    part = {"rows": 1, "columns": layout.shape[-1]}.get(layout.order, rows)
    span = sum((n - 1) * step for n, step in zip(size, stride, strict=True)) + 1
    if 0 in size:
        return torch.empty(size, dtype=weight.dtype, device="cpu")
    first, last = offset // (part * columns), math.ceil((offset + span) / (part * columns))
    values = _rows(contents, torch.arange(first * part, last * part, device="cpu"), weight.dtype)
    if layout.order == "columns":
        values = values.view(-1, part, columns).mT.contiguous()
    elif layout.order != "rows":
        values = layout.filters_of(values)
    return values.as_strided(size, stride, offset - first * part * columns)
