"""Writes a graph in the core's format, which docs/programs.md describes."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from opsmith._compile import sizes
from opsmith._compile.sizes import Size, SizeWriter, UnsupportedError
from opsmith._weights.layout import Layout

_DTYPES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (
        *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
        *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool),
    )
}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_MOST_AXES = 8


@dataclass(frozen=True, eq=False)
class Value:
    number: int
    dtype: torch.dtype
    shape: tuple[Size, ...]
    is_constant: bool = False
    """Whether it depends on no input, nor on the size of one."""
    weight: str | None = None
    """For a constant, the name of the model's matrix or filters that it was made from."""
    narrow: "Value | None" = None
    """The 16-bit floats that it was widened from. Whatever reads only a part reads those."""
    table: str | None = None
    """For a weight that is looked up as one of the program's tables, the name of that."""

    @property
    def rank(self) -> int:
        return len(self.shape)


def name_of(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of {dtype}")
    return _DTYPES[dtype]


def computed_as(dtype: torch.dtype) -> torch.dtype:
    """A program computes 16-bit floats in float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def real(number: float) -> float | str:
    """JSON has no infinities or NaN."""
    return number if math.isfinite(number) else str(number)


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(min(column, key=lambda n: (n == 1, sizes.is_symbolic(n))) for column in columns)


def replaced(shape: Sequence[Size], axis: int, *new: Size) -> tuple[Size, ...]:
    return (*shape[:axis], *new, *shape[axis + 1 :])


class Builder:
    """Axes that its methods take are not negative."""

    def __init__(
        self, name_of_symbol: Callable[[sympy.Symbol], str], formats: Mapping[str, Layout]
    ) -> None:
        """`formats` has, by name, the layouts that weights have or are to get."""
        self.nodes: list[dict[str, Any]] = []
        self.requirements: dict[Any, int | str] = {}
        """Conditions on the sizes, each with its text."""
        self.tables: dict[str, int] = {}
        """The number of each table that a node reads, by name."""
        self.write_size = SizeWriter(name_of_symbol)
        self._formats = formats
        self.result: Any = None
        """What the operator that is being lowered gave when it was traced."""
        self.arguments: Sequence[Any] = ()
        """What it was given then."""

    @property
    def shape(self) -> tuple[Size, ...]:
        """That of the traced result, or of the first of several."""
        return tuple(map(sizes.expression_of, self._first_result.shape))

    @property
    def dtype(self) -> torch.dtype:
        return computed_as(self._first_result.dtype)

    @property
    def _first_result(self) -> Any:
        return self.result[0] if isinstance(self.result, list | tuple) else self.result

    def add(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtype: torch.dtype,
        shape: Sequence[Size],
        /,
        **fields: Any,
    ) -> Value:
        name_of(dtype)
        if len(shape) > _MOST_AXES:
            raise UnsupportedError(f"more than {_MOST_AXES} axes")
        given = [x for x in inputs if x is not None]
        fixed = not any(map(sizes.is_symbolic, fields.get("sizes", ())))
        if "sizes" in fields:
            fields["sizes"] = [self.write_size(size) for size in fields["sizes"]]
        numbers = [-1 if x is None else x.number for x in inputs]
        self.nodes.append({"op": op, "inputs": numbers, **fields})
        is_constant = (
            op not in ("input", "embedding") and fixed and all(x.is_constant for x in given)
        )
        weight = next((x.weight for x in given if x.weight), None) if is_constant else None
        return Value(
            len(self.nodes) - 1, dtype, tuple(map(sizes.plain, shape)), is_constant, weight
        )

    def require(self, condition: Any) -> None:
        if sizes.is_symbolic(condition := sizes.without_floats(condition)):
            self.requirements[condition] = self.write_size(condition)

    def text(self, **rest: Any) -> str:
        return json.dumps({"nodes": self.nodes, **rest}, allow_nan=False)

    # Numbers.

    def number(self, number: Any, dtype: torch.dtype) -> Value:
        """A tensor with no axes."""
        number = sizes.plain(number)
        if isinstance(number, sympy.Basic):
            return self.cast(self._symbolic(number), dtype)
        if isinstance(number, complex):
            raise UnsupportedError("complex numbers")
        if not dtype.is_floating_point and not math.isfinite(number):
            raise UnsupportedError(f"{number} as an integer")
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        value = real(float(number)) if kind is float else int(kind(number))
        return self.add("constant", [], dtype, (), dtype=name_of(dtype), constant={"number": value})

    def vector_of(self, number: Any, dtype: torch.dtype) -> Value:
        """A vector with that one element."""
        return self.reshape(self.number(number, dtype), (1,))

    def _symbolic(self, number: Any) -> Value:
        kind = type(number).__name__
        if kind in ("ToFloat", "Identity"):
            return self.number(number.args[0], torch.float64)
        if isinstance(number, sympy.Rational):
            return self.number(float(number), torch.float64)
        function = _REAL_FUNCTIONS.get(kind)
        if function is None or number.is_integer:
            return self.add("size", [], torch.int64, (), sizes=[number])
        first, *others = (self.number(part, torch.float64) for part in number.args)
        for other in others:
            first = self.apply(function, first, other)
        return first if others else self.apply(function, first)

    def operand(self, x: Any, dtype: torch.dtype) -> Value:
        return self.cast(x, dtype) if isinstance(x, Value) else self.number(x, dtype)

    def arange(self, count: Size, axis: int = 0, rank: int = 1) -> Value:
        """Along one of so many axes."""
        numbers = self.add("arange", [], torch.int64, (count,), sizes=[count])
        return self.reshape(numbers, replaced((1,) * rank, axis, count))

    # Element by element.

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        step = {"function": "cast", "operands": [0], "dtype": name_of(dtype)}
        result = self.add("map", [x], dtype, x.shape, steps=[step])
        return replace(result, narrow=x) if dtype == computed_as(x.dtype) else result

    def apply(self, function: str, *operands: Any, **fields: Any) -> Value:
        """Numbers get the type of the last operand that is a tensor."""
        dtype = [x for x in operands if isinstance(x, Value)][-1].dtype
        values = [x if isinstance(x, Value) else self.number(x, dtype) for x in operands]
        step = {"function": function, "operands": list(range(len(values))), **fields}
        dtype = torch.bool if function in _COMPARISONS else dtype
        return self.add("map", values, dtype, broadcast(*(x.shape for x in values)), steps=[step])

    # Moving elements.

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return (
            x if tuple(shape) == x.shape else self.add("reshape", [x], x.dtype, shape, sizes=shape)
        )

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return (
            x if tuple(shape) == x.shape else self.add("expand", [x], x.dtype, shape, sizes=shape)
        )

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return self.add("permute", [x], x.dtype, [x.shape[i] for i in order], axes=list(order))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = [axis for axis in range(x.rank) if axis != source]
        return self.permute(x, [*order[:target], source, *order[target:]])

    def slice(self, x: Value, axis: int, first: Size, count: Size, step: int = 1) -> Value:
        shape = replaced(x.shape, axis, count)
        return self.add("slice", [x], x.dtype, shape, axis=axis, sizes=[first, count], step=step)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("concat", parts, parts[0].dtype, shape, axis=axis)

    def gather(self, x: Value, axis: int, indices: Value) -> Value:
        shape = broadcast(replaced(x.shape, axis, 1), indices.shape)
        source = x if x.is_constant else x.narrow or x
        return self.cast(
            self.add("gather", [source, indices], source.dtype, shape, axis=axis), x.dtype
        )

    def take(self, x: Value, axis: int, positions: Value) -> Value:
        """The slices of `x` at a vector of positions."""
        count = math.prod(positions.shape)
        return self.gather(x, axis, self.reshape(positions, replaced((1,) * x.rank, axis, count)))

    def reduce(self, x: Value, fold: str, axes: Sequence[int]) -> Value:
        """The axes stay, with a size of 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        dtype = torch.int64 if fold.startswith("arg") else x.dtype
        return self.add("reduce", [x], dtype, shape, fold=fold, axes=list(axes))

    # Layers.

    def embedding(
        self,
        batch: Sequence[Value | None],
        shape: Sequence[Size],
        features: Sequence[Mapping[str, Any]],
        **fields: Any,
    ) -> Value:
        """Each feature gives its table by name."""
        numbered = [
            {**each, "table": self.tables.setdefault(each["table"], len(self.tables))}
            for each in features
        ]
        return self.add("embedding", batch, torch.float32, shape, features=numbered, **fields)

    def quantization_of(self, weights: Value) -> dict[str, Any]:
        """The fields of a node that has these weights."""
        if (layout := self._formats.get(weights.weight or "")) is None:
            return {}
        wanted = {
            "format": layout.format,
            "scale_dtype": name_of(layout.scale_dtype or torch.float32),
            "block_rows": layout.block[0] or 0,
            "block_columns": layout.block[1] or 0,
            "offsets": layout.offsets,
            "zero_point": layout.zero_point,
        }
        return {"weight_format": wanted, "quantize_input": layout.activations is not None}


_REAL_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Max": "maximum",
    "Min": "minimum",
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **dict.fromkeys(("Pow", "FloatPow"), "pow"),
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos")},
}
