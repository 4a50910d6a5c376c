"""One row of a case file, and the ways in which running it can end early."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T", bool, int, str)

MOST_RANKS = 8
MOST_BYTES = 2 << 30
"""Of all a case's tensors, on all its ranks."""

STAGES = "CISE"
"""Create, infer shapes, set up, execute."""

CHIPS = ("910b", "310p", "910a", "310b")
"""Those whose rules are modelled, in the order in which one is chosen from a list."""

DTYPES: dict[str, torch.dtype] = {
    "float": torch.float32,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "double": torch.float64,
    "hifloat8": torch.uint8,
    **{
        name: getattr(torch, name)
        for name in (
            *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
            *("bool", "complex64", "complex128", "float8_e5m2", "float8_e4m3fn"),
        )
    },
}


class MalformedError(Exception):
    def __init__(self, column: str, reason: str) -> None:
        super().__init__(reason)
        self.column = column


class SkippedError(Exception):
    pass


class RefusedError(Exception):
    """What ATB would answer. opsmith's own operators accept much that it refuses."""

    def __init__(self, stage: str, code: str, reason: str) -> None:
        super().__init__(f"{stage}:ERROR_{code} ({reason})")
        self.stage, self.code = stage, f"ERROR_{code}"


class MismatchError(Exception):
    pass


def require(condition: object, stage: str, code: str, reason: str) -> None:
    if not condition:
        raise RefusedError(stage, code, reason)


def consistent(condition: object, reason: str) -> None:
    """For what a case needs in order to mean anything, on any chip."""
    if not condition:
        raise MismatchError(f"it cannot be computed: {reason}")


class Spec(NamedTuple):
    """A tensor, and how its values are drawn."""

    dtype: str
    format: str
    shape: tuple[int, ...]
    generator: str = "customize"
    range: tuple[float, float] = (-5, 5)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES.get(self.dtype, torch.uint8).itemsize


@dataclass(frozen=True)
class Case:
    """Attributes:
    parameters: With keys in lower case.
    outputs: None if they are to be inferred.
    chip: One of `CHIPS`, or the name of another. ATB's rules differ by chip.
    """

    parameters: Mapping[str, Any]
    inputs: Sequence[Spec]
    outputs: Sequence[Spec] | None
    chip: str
    last_stage: str
    expected: str

    def parameter(self, name: str, default: T) -> T:
        value = self.parameters.get(name.lower(), default)
        if isinstance(default, bool) and value in (0, 1):
            value = bool(value)
        if type(value) is not type(default):
            raise MalformedError(
                "OpParam", f"{name} must be {type(default).__name__}, got {value!r}"
            )
        return value

    def check_reserved_bytes(self) -> None:
        reserved = self.parameters.get("rsv", [])
        if not isinstance(reserved, list):
            raise MalformedError("OpParam", f"rsv must be a list, got {reserved!r}")
        require(not any(reserved), "C", "INVALID_PARAM", "a reserved byte is set")

    def check_inputs(self, count: int, optional: int | None = None) -> None:
        """What ATB checks for every operation. Input number `optional` may be empty."""
        require(len(self.inputs) == count, "I", "INVALID_IN_TENSOR_NUM", f"it takes {count} inputs")
        for number, spec in enumerate(self.inputs):
            require(
                1 <= len(spec.shape) <= 8, "I", "INVALID_TENSOR_DIM", "a tensor has 1 to 8 axes"
            )
            fits = 0 < spec.bytes <= 256 << 30 or (number == optional and spec.shape == (0,))
            require(fits, "I", "INVALID_TENSOR_SIZE", "a tensor is empty or above 256 GiB")


def check_limits(tensors: Sequence[Spec], ranks: int = 1) -> None:
    if ranks > MOST_RANKS:
        raise SkippedError(f"it has {ranks} ranks, and the limit is {MOST_RANKS}")
    if (total := ranks * sum(spec.bytes for spec in tensors)) > MOST_BYTES:
        raise SkippedError(f"its tensors take {total} bytes, and the limit is {MOST_BYTES}")
