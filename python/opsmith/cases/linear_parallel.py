"""LinearParallelOperation: ATB's rules, and the product that a case describes."""

import contextlib
import math
from collections.abc import Callable, Mapping

from opsmith.cases import operands
from opsmith.cases.case import Case, MismatchError, SkippedError, Spec, consistent, require
from opsmith.cases.linear import OUT_DTYPES, check_output, has_types
from opsmith.cases.operands import is_tiled_rightly, matrices_of
from opsmith.cases.product import Exchange, Product

_ALL_REDUCE, _REDUCE_SCATTER, _ALL_GATHER, _ALONE = range(4)
_EXCHANGES: dict[int, Exchange] = {
    _ALL_REDUCE: "all_reduce",
    _REDUCE_SCATTER: "reduce_scatter",
    _ALL_GATHER: "all_gather",
    _ALONE: "all_reduce",
}
_PER_TENSOR, _PER_CHANNEL, _PER_GROUP, _PER_TOKEN = range(4)


def prepare(case: Case) -> Callable[[], None]:
    # ATB's other backends ignore the type and the quantization, so for them that reading is first.
    if case.parameter("backend", "hccl") not in ("lcoc", "mc2"):
        with contextlib.suppress(MismatchError):
            return _product(case, _ALL_REDUCE, -1).execute
    return _product(case, case.parameter("type", 0), case.parameter("quantType", -1)).execute


def _product(case: Case, kind: int, quantization: int) -> Product:
    if kind not in _EXCHANGES:
        raise SkippedError(f"type {kind} is not one that this command runs")
    ranks = 1 if kind == _ALONE else case.parameter("rankSize", 0)
    consistent(ranks > 0, "rankSize is not positive")
    inputs = operands.by_role(case, _roles(case, quantization))
    transposed, group = case.parameter("transWeight", True), 0
    if quantization == _PER_GROUP:
        group = case.parameter("quantGroupSize", 0)
        consistent(group > 0, "the groups are empty")
        if operands.has_codes(inputs["x"]):
            raise SkippedError("scales by group need x in floats")
    shape = operands.shape_of_product(inputs, transposed, group_size=group)
    if kind in (_REDUCE_SCATTER, _ALL_GATHER):
        consistent(
            len(shape) > 1 and matrices_of(inputs["weight"])[0] == 1,
            "it has one weight, and rows of x",
        )
        consistent(kind == _ALL_GATHER or shape[0] % ranks == 0, "the rows do not divide")
        shape = (shape[0] * ranks if kind == _ALL_GATHER else shape[0] // ranks, *shape[1:])
    # The second is the gathered x, which the product's result vouches for.
    outputs = 1 + (kind == _ALL_GATHER and case.parameter("keepIntermediate", False))
    consistent(len(case.outputs or ()) <= outputs, "it has too many outputs")
    out = operands.output_of(case, shape, inputs["x"].dtype)
    return Product(
        inputs,
        out,
        transposed,
        ranks=ranks,
        exchange=_EXCHANGES[kind],
        group_size=group,
        tolerance_factor=2,
    )


def _roles(case: Case, quantization: int) -> list[str]:
    quantized = _PER_TENSOR <= quantization <= _PER_TOKEN
    codes = bool(case.inputs) and operands.has_codes(case.inputs[0])
    roles = ["x", "weight", *["bias" if codes else "offset", "scale"] * quantized]
    roles += ["residual"] * case.parameter("hasResidual", False)
    return roles + ["token_scale"] * (quantization == _PER_TOKEN)


def check(case: Case) -> None:
    ranks, backend = case.parameter("rankSize", 0), case.parameter("backend", "hccl")
    case.check_reserved_bytes()
    rooted = 0 <= case.parameter("rankRoot", 0) < ranks
    require(rooted, "C", "INVALID_PARAM", "rankRoot is not one of rankSize ranks")
    require(backend in ("hccl", "lccl", "lcoc", "mc2"), "C", "INVALID_PARAM", "no such backend")
    if backend == "mc2":
        raise SkippedError("ATB's rules for the mc2 backend are not known")
    # The other backends ignore both.
    kind, quantization = _ALL_REDUCE, -1
    if backend == "lcoc":
        kind, quantization = case.parameter("type", 0), case.parameter("quantType", -1)
        valid = (
            ranks.bit_count() == 1
            and 0 <= kind <= 6
            and (kind == _ALL_GATHER or not case.parameter("keepIntermediate", False))
            and (quantization != _PER_TOKEN or kind in (_ALL_REDUCE, 5, 6))
        )
        require(valid, "C", "INVALID_PARAM", "the parameters do not go together")
    if kind not in (_ALL_REDUCE, _ALONE):
        raise SkippedError(f"type {kind} is not one for which ATB's rules are known")

    inputs = _check_types(case, quantization)
    x, transposed = inputs["x"], case.parameter("transWeight", True)
    group = case.parameter("quantGroupSize", 0) if quantization == _PER_GROUP else 0
    n = _check_shapes(inputs, transposed, quantization, group)
    dtype = (
        OUT_DTYPES.get(case.parameter("outDataType", -1), x.dtype) if x.dtype == "int8" else x.dtype
    )
    out = Spec(dtype, "nd", (*x.shape[:-1], n))
    check_output(case, out, "INVALID_TENSOR_DIM")
    if x.dtype == "int8":
        require(dtype != "int8", "S", "INVALID_TENSOR_INI_MATCH", "int8 needs an outDataType")
        require(quantization != _PER_GROUP, "S", "INVALID_PARAM", "int8 x has no groups")
    require(quantization != _PER_GROUP or group > 0, "S", "INVALID_PARAM", "the groups are empty")


def _check_types(case: Case, quantization: int) -> dict[str, Spec]:
    quantized = _PER_TENSOR <= quantization <= _PER_TOKEN
    integers = bool(case.inputs) and case.inputs[0].dtype == "int8"
    roles = _roles(case, quantization)
    case.check_inputs(len(roles), optional=2 if quantized else None)
    inputs = {role: spec for role, spec in zip(roles, case.inputs, strict=True) if spec.bytes}
    dtype = inputs["x"].dtype
    if quantized and (integers or quantization == _PER_TOKEN):
        allowed = {"x": {"int8"}, "bias": {"int32"}, "offset": set(), "token_scale": {"float"}}
        allowed["scale"] = {"int64", "uint64", "float"}
        allowed["residual"] = {OUT_DTYPES.get(case.parameter("outDataType", -1), "")}
    else:
        allowed = {
            "x": {"float16", "bf16"},
            "offset": {dtype},
            "scale": {dtype},
            "residual": {dtype},
        }
    supported = has_types(inputs, allowed | {"weight": {"int8" if quantized else dtype}})
    require(supported, "I", "INVALID_TENSOR_INI_MATCH", "unsupported dtypes or formats")
    require(case.chip != "310p" or dtype != "bf16", "I", "INVALID_TENSOR_DTYPE", "310P has no bf16")
    return inputs


def _check_shapes(
    inputs: Mapping[str, Spec], transposed: bool, quantization: int, group: int
) -> int:
    """Returns N."""

    def fits(condition: object, reason: str) -> None:
        require(condition, "I", "INVALID_TENSOR_DIM", reason)

    x, weight = inputs["x"].shape, inputs["weight"]
    axes = (2, 4) if weight.format == "fractal_nz" else (2,)
    fits(len(x) in (2, 3) and len(weight.shape) in axes, "x or the weight has the wrong axes")
    count, k, n = matrices_of(weight)
    k, n = (n, k) if transposed else (k, n)
    fits(count == 1 and is_tiled_rightly(weight), "the weight is not one matrix of whole tiles")
    fits(x[-1] == k, f"x has K = {x[-1]}, and the weight {k}")
    rows, width = -(-k // group) if group > 0 else 1, 1 if quantization == _PER_TENSOR else n
    by_column = [(rows, width), *[(width,)] * (rows == 1)]
    shapes = {"residual": [(1, n), (n,)], "token_scale": [(math.prod(x[:-1]),), x[:-1], x[-2:-1]]}
    for role, spec in list(inputs.items())[2:]:
        allowed = shapes.get(role, by_column)
        fits(spec.shape in allowed, f"the {role} has shape {list(allowed[0])}")
    return n
