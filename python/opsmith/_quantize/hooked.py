"""Keeps modules that have hooks out of a trace, which would run the hooks once and never again."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn

from opsmith import _torch_private as private
from opsmith._ops.library import library, ops

# In a trace, this marks the tensors that go into such a module, and those that come out.
library.define("_hooked_call(int number, Tensor[] inputs, Tensor[] results) -> Tensor[]")
library.impl(
    "_hooked_call", lambda _, __, results: [x.clone() for x in results], "CompositeExplicitAutograd"
)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in private.tree_leaves(tree) if isinstance(x, Tensor)]


class _Call(nn.Module):
    """One call of a module, as a function of its tensors."""

    def __init__(self, module: nn.Module, arguments: Any) -> None:
        super().__init__()
        # A list keeps the module from counting as a child, which it already is of the model.
        self._called = [module]
        self._arguments = private.tree_map_only(Tensor, lambda _: _Call, arguments)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        args, kwargs = private.tree_map(lambda x: next(given) if x is _Call else x, self._arguments)
        return _tensors_in(self._called[0](*args, **kwargs))


@contextlib.contextmanager
def opaque(modules: Sequence[nn.Module]) -> Iterator[Callable[[fx.GraphModule], None]]:
    """A context for tracing. It gives a function that then makes the graph call these modules."""
    calls: list[_Call] = []

    def stand_in(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        results = module.forward(*args, **kwargs)
        calls.append(_Call(module, (args, kwargs)))
        marked = iter(
            ops._hooked_call(len(calls) - 1, _tensors_in((args, kwargs)), _tensors_in(results))
        )
        return private.tree_map_only(Tensor, lambda _: next(marked), results)

    def restore(traced: fx.GraphModule) -> None:
        marks = traced.graph.find_nodes(op="call_function", target=ops._hooked_call.default)
        for mark in marks:
            number, inputs, _ = mark.args
            traced.add_module(f"hooked_{number}", calls[number])
            with traced.graph.inserting_before(mark):
                call = traced.graph.call_module(f"hooked_{number}", (inputs,))
            mark.replace_all_uses_with(call, propagate_meta=True)
            traced.graph.erase_node(mark)
        if marks:
            traced.graph.eliminate_dead_code()

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(private.called_as(module, functools.partial(stand_in, module)))
        yield restore
