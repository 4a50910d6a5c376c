"""The number formats that torch_npu's dtypes and their names stand for."""

import torch
from torch import Tensor

from opsmith._number_formats import FLOAT_FORMATS, FORMATS

DTypeName = torch.dtype | str | None

_SIGNED = [format for format in FORMATS.values() if format.lowest < 0 or format.kind == "floating"]
_FORMATS = {
    **{format.name: format.name for format in _SIGNED},
    # torch_npu leaves the suffix off PyTorch's name for a pair of 4-bit floats.
    **{
        spelling.removeprefix("torch."): format.name
        for format in _SIGNED
        if format.own_dtype
        for spelling in (str(format.own_dtype), str(format.own_dtype).removesuffix("fn_x2"))
    },
    **dict.fromkeys(("e8m0", "float8_e8m0", "float8_e8m0fnu"), "e8m0"),
    "int32": "int4",
}


def format_of(name: str, tensor: Tensor, declared: DTypeName) -> str:
    """Bytes may be declared to hold a format that PyTorch has no dtype for."""
    own = _FORMATS.get(str(tensor.dtype).removeprefix("torch."))
    if own is None and tensor.dtype != torch.uint8:
        raise ValueError(
            f"{name} cannot be {tensor.dtype}; the formats are {sorted({*_FORMATS.values()})}"
        )
    if declared is None:
        if own is None:
            raise ValueError(
                f"{name} is {tensor.dtype}, which needs {name}_dtype to give its format"
            )
        return own
    format = _FORMATS.get(str(declared).removeprefix("torch."))
    if format is None:
        raise ValueError(f"{name}_dtype must be one of {list(_FORMATS)}, got {declared!r}")
    if format != own and (format in FLOAT_FORMATS or tensor.dtype not in (torch.uint8, torch.int8)):
        raise ValueError(f"{name} is {tensor.dtype}, which cannot hold {declared}")
    return format


def codes_format(name: str, tensor: Tensor, declared: DTypeName) -> str:
    format = format_of(name, tensor, declared)
    if format not in FORMATS:
        raise ValueError(f"{name} cannot be {format}, which is only for scales")
    return format


def check_scale_format(name: str, scales: Tensor | None, declared: DTypeName) -> None:
    if scales is None:
        if declared is not None:
            raise ValueError(f"{name}_dtype does not apply, because there is no {name}")
    elif declared is not None or (scales.dtype.is_floating_point and scales.element_size() == 1):
        format = format_of(name, scales, declared)
        if format != "e8m0" and format not in FLOAT_FORMATS:
            raise ValueError(f"{name} must be floats or e8m0, got {format}")


def outputs_of(x2: Tensor, x2_format: str, x1: Tensor, x1_format: str) -> int:
    """N, for an `x2` whose elements may hold several codes, along either of its axes."""
    k = x1.size(-1) * _codes_per_element(x1, x1_format)
    codes = _codes_per_element(x2, x2_format)
    along_k = x2.size(0) * codes == k and (k > 0 or x2.size(1) != x2.stride(0))
    return x2.size(1) * (1 if along_k else codes)


def _codes_per_element(tensor: Tensor, format: str) -> int:
    return 8 * tensor.element_size() // FORMATS[format].bits


def default_output(x1: Tensor, x1_format: str, dequant_scale: Tensor | None) -> torch.dtype:
    if x1_format in FLOAT_FORMATS:
        return x1.dtype
    if x1_format != "int8":
        raise ValueError(f"x1 is {x1_format}, so y_dtype is needed")
    narrow = dequant_scale is not None and dequant_scale.dtype == torch.bfloat16
    return torch.bfloat16 if narrow else torch.float16
