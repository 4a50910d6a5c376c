"""LinearOperation: ATB's rules, and the product that a case describes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opsmith.cases import operands
from opsmith.cases.case import Case, SkippedError, Spec, consistent, require
from opsmith.cases.operands import is_tiled_rightly, matrices_of
from opsmith.cases.product import Product

OUT_DTYPES = {1: "float16", 27: "bf16"}
_PER_TOKEN = 2


@dataclass(frozen=True)
class _Form:
    chip: str
    transpose_x: bool
    transpose_weight: bool
    has_bias: bool
    out_code: int
    accumulates: bool
    matmul_type: int
    quant_mode: int

    @property
    def modern(self) -> bool:
        return self.chip == "910b"

    @property
    def per_token(self) -> bool:
        return self.quant_mode == _PER_TOKEN and self.out_code != -1

    def is_valid(self) -> bool:
        if self.matmul_type != 0:
            plain = not (self.accumulates or self.transpose_x or self.has_bias)
            return self.matmul_type == 1 and plain and self.out_code == -1 and self.modern
        if self.out_code == -1:
            return self.quant_mode == 0 and (
                not self.accumulates or (self.modern and not self.has_bias)
            )
        if (
            self.out_code not in OUT_DTYPES
            or self.accumulates
            or (self.per_token and self.has_bias)
        ):
            return False
        usual = not self.transpose_x and self.transpose_weight and not self.per_token
        return self.modern or (
            self.out_code == 1 and usual and (self.has_bias or self.chip == "310b")
        )

    def roles(self) -> list[str]:
        present = {
            "bias": self.has_bias,
            "residual": self.accumulates,
            "scale": self.out_code != -1,
            "token_scale": self.per_token,
        }
        return ["x", "weight", *filter(present.__getitem__, present)]

    def supports(self, inputs: Mapping[str, Spec]) -> bool:
        dtype, plain_weight = inputs["x"].dtype, inputs["weight"].format == "nd"
        allowed = {"x": {"float16", "bf16"} if self.modern else {"float16"}, "residual": {"float"}}
        allowed["bias"] = {dtype, "float"} if self.modern and plain_weight else {dtype}
        if self.out_code != -1:
            floats = self.per_token or self.out_code == 27 or self.chip == "910a"
            allowed = {"x": {"int8"}, "bias": {"int32"}, "token_scale": {"float"}}
            allowed["scale"] = {"float"} if floats else {"int64", "uint64"}
        elif self.modern and plain_weight and len(inputs) == 2 and self.matmul_type == 0:
            allowed["x"].add("float")
        return has_types(inputs, allowed | {"weight": {dtype}}, tiled=not self.accumulates)


def has_types(
    inputs: Mapping[str, Spec], dtypes: Mapping[str, set[str]], tiled: bool = True
) -> bool:
    """Only the weight may be `tiled`, as fractal_nz."""
    return all(
        spec.dtype in dtypes[role]
        and (spec.format == "nd" or (tiled and role == "weight" and spec.format == "fractal_nz"))
        for role, spec in inputs.items()
    )


def check_output(case: Case, out: Spec, axes_code: str) -> None:
    if case.outputs is None:
        return
    require(len(case.outputs) == 1, "S", "INVALID_IN_TENSOR_NUM", "it has one output")
    given, reason = case.outputs[0], f"the output is {out.dtype} nd {list(out.shape)}"
    require(given[:2] == out[:2], "S", "INVALID_TENSOR_INI_MATCH", reason)
    require(len(given.shape) == len(out.shape), "S", axes_code, reason)
    require(given.shape == out.shape, "S", "INVALID_TENSOR_DIM", reason)


def _form_of(case: Case) -> _Form:
    return _Form(
        case.chip,
        case.parameter("transposeA", False),
        case.parameter("transposeB", True),
        case.parameter("hasBias", True),
        case.parameter("outDataType", -1),
        case.parameter("enAccum", False),
        case.parameter("matmulType", 0),
        case.parameter("quantMode", 0),
    )


def prepare(case: Case) -> Callable[[], None]:
    form = _form_of(case)
    if form.matmul_type not in (0, 1):
        raise SkippedError(f"the meaning of matmulType {form.matmul_type} is not known")
    roles = ["x", "weight", *["bias"] * form.has_bias, *["residual"] * form.accumulates]
    if len(case.inputs) > len(roles) and operands.has_codes(case.inputs[1]):
        roles += ["scale", *["token_scale"] * (form.quant_mode == _PER_TOKEN)]
    inputs = operands.by_role(case, roles)
    layout = (form.transpose_weight, form.transpose_x, form.matmul_type == 1)
    shape = operands.shape_of_product(inputs, *layout)
    consistent(len(case.outputs or ()) <= 1, "it has one output")
    out = operands.output_of(case, shape, inputs.get("residual", inputs["x"]).dtype)
    return Product(inputs, out, *layout).execute


def check(case: Case) -> None:
    form = _form_of(case)
    case.check_reserved_bytes()
    require(form.is_valid(), "C", "INVALID_PARAM", "the parameters do not go together")
    case.check_inputs(len(form.roles()))
    inputs = dict(zip(form.roles(), case.inputs, strict=True))
    require(form.supports(inputs), "I", "INVALID_TENSOR_INI_MATCH", "unsupported dtypes or formats")
    dtype = inputs["x"].dtype
    transposes = case.chip != "310b" or not form.transpose_x
    require(transposes, "I", "INVALID_PARAM", "310B cannot transpose x")
    shape = _check_shapes(form, inputs)
    out = Spec("float" if form.accumulates else OUT_DTYPES.get(form.out_code, dtype), "nd", shape)
    check_output(case, out, "INVALID_TENSOR_DIM_NUM")
    usual = not form.transpose_x and form.transpose_weight
    require(dtype != "float" or usual, "S", "INVALID_PARAM", "float operands lie only one way")


def _check_shapes(form: _Form, inputs: Mapping[str, Spec]) -> tuple[int, ...]:
    """Returns the output's shape."""
    x, weight, middle = inputs["x"].shape, inputs["weight"], form.matmul_type == 1
    axes, tiled = (len(x), len(weight.shape)), weight.format == "fractal_nz"
    allowed = {(2, 2), (3, 3), *[(3, 2)] * (not form.per_token), *[(2, 4), (3, 4)] * tiled}
    if middle:
        allowed = {(3, 4 if tiled else 3)}
    require(axes in allowed, "I", "INVALID_TENSOR_DIM_NUM", "x or the weight has the wrong axes")
    count, k, n = matrices_of(weight)
    k, n = (n, k) if form.transpose_weight else (k, n)
    rows, depth = (x[-1], x[-2]) if form.transpose_x else x[-2:]
    batch = x[1] if middle else math.prod(x[:-2])
    shared = count == 1 and axes[1] != 3 and not form.transpose_x
    require(batch == count or shared, "I", "INVALID_TENSOR_DIM", "the batches differ")
    require(depth == k, "I", "INVALID_TENSOR_DIM", f"x has K = {depth}, and the weight {k}")
    require(is_tiled_rightly(weight), "I", "INVALID_TENSOR_DIM", "the weight has partial tiles")
    out = (*x[:-2], rows, n)
    by_column = [(count, n), (n,) if count == 1 else (-1,)]
    shapes = {"bias": by_column, "scale": [(n,)] if form.per_token else by_column}
    shapes |= {"token_scale": [(rows,)], "residual": [out]}
    for role, spec in list(inputs.items())[2:]:
        reason = f"the {role} has shape {list(shapes[role][0])}"
        require(len(spec.shape) in map(len, shapes[role]), "I", "INVALID_TENSOR_DIM_NUM", reason)
        require(spec.shape in shapes[role], "I", "INVALID_TENSOR_DIM", reason)
    return out
