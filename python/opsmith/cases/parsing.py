"""From a row's cells to a case."""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from opsmith.cases.case import CHIPS, DTYPES, Case, MalformedError, SkippedError, Spec
from opsmith.cases.table import Row

T = TypeVar("T")

_DTYPE_ALIASES = {"float32": "float", "bfloat16": "bf16", "float64": "double"}
_FORMATS = (
    *("undefined", "nchw", "nhwc", "nd", "nc1hwc0", "fractal_z", "nc1hwc0_c04", "hwcn", "ndhwc"),
    *("fractal_nz", "ncdhw", "ndc1hwc0", "fractal_z_3d"),
)


def parse(row: Row) -> Case:
    count = _cell(row, "InNum", _count)
    generators = ("zero", "one", "random", "customize")
    inputs = zip(
        _list(row, "InDType", count, _dtype),
        _list(row, "InFormat", count, _one_of(_FORMATS)),
        _list(row, "InShape", count, _shape),
        _list(row, "DataGenType", count, _one_of(generators), "customize"),
        _list(row, "DataGenRange", count, _range, "-5,5"),
        strict=True,
    )
    outputs = None
    if row("TestType").lower() != "generalization" and row("OutNum"):
        count = _cell(row, "OutNum", _count)
        described = zip(
            _list(row, "OutDType", count, _dtype),
            _list(row, "OutFormat", count, _one_of(_FORMATS)),
            _list(row, "OutShape", count, _shape),
            strict=True,
        )
        outputs = [Spec(*each) for each in described] or None
    case = Case(
        _cell(row, "OpParam", _parameters),
        [Spec(*each) for each in inputs],
        outputs,
        _cell(row, "SocVersion", _chip),
        *_cell(row, "ExpectedError", _expectation),
    )
    if row("InTensorFile").strip(";"):
        raise SkippedError("its inputs are dumps in ATB's own binary format")
    return case


def _cell(row: Row, column: str, convert: Callable[[str], T]) -> T:
    try:
        return convert(row(column).lower())
    except ValueError as error:
        raise MalformedError(column, f"{error}, got {row(column)[:80]!r}") from None


def _list(
    row: Row, column: str, count: int, convert: Callable[[str], T], blank: str = ""
) -> list[T]:
    """ATB's own files have lists that are longer than the count."""

    def each(text: str) -> list[T]:
        items = text.rstrip(";").split(";") if text else [blank] * count * bool(blank)
        if len(items) < count:
            raise ValueError(f"expected {count} entries")
        return [convert(item) for item in items[:count]]

    return _cell(row, column, each)


def _count(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,3})([.,]0+)?", text)):
        raise ValueError("expected a number of tensors")
    return int(match[1])


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        return text

    return convert


def _dtype(text: str) -> str:
    return _one_of([*DTYPES, "undefined"])(_DTYPE_ALIASES.get(text, text))


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([0-9]{1,19}(,[0-9]{1,19})*)?", text):
        raise ValueError("expected whole numbers with commas between them")
    return tuple(int(size) for size in text.split(",") if size)


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = sorted(map(float, text.split(",")))
    except ValueError:
        low = high = math.nan
    if not math.isfinite(high - low):
        raise ValueError("expected a range such as -5,5")
    return low, high


def _parameters(text: str) -> dict[str, Any]:
    try:
        parameters = json.loads(text or "{}")
    except (ValueError, RecursionError):
        parameters = None
    if not isinstance(parameters, dict):
        raise ValueError("expected a JSON object")
    return parameters


def _chip(text: str) -> str:
    listed = [name.removeprefix("ascend") for name in re.split("[,;]", text) if name] or CHIPS
    return next((chip for chip in CHIPS if chip in listed), listed[0])


def _expectation(text: str) -> tuple[str, str]:
    if text in ("", "no_error"):
        return "E", "NO_ERROR"
    if not (match := re.fullmatch(r"([cise]):(no_error|error_[a-z_]+)", text)):
        raise ValueError("expected NO_ERROR, or a stage and a code such as I:ERROR_INVALID_PARAM")
    return match[1].upper(), match[2].upper()
