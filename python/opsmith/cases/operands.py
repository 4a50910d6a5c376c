"""Whether opsmith can compute a product that a case describes, and what its output then is."""

import math
from collections.abc import Mapping, Sequence

from opsmith.cases.case import Case, SkippedError, Spec, consistent

FLOATS = ("float", "float16", "bf16")
_EIGHT_BITS = ("int8", "float8_e4m3fn", "float8_e5m2", "hifloat8")
_OUT_DTYPES = {0: "float", 1: "float16", 27: "bf16"}
_TILED_FORMATS = ("fractal_nz", "fractal_z", "fractal_z_3d", "nc1hwc0", "nc1hwc0_c04", "ndc1hwc0")


def has_codes(spec: Spec) -> bool:
    return spec.dtype in _EIGHT_BITS


def is_in_tiles(weight: Spec) -> bool:
    """With fewer axes, the shape of a fractal_nz tensor is that of its matrices."""
    return weight.format == "fractal_nz" and len(weight.shape) == 4


def matrices_of(weight: Spec) -> tuple[int, int, int]:
    """How many there are, and their rows and columns."""
    if is_in_tiles(weight):
        count, strips, rows, width = weight.shape
        return count, rows, strips * width
    return math.prod(weight.shape[:-2]), weight.shape[-2], weight.shape[-1]


def is_tiled_rightly(weight: Spec) -> bool:
    width = 32 if has_codes(weight) else 8 if weight.dtype == "float" else 16
    return not is_in_tiles(weight) or (weight.shape[2] % 16 == 0 and weight.shape[3] == width)


def by_role(case: Case, roles: Sequence[str]) -> dict[str, Spec]:
    """An empty tensor stands for an absent one, except for x and the weight."""
    consistent(
        len(case.inputs) == len(roles),
        f"its parameters call for {len(roles)} inputs ({', '.join(roles)})",
    )
    inputs = {
        role: spec
        for role, spec in zip(roles, case.inputs, strict=True)
        if spec.bytes or role in ("x", "weight")
    }
    _check_types(inputs)
    return inputs


def _check_types(inputs: Mapping[str, Spec]) -> None:
    x, weight = inputs["x"], inputs["weight"]
    if x.dtype in FLOATS:
        paired = weight.dtype in FLOATS or has_codes(weight)
    else:
        fp8 = x.dtype.startswith("float8") and weight.dtype.startswith("float8")
        paired = fp8 or (has_codes(x) and x.dtype == weight.dtype)
    if not paired:
        raise SkippedError(f"this command has no product of {x.dtype} and {weight.dtype}")
    allowed = {
        "bias": (*FLOATS, "int32"),
        "offset": FLOATS if weight.dtype == "int8" else (),
        "scale": (*FLOATS, "int64", "uint64") if has_codes(weight) else (),
        "token_scale": FLOATS if has_codes(x) else (),
        "residual": FLOATS,
    }
    for role, spec in inputs.items():
        if spec.dtype not in allowed.get(role, [spec.dtype]):
            raise SkippedError(
                f"a product of {x.dtype} and {weight.dtype} takes no {spec.dtype} {role}"
            )
        tiled = spec.format in _TILED_FORMATS and len(spec.shape) > 3
        if tiled and not (role == "weight" and is_in_tiles(spec)):
            raise SkippedError(f"this command does not read the {role} as {spec.format}")


def shape_of_product(
    inputs: Mapping[str, Spec],
    transpose_weight: bool,
    transpose_x: bool = False,
    middle_batch: bool = False,
    group_size: int = 0,
) -> tuple[int, ...]:
    """On one rank. Batches, scales and what is added are broadcast wherever they can be."""
    x, weight = inputs["x"].shape, inputs["weight"]
    least_axes = 3 if middle_batch else 2 if transpose_x else 1
    consistent(len(x) >= least_axes and len(weight.shape) >= 2, "x or the weight has too few axes")
    consistent(is_tiled_rightly(weight), "the weight has partial tiles")
    count, k, n = matrices_of(weight)
    k, n = (n, k) if transpose_weight else (k, n)
    x = (*x[:-2], x[-1], x[-2]) if transpose_x else x
    consistent(x[-1] == k, f"x has K = {x[-1]}, and the weight {k}")
    if count == 0:
        raise SkippedError("it has no matrix to multiply")
    leading, batch = x[:-1], x[1] if middle_batch else math.prod(x[:-2])
    if batch == 1 and count > 1 and not middle_batch:
        leading = (count, *x[-2:-1])
    else:
        consistent(count in (1, batch), f"x has {batch} matrices, and the weight {count}")
    for role, spec in list(inputs.items())[2:]:
        rows, width = math.prod(spec.shape[:-1]), math.prod(spec.shape[-1:])
        if role == "token_scale":
            fits = rows * width in (1, math.prod(leading), *leading[-1:])
        elif role == "residual":
            fits = width == n and rows in (1, math.prod(leading), *leading[-1:])
        elif group_size and role != "bias":
            fits = width in (1, n) and rows == -(-k // group_size)
        else:
            fits = width in (1, n) and rows in (1, count)
        consistent(fits, f"a {role} of shape {list(spec.shape)} does not fit {[*leading, n]}")
    return (*leading, n)


def output_of(case: Case, shape: tuple[int, ...], default_dtype: str) -> Spec:
    """The dtype is the one that the parameters ask for, or else the one that the row gives."""
    code = case.parameter("outDataType", -1)
    if code != -1 and code not in _OUT_DTYPES:
        raise SkippedError(f"this command has no product with outDataType {code}")
    dtype = _OUT_DTYPES.get(code, default_dtype)
    if case.outputs:
        given = case.outputs[0]
        consistent(code == -1 or given.dtype == dtype, f"outDataType makes the output {dtype}")
        consistent(given.shape == shape, f"the output has shape {list(shape)}")
        dtype = given.dtype
    if dtype not in FLOATS:
        raise SkippedError(f"this command gives a product as floats, and not as {dtype}")
    return Spec(dtype, "nd", shape)
