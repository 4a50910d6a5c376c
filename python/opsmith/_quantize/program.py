"""A traced graph as a plain list of calls. Unlike a `GraphModule`, it is pickled as it stands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from torch import fx, nn


@dataclass(frozen=True, slots=True)
class _Slot:
    number: int


@dataclass(frozen=True, slots=True)
class _Call:
    function: Callable[..., Any] | str
    """Or the name of a method of the first argument."""
    arguments: list[Any]
    keywords: dict[str, Any]
    result: int
    last_reads: list[int]


class Program:
    _members: Mapping[int, str] = MappingProxyType({})
    """The model's own tensors. Each call looks them up, because loading may replace them."""

    def __init__(self, root: nn.Module, graph: fx.Graph, model: nn.Module) -> None:
        nodes = list(graph.nodes)
        numbers = {node: number for number, node in enumerate(nodes)}

        def template(argument: Any) -> Any:
            return _filled(
                argument, lambda leaf: _Slot(numbers[leaf]) if isinstance(leaf, fx.Node) else leaf
            )

        self._inputs = [numbers[node] for node in nodes if node.op == "placeholder"]
        own = {name for name, _ in chain(model.named_parameters(), model.named_buffers())}
        read = {numbers[node]: str(node.target) for node in nodes if node.op == "get_attr"}
        self._model, self._members = model, {n: name for n, name in read.items() if name in own}
        self._start = [
            attrgetter(read[n])(root) if n in read and n not in self._members else None
            for n in range(len(nodes))
        ]
        self._output = template(nodes[-1].args[0])
        self._calls = [
            _Call(
                root.get_submodule(node.target) if node.op == "call_module" else node.target,
                template(list(node.args)),
                template(node.kwargs),
                numbers[node],
                [numbers[read] for read in node.all_input_nodes if max(read.users) is node],
            )
            for node in nodes
            if node.op.startswith("call_")
        ]

    def __call__(self, *inputs: Any) -> Any:
        values = list(self._start)
        for number, name in self._members.items():
            values[number] = attrgetter(name)(self._model)
        for number, value in zip(self._inputs, inputs, strict=True):
            values[number] = value

        def read(leaf: Any) -> Any:
            return values[leaf.number] if type(leaf) is _Slot else leaf

        for call in self._calls:
            function = call.function
            arguments = [
                values[x.number] if type(x) is _Slot else _filled(x, read) for x in call.arguments
            ]
            if isinstance(function, str):
                function = getattr(arguments.pop(0), function)
            values[call.result] = function(
                *arguments, **(call.keywords and _filled(call.keywords, read))
            )
            for number in call.last_reads:
                values[number] = None
        return _filled(self._output, read)


def _filled(template: Any, read: Callable[[Any], Any]) -> Any:
    if type(template) is tuple:
        return tuple([_filled(x, read) for x in template])
    if isinstance(template, list):
        return [_filled(x, read) for x in template]
    if isinstance(template, dict):
        return {key: _filled(x, read) for key, x in template.items()}
    if isinstance(template, slice):
        return slice(*_filled([template.start, template.stop, template.step], read))
    return read(template)
