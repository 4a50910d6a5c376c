"""`torch.compile(model, backend="opsmith")`. The package's entry points name this module."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from opsmith import _torch_private as private
from opsmith._compile import partition, tracing
from opsmith._compile.aliases import ResultLayouts, first_overlap
from opsmith._compile.following import Following, Traces, compiling
from opsmith._compile.lowered import Lowered
from opsmith._compile.progress import progress
from opsmith._compile.traced import tensors_of
from opsmith._ops.graph import run_program
from opsmith._weights.tensor import QuantizedWeight


class _WithWeights(nn.Module):
    """The compiler hands a model's weights over as arguments. Here they are the module's own."""

    def __init__(self, graph: fx.GraphModule, weights: dict[str, Tensor], count: int) -> None:
        super().__init__()
        self.inner, self.names = graph, [f"weight{i}" for i in range(count)]
        for name, weight in weights.items():
            self.register_buffer(name, weight.detach())

    def forward(self, *inputs: Any) -> Any:
        given = iter(inputs)
        return self.inner(
            *(getattr(self, n) if hasattr(self, n) else next(given) for n in self.names)
        )


def _is_a_float(node: fx.Node) -> bool:
    example = node.meta["example_value"]
    is_scalar = (
        isinstance(example, Tensor) and example.dim() == 0 and example.dtype == torch.float64
    )
    return is_scalar and all(user.target == "item" for user in node.users)


def _is_known(argument: Any) -> bool:
    """Whether it depends on no tensor that the caller gives."""
    if not isinstance(argument, fx.Node):
        return True
    seen, waiting = {argument}, [argument]
    while waiting:
        node = waiting.pop()
        if node.op == "placeholder" and not private.is_a_models_own(node):
            return False
        waiting += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return True


def _is_only_a_table(node: fx.Node) -> bool:
    """Lookups read a few of its rows, so it is cheaper as an input than as a weight to watch."""

    def looks_up(user: fx.Node) -> bool:
        if user.target in (nn.functional.embedding, nn.functional.embedding_bag):
            return user.args[1:2] == (node,)
        # Indexing by a tensor is a lookup too. A slice may be on its way to becoming a layer.
        selects = user.target in (operator.getitem, torch.index_select, "index_select")
        return selects and user.args[:1] == (node,) and not _is_known(user.args[-1])

    is_plain = not isinstance(node.meta["example_value"], QuantizedWeight)
    return is_plain and all(map(looks_up, node.users))


class _CompiledGraph:
    """One of the compiler's graphs. Its guards have checked the shapes and types. Modules of one
    class share a graph, so each set of weights has a program of its own."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph = graph
        nodes = graph.graph.find_nodes(op="placeholder")
        self._examples = [node.meta["example_value"] for node in nodes]
        results: Any = graph.graph.output_node().args[0]
        examples = [getattr(node, "meta", {}).get("example_value") for node in results]
        self._layouts = ResultLayouts(self._examples, examples)
        self._weights = [i for i, node in enumerate(nodes) if private.is_a_models_own(node)]
        # With dynamic shapes, a float such as a norm's epsilon comes as a tensor that is only read
        # with `item`. It is put back, and a trace is then for one value of it.
        self._floats = [i for i, node in enumerate(nodes) if _is_a_float(node)]
        for position in self._floats:
            for reader in list(nodes[position].users):
                reader.replace_all_uses_with(nodes[position])
                graph.graph.erase_node(reader)
            self._examples[position] = None
        graph.recompile()
        self._weights = [
            i for i in self._weights if i not in self._floats and not _is_only_a_table(nodes[i])
        ]
        self._traces = Traces()
        self._programs: Any = WeakIdKeyDictionary()

    def _split(self, arguments: Sequence[Any]) -> tuple[dict[str, Tensor], list[Any]]:
        weights = {f"weight{i}": arguments[i] for i in self._weights}
        return weights, [x for i, x in enumerate(arguments) if f"weight{i}" not in weights]

    def _lower(self, arguments: Sequence[Any]) -> Lowered:
        def dynamic(example: Any) -> Any:
            if isinstance(example, Tensor):
                return [dynamic(size) or torch.export.Dim.STATIC for size in example.shape]
            return torch.export.Dim.AUTO if isinstance(example, torch.SymInt) else None

        weights, inputs = self._split(arguments)
        shapes = (tuple(map(dynamic, self._split(self._examples)[1])),) if inputs else None
        model = _WithWeights(self._graph, weights, len(arguments))
        try:
            with progress() as stage:
                stage("tracing the model")
                traced = tracing.trace(model, inputs, {}, shapes, tries_size_one=False)
        except tracing.ChangesItsStateError as error:
            # What the model writes to is an input like any other.
            self._weights = [i for i in self._weights if f"weight{i}" != error.name]
            if len(self._weights) == len(weights):
                raise
            return self._lower(arguments)
        return partition.lower(traced, tensors_of(model))

    def __call__(self, *arguments: Any) -> Any:
        arguments = tuple(x.item() if i in self._floats else x for i, x in enumerate(arguments))
        with compiling:
            found = self._traces.find(self._split(arguments)[1], {})
            lowered = found[0] if found else self._traces.add(self._lower(arguments))
            weights, given = self._split(arguments)
            inputs = found[1] if found else lowered.signature.flatten(given, {})
            tensors = weights | lowered.constants
            programs = self._programs.setdefault(next(iter(weights.values()), self), {})
            program = programs.get(id(lowered))
            if program is None or program.lowered is not lowered:
                program = programs[id(lowered)] = Following(lowered, tensors)
            handles = program.handles_for(tensors, None)
        if first_overlap(lowered.signature.changed, [*inputs, *weights.values()]):
            # The write must show in the other tensor too, which takes PyTorch's own operators.
            return self._graph(*arguments)
        # A weight that wants a gradient makes a backward pass raise, instead of passing it by.
        trained = (x for x in weights.values() if x.requires_grad and torch.is_grad_enabled())
        anchor = next(trained, None)
        assert handles is not None, "the compiler's guards have checked the weights' types"
        results = lowered.run(lambda i, x: run_program(handles[i], x, anchor), tensors, inputs)
        return self._layouts.restore(arguments, results)


def backend(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    return _CompiledGraph(graph)
