"""Lowers operators, one at a time, into the graph of one native part."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from opsmith._compile import sizes
from opsmith._compile.builder import Builder, Value, computed_as, name_of
from opsmith._compile.lowered import Part
from opsmith._compile.lowering import lowering_of
from opsmith._compile.sizes import UnsupportedError
from opsmith._compile.traced import Symbol, Traced, sizes_of
from opsmith._torch_private import schema_of
from opsmith._weights.layout import Layout


class IdCount(NamedTuple):
    lengths: fx.Node
    keys: int
    first: int
    end: int


@dataclasses.dataclass
class Whole:
    """What the parts of one model share."""

    traced: Traced
    names: Mapping[fx.Node, str]
    formats: Mapping[str, Layout]
    quantized: Mapping[str, Layout]
    tables: Mapping[str, str]
    """For each weight that is to be looked up as a table, the table's name."""
    counts: dict[sympy.Symbol, IdCount] = dataclasses.field(default_factory=dict)
    """The symbols that no input's shape gives, and that are sums of lengths."""
    sources: dict[sympy.Symbol, fx.Node] = dataclasses.field(default_factory=dict)
    """For each symbol, a tensor that PyTorch holds, whose shape gives it."""
    constant: set[fx.Node] = dataclasses.field(default_factory=set)
    """Native nodes that depend on no input. Each part that reads one has its own."""

    def symbol_for(self, count: IdCount) -> Any:
        if count.first == count.end:
            return 0
        for symbol, known in self.counts.items():
            if known == count:
                return symbol
        symbol = sympy.Symbol(f"ids_{len(self.counts)}", integer=True, nonnegative=True)
        self.counts[symbol] = count
        return symbol


def is_number(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _arguments_of(node: fx.Node) -> list[Any]:
    if not hasattr(node.target, "overloadpacket"):
        return list(node.args)
    rest = schema_of(node.target).arguments[len(node.args) :]  # type: ignore[arg-type]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


class PartWriter:
    """One native part, for as long as operators are being added to it."""

    def __init__(self, whole: Whole) -> None:
        self._whole = whole
        self.g = Builder(self._name_of_symbol, whole.formats)
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[fx.Node] = []
        self._promised: set[fx.Node] = set()
        self._arrays: list[tuple[str, Layout | None]] = []
        self._array_count = 0
        self._symbols: dict[sympy.Symbol, Symbol] = {}

    def _name_of_symbol(self, symbol: sympy.Symbol) -> str:
        if symbol not in self._symbols:
            count = self._whole.counts.get(symbol)
            if (source := count.lengths if count else self._whole.sources.get(symbol)) is None:
                raise UnsupportedError("a size that depends on data")
            self._symbols[symbol] = self._whole.traced.symbols.get(
                symbol, Symbol(str(symbol), 0, None)
            )
            if source not in self._promised:
                self.add_input(source)
        return self._symbols[symbol].name

    def promise(self, inputs: Sequence[fx.Node]) -> None:
        """The caller adds these, so that they keep its order."""
        self._promised = set(inputs)

    def add_input(self, node: fx.Node) -> None:
        if node in self.inputs:
            return
        example, shape = node.meta["val"], sizes_of(node)
        dtype = example.dtype if isinstance(example, Tensor) else torch.float32
        _require_plain(example)
        name_of(dtype)
        # Writing the sizes may bring in the inputs that give their symbols, this one among them.
        for size in shape:
            self.g.write_size(size)
        if node not in self.inputs:
            name = self._whole.names[node]
            value = self.g.add(
                "input", [], dtype, shape, dtype=name_of(dtype), sizes=shape, name=name
            )
            self.inputs.append(node)
            self.values[node] = self.g.cast(value, computed_as(dtype))

    def _constant(self, node: fx.Node) -> Value:
        name, example, g = self._whole.traced.tensors[node], node.meta["val"], self.g
        _require_plain(example)
        layout = self._whole.quantized.get(name)
        count = 1 if layout is None else 1 + (layout.scale_dtype is not None) + layout.offsets
        described: dict[str, Any] = {"arrays": [str(self._array_count + i) for i in range(count)]}
        dtype, shape = example.dtype, tuple(example.shape)
        if layout is not None:
            dtype, shape = torch.float32, layout.matrix_shape
            described["matrix"] = {
                "format": layout.format,
                "columns": shape[1],
                "block_rows": layout.block[0] or 0,
                "block_columns": layout.block[1] or 0,
                "zero_point": layout.zero_point,
            }
        value = g.add("constant", [], dtype, shape, constant=described, name=name)
        self._arrays.append((name, layout))
        self._array_count += count
        value = dataclasses.replace(value, weight=name if len(shape) > 1 else None)
        value = value if layout is None else _weight_from_matrix(g, value, layout)
        value = g.cast(value, computed_as(example.dtype))
        is_table = name in self._whole.tables and value.dtype == torch.float32
        return dataclasses.replace(value, table=self._whole.tables[name]) if is_table else value

    def _key_part(self, node: fx.Node) -> Value:
        part = self._whole.traced.key_parts[node]
        first = self._whole.symbol_for(IdCount(part.lengths, part.keys, 0, part.key or 0))
        return self.g.slice(self.value_of(part.whole), 0, first, sizes_of(node)[0])

    def value_of(self, node: fx.Node) -> Any:
        if is_number(node):
            return sizes.expression_of(node.meta["val"])
        if node not in self.values:
            if node in self._whole.traced.tensors:
                self.values[node] = self._constant(node)
            elif node in self._whole.traced.key_parts:
                self.values[node] = self._key_part(node)
            elif node in self._whole.constant:
                self.values[node] = self._lowered(node)
            elif isinstance(node.meta.get("val"), Tensor):
                self.add_input(node)
            else:
                raise UnsupportedError("an operand that is no tensor")
        return self.values[node]

    def _lowered(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self.value_of(node.args[0])[node.args[1]]  # type: ignore[arg-type]
        if (lowering := lowering_of(node.target)) is None:
            raise UnsupportedError(str(node.target))
        g, given, example = self.g, _arguments_of(node), node.meta.get("val")
        arguments = [_plain_lists(fx.map_arg(x, self.value_of)) for x in given]
        several = isinstance(example, list | tuple)
        examples: Any = example if several else [example]
        _require_plain(examples[0])
        g.result, g.arguments = example, fx.map_arg(given, lambda n: n.meta["val"])
        first = len(g.nodes)
        found = lowering(g, *arguments)
        results: Any = [
            value if value is None or each is None else g.cast(value, computed_as(each.dtype))
            for value, each in zip(found if several else [found], examples, strict=True)
        ]
        if several and any(results[user.args[1]] is None for user in node.users):
            raise UnsupportedError("one of its results")
        name = self._whole.names[node]
        for number, made in enumerate(g.nodes[first:], first):
            made.setdefault(
                "name", name if number == results[0].number else f"{name}/{number - first}"
            )
        return results if several else results[0]

    @property
    def has_checks(self) -> bool:
        return any(node["op"] == "check" for node in self.g.nodes)

    def try_to_add(self, node: fx.Node) -> bool:
        counts = len(self.g.nodes), len(self.inputs), len(self._arrays), self._array_count
        tables: list[dict[Any, Any]] = [self.values, self._symbols]
        tables += [self.g.requirements, self.g.tables]
        known = [len(table) for table in tables]
        try:
            self.values[node] = self._lowered(node)
        except UnsupportedError:
            del self.g.nodes[counts[0] :], self.inputs[counts[1] :], self._arrays[counts[2] :]
            self._array_count = counts[3]
            for added, count in zip(tables, known, strict=True):
                while len(added) > count:
                    added.popitem()
            return False
        return True

    def finish(self, outputs: Mapping[str, fx.Node], notes: str) -> Part:
        g, given_out = self.g, []
        for name, node in outputs.items():
            value, example = self.value_of(node), node.meta["val"]
            if is_number(node):
                kinds = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
                value = g.number(value, kinds.get(type(example), torch.int64))
            else:
                value = g.cast(value, example.dtype)
            given_out.append((name, value))
        names = {
            symbol: sympy.Symbol(known.name) for symbol, known in self._whole.traced.symbols.items()
        }
        conditions = [
            {"nonzero": text, "text": _spelled(each.xreplace(names))}
            for each, text in g.requirements.items()
        ]
        shapes = [[g.write_size(size) for size in value.shape] for _, value in given_out]
        symbols = {own.name: self._declared(symbol, own) for symbol, own in self._symbols.items()}
        text = g.text(
            symbols=list(symbols.values()),
            requirements=conditions,
            outputs=[{"value": value.number, "name": name} for name, value in given_out],
            notes=notes,
        )
        return Part(
            text,
            [name for name, _ in self._arrays],
            [layout for _, layout in self._arrays],
            [
                (name_of(value.dtype), shape)
                for (_, value), shape in zip(given_out, shapes, strict=True)
            ],
            list(g.tables),
        )

    def _declared(self, symbol: sympy.Symbol, own: Symbol) -> dict[str, Any]:
        fields: dict[str, Any] = {"name": own.name, "min": own.least}
        if own.greatest is not None:
            fields["max"] = own.greatest
        if (count := self._whole.counts.get(symbol)) is not None:
            fields["counts"] = {"input": self.inputs.index(count.lengths), **count._asdict()}
            del fields["counts"]["lengths"]
        return fields


def _spelled(condition: Any) -> str:
    """sympy writes the other comparisons with their signs already."""
    if isinstance(condition, sympy.Eq | sympy.Ne):
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)


def _plain_lists(argument: Any) -> Any:
    return list(argument) if isinstance(argument, list | tuple) else argument


def _require_plain(example: Any) -> None:
    if isinstance(example, Tensor) and (example.layout != torch.strided or not example.is_cpu):
        raise UnsupportedError("a tensor that is sparse, or not on the CPU")


def _weight_from_matrix(g: Builder, matrix: Value, layout: Layout) -> Value:
    """The reverse of `Layout.matrix_of`. The core cancels it against a layer's own arranging."""
    shape = layout.shape
    if layout.order == "rows":
        return g.reshape(matrix, shape)
    if layout.order == "columns":
        turned = g.reshape(matrix, (*shape[:-2], shape[-1], shape[-2]))
        return g.move_axis(turned, turned.rank - 1, turned.rank - 2)
    rows, columns = layout.matrix_shape
    channels = columns // (shape[2] * shape[3])
    filters = g.move_axis(g.reshape(matrix, (rows, *shape[2:], channels)), 3, 1)
    if layout.order == "filters":
        return filters
    by_group = g.reshape(filters, (layout.groups, shape[1], channels, *shape[2:]))
    return g.reshape(g.move_axis(by_group, 1, 2), shape)
