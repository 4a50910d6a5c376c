"""Lowers a traced graph to native parts, between which PyTorch runs the other operators."""

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from opsmith._compile import sizes
from opsmith._compile.builder import Value
from opsmith._compile.lowered import Lowered, Part
from opsmith._compile.part_writer import IdCount, PartWriter, Whole, is_number
from opsmith._compile.sizes import UnsupportedError
from opsmith._compile.traced import Traced, sizes_of
from opsmith._weights.layout import Layout

aten = torch.ops.aten

_CHECKS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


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


def _key_part(whole: Tensor, lengths: Tensor, keys: int, key: int | None) -> Tensor:
    by_key = lengths.reshape(keys, len(lengths) // keys)
    if key is None:
        return by_key[0]
    return whole.narrow(0, int(by_key[:key].sum()), int(by_key[key].sum()))


class _Partition(Whole):
    """Native operators join the open part, until a fallback needs a result of theirs."""

    def __init__(
        self,
        traced: Traced,
        formats: Mapping[str, Layout],
        quantized: Mapping[str, Layout],
        tables: Mapping[str, str],
    ) -> None:
        super().__init__(traced, _names_of_nodes(traced), formats, quantized, tables)
        self.parts: list[Part] = []
        self.fallbacks: dict[str, None] = {}
        self._outer = fx.Graph()
        self._run, self._tensors = map(self._outer.placeholder, ("run_part", "tensors"))
        self._held = {
            node: self._outer.placeholder(f"x{i}") for i, node in enumerate(traced.inputs)
        }
        self._done: set[fx.Node] = set()
        self._open = PartWriter(self)

    def _note_sizes(self, node: fx.Node) -> None:
        example = node.meta.get("val")
        if isinstance(example, Tensor) or node in self.traced.inputs:
            for size in filter(sizes.is_symbolic, sizes_of(node)):
                if len(size.free_symbols) == 1 and size.is_polynomial() and sympy.degree(size) == 1:
                    self.sources.setdefault(next(iter(size.free_symbols)), node)

    def _note_counts(self) -> list[Any]:
        """Returns what must hold of the keys whose count of ids the trace has equated with some
        other size."""
        conditions = []
        for node, part in self.traced.key_parts.items():
            if part.key is None:
                continue
            size, count = (
                sizes_of(node)[0],
                IdCount(part.lengths, part.keys, part.key, part.key + 1),
            )
            if isinstance(size, sympy.Symbol) and size not in self.sources:
                self.counts.setdefault(size, count)
            if self.counts.get(size) != count:
                conditions.append(sympy.Eq(self.symbol_for(count), size))
        return conditions

    def _is_known(self, number: Any) -> bool:
        """Whether the inputs' shapes give it."""
        symbols: set[Any] = getattr(sizes.expression_of(number), "free_symbols", set())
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
        if node in self._held and not (is_number(node) and node in self.traced.inputs):
            return self._held[node]
        if node in self.traced.tensors:
            return self._outer.call_function(
                operator.getitem, (self._tensors, self.traced.tensors[node])
            )
        if node in self.traced.inputs:
            return self._outer.call_method("size", (self._held[node], 0))
        if (part := self.traced.key_parts.get(node)) is not None:
            given = (self._held[part.whole], self._held[part.lengths], part.keys, part.key)
            return self._outer.call_function(_key_part, given)
        if node.op == "placeholder":
            return node.meta.get("val")  # type: ignore[return-value]
        if node.op == "get_attr" or is_number(node):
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
        part, self._open = self._open, PartWriter(self)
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
        elif is_number(node):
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
        conditions = [*self._note_counts(), *traced.requirements]
        self._open.promise(traced.inputs)
        for node in traced.inputs:
            try:
                self._open.add_input(node)
            except UnsupportedError as error:
                raise ValueError(
                    f"input {self.names[node]}: a program cannot take {error}"
                ) from None
        for condition in conditions:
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
        read = [str(n.args[1]) for n in self._tensors.users]
        between = fx.GraphModule(traced.module, self._outer)
        return Lowered(
            traced.signature, self.parts, traced.constants, list(self.fallbacks), between, read
        )


def lower(
    traced: Traced,
    tensors: Mapping[str, Tensor],
    formats: Mapping[str, Layout] | None = None,
    tables: Mapping[str, str] | None = None,
) -> Lowered:
    """`tensors` are the model's own. By their names, `formats` says how to quantize its weights,
    and `tables` which are to be looked up as tables, and what those are called."""
    layouts = ((name, Part.layout_of(tensor)) for name, tensor in tensors.items())
    quantized = {name: layout for name, layout in layouts if layout is not None}
    return _Partition(traced, {**(formats or {}), **quantized}, quantized, tables or {}).lower()
