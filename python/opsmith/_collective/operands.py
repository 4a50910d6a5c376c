"""Reads matrices and scales, in the forms that torch_npu takes, as opsmith's scaled matrices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith.formats import FractalNZ, ScaledMatrix

DTypeName = torch.dtype | str | None

FLOATS = ("float32", "float16", "bfloat16")
BLOCK, MX_BLOCK = 128, 32
_FOUR_BITS = ("int4", "fp4_e2m1")
_FORMATS = {
    **{name: name for name in (*FLOATS, "int8", "int4", "hifloat8", "e8m0")},
    **dict.fromkeys(("fp8_e4m3", "float8_e4m3fn"), "fp8_e4m3"),
    **dict.fromkeys(("fp8_e5m2", "float8_e5m2"), "fp8_e5m2"),
    **dict.fromkeys(("fp4_e2m1", "float4_e2m1", "float4_e2m1fn_x2"), "fp4_e2m1"),
    **dict.fromkeys(("float8_e8m0", "float8_e8m0fnu"), "e8m0"),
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
    if format != own and (format in FLOATS or tensor.dtype not in (torch.uint8, torch.int8)):
        raise ValueError(f"{name} is {tensor.dtype}, which cannot hold {declared}")
    return format


def check_scale_format(name: str, scales: Tensor | None, declared: DTypeName) -> None:
    if scales is None:
        if declared is not None:
            raise ValueError(f"{name}_dtype does not apply, because there is no {name}")
    elif declared is not None or (scales.dtype.is_floating_point and scales.element_size() == 1):
        format = format_of(name, scales, declared)
        if format != "e8m0" and format not in FLOATS:
            raise ValueError(f"{name} must be floats or e8m0, got {format}")


def activations(x1: Tensor, declared: DTypeName) -> ScaledMatrix:
    """With its leading axes taken together as rows."""
    if x1.dim() == 0:
        raise ValueError("x1 needs at least one axis")
    format = format_of("x1", x1, declared)
    if format in ("int4", "e8m0"):
        raise ValueError(f"x1 must be floats or int8, got {declared or x1.dtype}")
    return ScaledMatrix(as_rows(x1), format)


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def weights(x2: Tensor | FractalNZ, declared: DTypeName, k: int) -> ScaledMatrix:
    """`x2` is `[k, n]`, and the result `[n, k]`."""
    x2 = x2.to_matrix() if isinstance(x2, FractalNZ) else x2
    if x2.dim() != 2:
        raise ValueError(f"x2 must be a matrix, or a formats.FractalNZ; got shape {list(x2.shape)}")
    format = format_of("x2", x2, declared)
    per_element = 2 * x2.element_size() if format in _FOUR_BITS else 1
    along_k = x2.size(0) * per_element == k and (
        k > 0 or per_element == 1 or x2.size(1) != x2.stride(0)
    )
    if not along_k and x2.size(0) != k:
        raise ValueError(f"x1 has K = {k}, but x2 is {format} of shape {list(x2.shape)}")
    if per_element == 1:
        return ScaledMatrix(x2.T, format)
    if along_k:
        return ScaledMatrix(_bytes_of(x2.T), format)
    # Neighbours along n share a byte, and have to be paired along k instead.
    stored = torch.nn.functional.pad(_bytes_of(x2), (0, 0, 0, k % 2))
    even, odd = stored[0::2], stored[1::2]
    pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=2)
    return ScaledMatrix(pairs.flatten(1).T, format, columns=k)


def _bytes_of(matrix: Tensor) -> Tensor:
    flat = matrix.reshape(-1).contiguous().view(torch.uint8)
    return flat.view(matrix.size(0), matrix.size(1) * matrix.element_size())


def require_shape(name: str, tensor: Tensor, *shapes: Sequence[int]) -> None:
    if not any(tuple(shape) == tensor.shape for shape in shapes):
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {allowed}, got {list(tensor.shape)}")


def per_channel(name: str, scales: Tensor, n: int) -> Tensor:
    """`[n]`, from one number or one for each output."""
    require_shape(name, scales, [1], [n], [1, n], [1, 1])
    return scales.reshape(-1).expand(n)


def unpacked(scales: Tensor) -> Tensor:
    """A 64-bit word holds the top 19 bits of a float32, among other fields."""
    if scales.dtype not in (torch.int64, torch.uint64):
        return scales
    return (scales.view(torch.int64).int() & -(1 << 13)).view(torch.float32)


def by_output(name: str, scales: Tensor, outputs: int, groups: int, transposed: bool) -> Tensor:
    """`[outputs, groups]`. A transposed `x2` has its scales stored that way too, and they may come
    as they are stored or, like `x2`, as a transposed view."""
    require_shape(name, scales, [groups, outputs], *[[outputs, groups]] * transposed)
    if transposed and groups == outputs > 1 and scales.is_contiguous():
        raise ValueError(
            f"{name} is square and x2 is transposed, so its axes are ambiguous: "
            "store it with a row per output, as x2 is, and pass its transposed view"
        )
    return scales.T if scales.shape == (groups, outputs) else scales


def mx_scales(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    """`[rows, blocks]`, from blocks in pairs."""
    if scales.element_size() != 1:
        raise ValueError(f"{name} must be e8m0, as the other scale is; got {scales.dtype}")
    pairs = -(-k // (2 * MX_BLOCK))
    codes = scales.view(torch.uint8)
    if codes.shape == (pairs, rows, 2) and codes.stride(0) < codes.stride(1):
        codes = codes.transpose(0, 1)
    if codes.dim() == 4:
        codes = codes.flatten(0, 1)
    require_shape(name, codes, [rows, pairs, 2])
    return codes.flatten(1)[:, : -(-k // MX_BLOCK)]


def block_scales_by_row(scales: Tensor, leading: Sequence[int], k: int) -> Tensor:
    """`[rows, blocks]`, from blocks of 128 x 128, which restart in each batch, or of 1 x 128."""
    *batch, rows = leading or (1,)
    blocks = -(-k // BLOCK)
    require_shape(
        "pertoken_scale", scales, [*batch, -(-rows // BLOCK), blocks], [*batch, rows, blocks]
    )
    if scales.size(-2) != rows:
        scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
    return as_rows(scales)
