"""Lowers a traced graph to native parts, with the operators that have no native form between them."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from opsmith._compile import sizes
from opsmith._compile.builder import Builder, Value, computed_as, name_of
from opsmith._compile.lowered import Lowered, Part
from opsmith._compile.lowering import LOWERINGS
from opsmith._compile.sizes import UnsupportedError
from opsmith._compile.traced import Symbol, Traced, sizes_of
from opsmith._torch_private import schema_of
from opsmith._weights.layout import Layout

aten = torch.ops.aten

_CHECKS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


def _is_number(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _names_of_nodes(traced: Traced) -> dict[fx.Node, str]:
    """Such as "layer1.0.conv1.convolution". Calibrated ranges are stored by these names, so they do
    not depend on the shapes, or on how the rest of the model is traced."""
    names = dict(zip(traced.inputs, traced.signature.input_names(), strict=True)) | traced.tensors
    seen = Counter(names.values())
    for node in traced.module.graph.nodes:
        if node not in names:
            modules = list(node.meta.get("nn_module_stack", {}).values())
            kind = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
            name = f"{modules[-1][0]}.{kind}".lstrip(".") if modules else kind
            names[node] = f"{name}#{seen[name]}" if seen[name] else name
            seen[name] += 1
    return names


def _arguments_of(node: fx.Node) -> list[Any]:
    if not hasattr(node.target, "overloadpacket"):
        return list(node.args)
    rest = schema_of(node.target).arguments[len(node.args) :]  # type: ignore[arg-type]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


class _PartWriter:
    """One native part, for as long as operators are being added to it."""

    def __init__(self, whole: "_Partition") -> None:
        self._whole = whole
        self.g = Builder(self._name_of_symbol, whole.formats)
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[fx.Node] = []
        self._arrays: list[tuple[str, Layout | None]] = []
        self._array_count = 0
        self._symbols: dict[sympy.Symbol, Symbol] = {}

    def _name_of_symbol(self, symbol: sympy.Symbol) -> str:
        if symbol not in self._symbols:
            if (source := self._whole.sources.get(symbol)) is None:
                raise UnsupportedError("a size that depends on data")
            self._symbols[symbol] = self._whole.traced.symbols.get(
                symbol, Symbol(str(symbol), 0, None)
            )
            self.add_input(source)
        return self._symbols[symbol].name

    def add_input(self, node: fx.Node) -> None:
        if node in self.inputs:
            return
        example, shape = node.meta["val"], sizes_of(node)
        dtype = example.dtype if isinstance(example, Tensor) else torch.float32
        _require_plain(example)
        name_of(dtype)
        # Writing the sizes may bring in the inputs that give their symbols, and this one among them.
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
        return g.cast(value, computed_as(example.dtype))

    def value_of(self, node: fx.Node) -> Any:
        if _is_number(node):
            return sizes.expression_of(node.meta["val"])
        if node not in self.values:
            if node in self._whole.traced.tensors:
                self.values[node] = self._constant(node)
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
        if node.target not in LOWERINGS:
            raise UnsupportedError(str(node.target))
        g, given, example = self.g, _arguments_of(node), node.meta.get("val")
        arguments = [_plain_lists(fx.map_arg(x, self.value_of)) for x in given]
        several = isinstance(example, list | tuple)
        examples = example if several else [example]
        _require_plain(examples[0])
        g.result, g.arguments = example, fx.map_arg(given, lambda n: n.meta["val"])
        first = len(g.nodes)
        found = LOWERINGS[node.target](g, *arguments)
        results = [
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
        tables = (self.values, self._symbols, self.g.requirements)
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
            if _is_number(node):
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
        symbols = [
            {"name": s.name, "min": s.least} | ({} if s.greatest is None else {"max": s.greatest})
            for s in {each.name: each for each in self._symbols.values()}.values()
        ]
        text = g.text(
            symbols=symbols,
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
        )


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
        rows = g.reshape(matrix, (*shape[:-2], shape[-1], shape[-2]))
        return g.move_axis(rows, rows.rank - 1, rows.rank - 2)
    rows, columns = layout.matrix_shape
    channels = columns // (shape[2] * shape[3])
    filters = g.move_axis(g.reshape(matrix, (rows, *shape[2:], channels)), 3, 1)
    if layout.order == "filters":
        return filters
    by_group = g.reshape(filters, (layout.groups, shape[1], channels, *shape[2:]))
    return g.reshape(g.move_axis(by_group, 1, 2), shape)


class _Partition:
    """Native operators join the open part, until one that is not native needs a result of theirs."""

    def __init__(
        self, traced: Traced, formats: Mapping[str, Layout], quantized: Mapping[str, Layout]
    ) -> None:
        self.traced, self.formats, self.quantized = traced, formats, quantized
        self.names = _names_of_nodes(traced)
        self.sources: dict[sympy.Symbol, fx.Node] = {}
        """A tensor that PyTorch holds, whose shape gives the symbol."""
        self.constant: set[fx.Node] = set()
        """Native nodes that depend on no input. Each part that reads one has its own."""
        self.parts: list[Part] = []
        self.fallbacks: dict[str, None] = {}
        self._outer = fx.Graph()
        self._run, self._tensors = map(self._outer.placeholder, ("run_part", "tensors"))
        self._held = {
            node: self._outer.placeholder(f"x{i}") for i, node in enumerate(traced.inputs)
        }
        self._done: set[fx.Node] = set()
        self._open = _PartWriter(self)

    def _note_sizes(self, node: fx.Node) -> None:
        example = node.meta.get("val")
        if isinstance(example, Tensor) or node in self.traced.inputs:
            for size in filter(sizes.is_symbolic, sizes_of(node)):
                if len(size.free_symbols) == 1 and size.is_polynomial() and sympy.degree(size) == 1:
                    self.sources.setdefault(next(iter(size.free_symbols)), node)

    def _is_known(self, number: Any) -> bool:
        """Whether the inputs' shapes give it."""
        symbols = getattr(sizes.expression_of(number), "free_symbols", set())
        return bool(symbols <= self.traced.symbols.keys())

    def _require(self, condition: Any) -> None:
        try:
            self._open.g.require(condition)
        except UnsupportedError:
            raise ValueError(
                f"the trace holds only if {condition}, which a program cannot check: make fewer "
                "sizes dynamic"
            ) from None

    def _in_pytorch(self, node: fx.Node) -> fx.Node:
        """The node's value outside the parts."""
        if node in self._held and not (_is_number(node) and node in self.traced.inputs):
            return self._held[node]
        if node in self.traced.tensors:
            return self._outer.call_function(
                operator.getitem, (self._tensors, self.traced.tensors[node])
            )
        if node in self.traced.inputs:
            return self._outer.call_method("size", (self._held[node], 0))
        if node.op == "placeholder":
            return node.meta.get("val")  # type: ignore[return-value]
        if node.op == "get_attr" or _is_number(node):
            self._held[node] = self._outer.node_copy(node, self._in_pytorch)
        else:
            self._close(node)
        return self._held[node]

    def _close(self, *wanted: fx.Node) -> None:
        def is_read_later(node: fx.Node) -> bool:
            return any(user not in self._done for user in node.users)

        made = [
            node
            for node, value in self._open.values.items()
            if isinstance(value, Value) and not value.is_constant and is_read_later(node)
        ]
        outputs = [node for node in dict.fromkeys([*wanted, *made]) if node not in self._held]
        results = self._add_part({self.names[node]: node for node in outputs}, "")
        for position, node in enumerate(outputs):
            self._held[node] = self._outer.call_function(operator.getitem, (results, position))

    def _add_part(self, outputs: Mapping[str, fx.Node], notes: str) -> fx.Node:
        part, self._open = self._open, _PartWriter(self)
        self.parts.append(part.finish(outputs, notes))
        inputs = [self._held[node] for node in part.inputs]
        return self._outer.call_method("__call__", (self._run, len(self.parts) - 1, inputs))

    def _fall_back(self, node: fx.Node) -> None:
        if node.target is aten.as_strided.default:
            raise ValueError("the model calls as_strided on a view, whose memory a program lacks")
        if not self.parts:
            # The first part checks the inputs, so it goes before anything else reads them.
            self._close()
        self._held[node] = copy = self._outer.node_copy(node, self._in_pytorch)
        # A part's results are contiguous, whatever strides the trace saw.
        if node.target is aten.view.default:
            copy.target = aten.reshape.default
        if hasattr(node.target, "namespace") and node.target not in _CHECKS:
            self.fallbacks[str(node.target)] = None
        self._note_sizes(node)

    def _add(self, node: fx.Node) -> None:
        if node.target in _CHECKS:
            condition = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else True
            if not self._is_known(condition):
                self._fall_back(node)
            elif node.target is _CHECKS[0]:
                self._require(sizes.expression_of(condition))
        elif _is_number(node):
            # Sizes are worked out where they are needed, but reading a tensor's value is real work.
            if node.target is aten._local_scalar_dense.default or (
                node.target is operator.getitem and node.args[0] in self._held
            ):
                self._fall_back(node)
        elif (
            node.target is operator.getitem and node.args[0] in self._held
        ) or not self._open.try_to_add(node):
            self._fall_back(node)
        else:
            if self._is_constant(self._open.values[node]):
                self.constant.add(node)
            # A result of several is taken apart at once, so that no part ends in between.
            if isinstance(self._open.values[node], list):
                for user in node.users:
                    self._add(user)
                    self._done.add(user)

    @staticmethod
    def _is_constant(value: Any) -> bool:
        return all(
            x is None or x.is_constant for x in (value if isinstance(value, list) else [value])
        )

    def lower(self) -> Lowered:
        traced = self.traced
        for node in traced.inputs:
            self._note_sizes(node)
        for node in traced.inputs:
            try:
                self._open.add_input(node)
            except UnsupportedError as error:
                raise ValueError(
                    f"input {self.names[node]}: a program cannot take {error}"
                ) from None
        for condition in traced.requirements:
            self._require(condition)
        for node in traced.module.graph.nodes:
            if node.op in ("call_function", "call_module") and node not in self._done:
                self._add(node)
                self._done.add(node)
        if not self.parts:
            outputs = dict(zip(traced.signature.output_names(), traced.outputs, strict=True))
            self._add_part(outputs, traced.signature.text() or "")
            return Lowered(traced.signature, self.parts, traced.constants)
        results = [self._in_pytorch(node) for node in traced.outputs]
        if self._open.g.requirements or self._open.has_checks:
            self._close()
        self._outer.output(results)
        read = [n.args[1] for n in self._tensors.users]
        between = fx.GraphModule(traced.module, self._outer)
        return Lowered(
            traced.signature, self.parts, traced.constants, list(self.fallbacks), between, read
        )  # type: ignore[arg-type]


def lower(
    traced: Traced, tensors: Mapping[str, Tensor], formats: Mapping[str, Layout] | None = None
) -> Lowered:
    """`tensors` are the model's own. `formats` has, by name, what its float weights are to become."""
    layouts = ((name, Part.layout_of(tensor)) for name, tensor in tensors.items())
    quantized = {name: layout for name, layout in layouts if layout is not None}
    return _Partition(traced, {**(formats or {}), **quantized}, quantized).lower()
