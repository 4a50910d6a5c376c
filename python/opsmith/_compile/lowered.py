"""A model as graphs that the core can compile. They name the model's tensors, and hold none of
them, so new weights need no new trace."""

import ast
import json
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from opsmith._compile.signature import Signature
from opsmith._ops.library import ops
from opsmith._weights.layout import Layout
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight

NO_RANGES = "{}"

RunPart = Callable[[int, list[Tensor]], list[Tensor]]

_ARITHMETIC: dict[Any, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def _evaluate(size: int | str | ast.AST, symbols: Mapping[str, Any]) -> Any:
    match size:
        case int():
            return size
        case str():
            return _evaluate(ast.parse(size, mode="eval").body, symbols)
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return symbols[name]
        case ast.UnaryOp(operand=operand):
            return -_evaluate(operand, symbols)
        case ast.BinOp(left=a, op=kind, right=b):
            return _ARITHMETIC[type(kind)](_evaluate(a, symbols), _evaluate(b, symbols))
        case ast.Call(func=ast.Name(id=name), args=[a, b]):
            return _ARITHMETIC[name](_evaluate(a, symbols), _evaluate(b, symbols))
    raise ValueError(f"{size} is not a size")


class TableArguments(NamedTuple):
    fields: dict[str, Any]
    """Those of the core's `Table`."""
    rows: Tensor | None = None
    """Without them, the program serves only for writing a file."""
    ids: Tensor | None = None


@dataclass
class Part:
    """One graph, all of it native."""

    text: str
    tensors: list[str]
    layouts: list[Layout | None]
    """For each of those, its layout if it is a quantized weight."""
    outputs: list[tuple[str, list[int | str]]]
    """The type and the shape of each."""
    tables: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._graph = json.loads(self.text)
        self._inputs = [node for node in self._graph.pop("nodes") if node["op"] == "input"]
        self._input_dtypes = [getattr(torch, node["dtype"]) for node in self._inputs]

    @staticmethod
    def layout_of(tensor: Any) -> Layout | None:
        return tensor._contents.layout if has_codes(tensor) and tensor._is_whole else None

    def compile(
        self,
        tensors: Iterable[Any],
        ranges: str = NO_RANGES,
        without: Collection[str] = (),
        for_calibration: bool = False,
        tables: Mapping[str, TableArguments] = {},
    ) -> Tensor:
        """Gives a handle to the core's program."""
        arrays = []
        for name, tensor, layout in zip(self.tensors, tensors, self.layouts, strict=True):
            if tensor.is_meta:
                raise ValueError(f"{name!r} is on the meta device, so it has no values")
            if layout is not None:
                arrays += tensor.scaled_matrix()._arrays().values()
            else:
                plain = tensor + 0 if type(tensor) is QuantizedWeight else tensor
                arrays.append(plain.detach().resolve_neg())
        text, own = self.text, [tables[name] for name in self.tables]
        if own:
            text = json.dumps({**json.loads(text), "tables": [table.fields for table in own]})
        rows = [table.rows for table in own if table.rows is not None]
        with torch.inference_mode(False):
            handle: Tensor = ops._compile_program(
                text, arrays, ranges, list(without), for_calibration, rows, [t.ids for t in own]
            )
        return handle

    def record(self) -> str:
        """As JSON, which recorded programs hold, and `from_record` reads in every later release."""
        layouts = [layout and layout.record() for layout in self.layouts]
        return json.dumps([self.text, self.tensors, layouts, self.outputs])

    @classmethod
    def from_record(cls, record: str) -> "Part":
        text, tensors, layouts, outputs = json.loads(record)
        return cls(text, tensors, [x and Layout.from_record(x) for x in layouts], outputs)

    def _symbols(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """Each is found from the first size that has no other."""
        found: dict[str, Any] = {}
        for symbol in self._graph["symbols"]:
            if count := symbol.get("counts"):
                by_key = inputs[count["input"]].unflatten(0, (count["keys"], -1))
                found[symbol["name"]] = int(by_key[count["first"] : count["end"]].sum())
        for node, x in zip(self._inputs, inputs, strict=True):
            for size, count in zip(node["sizes"], x.shape, strict=True):
                names = {n.id for n in ast.walk(ast.parse(str(size))) if isinstance(n, ast.Name)}
                if len(names) == 1 and not names & found.keys() and "//" not in size:
                    name = names.pop()
                    offset, at_one = (_evaluate(size, {name: n}) for n in (0, 1))
                    found[name] = (count - offset) // (at_one - offset)
        return found

    def may_accept(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the types and fixed sizes suit it. PyTorch's compiler can follow this much."""
        return self._input_dtypes == [x.dtype for x in inputs] and all(
            len(node["sizes"]) == x.dim()
            and all(isinstance(n, str) or n == x.size(axis) for axis, n in enumerate(node["sizes"]))
            for node, x in zip(self._inputs, inputs, strict=True)
        )

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        if not self.may_accept(inputs):
            return False
        found = self._symbols(inputs)
        return (
            all(
                s["min"] <= found[s["name"]] <= s.get("max", torch.inf)
                for s in self._graph["symbols"]
            )
            and all(
                [_evaluate(size, found) for size in node["sizes"]] == list(x.shape)
                for node, x in zip(self._inputs, inputs, strict=True)
            )
            and all(_evaluate(each["nonzero"], found) for each in self._graph["requirements"])
        )

    def empty_outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = self._symbols(inputs)
        return [
            torch.empty(
                [_evaluate(size, found) for size in shape],
                dtype=getattr(torch, dtype),
                device="cpu",
            )
            for dtype, shape in self.outputs
        ]


@dataclass
class Lowered:
    signature: Signature
    parts: list[Part]
    """The first takes all the inputs, and checks them."""
    constants: dict[str, Tensor]
    """The tensors that the parts name, and that the model has not registered."""
    fallbacks: list[str] = field(default_factory=list)
    between: fx.GraphModule | None = None
    """If there are fallbacks, it runs them and the parts."""
    read_between: list[str] = field(default_factory=list)
    """The tensors that the fallbacks read."""

    def check_can_be_saved(self) -> None:
        if self.fallbacks:
            raise ValueError(
                "the program cannot be saved, because these operators run in PyTorch: "
                + ", ".join(self.fallbacks)
            )
        if self.signature.text() is None:
            raise ValueError(
                "the program cannot be saved, because an argument or a result is not made of "
                "tensors, numbers, strings and None, in tuples, lists, dictionaries or dataclasses"
            )

    def run(self, run_part: RunPart, tensors: Mapping[str, Tensor], inputs: list[Tensor]) -> Any:
        if self.between is None:
            return self.signature.finish(inputs, run_part(0, inputs))
        return self.signature.finish(inputs, self.between.forward(run_part, tensors, *inputs))
