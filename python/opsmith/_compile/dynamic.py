"""Which sizes of its inputs a trace holds for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim

from opsmith import _torch_private as private
from opsmith._compile.traced import Symbol, Traced, sizes_of, tensors_of


def dims_of(x: Tensor, spec: Any) -> dict[int, Any]:
    """By axis, the `Dim`s of the sizes that may vary."""
    given = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec or {}
    fixed = (None, Dim.STATIC)
    return {
        axis % x.dim(): dim
        for axis, dim in given.items()
        if dim not in fixed and type(dim) is not int
    }


def attempts(call: Any, dynamic_shapes: Any, specs: Mapping[int, Any]) -> Iterator[tuple[Any, Any]]:
    """Examples and dynamic shapes to export with, until one pair works. `specs` has what the shapes
    say of each tensor, by its `id`."""

    def grown(x: Tensor) -> Tensor:
        ones = [axis for axis in dims_of(x, specs.get(id(x))) if x.size(axis) == 1]
        return x.repeat([1 + (axis in ones) for axis in range(x.dim())]) if ones else x

    def as_hint(dim: Any) -> Any:
        return Dim.DYNAMIC(min=dim.min, max=_greatest(dim)) if type(dim) is Dim else dim

    # Export takes a size of 1 for a constant, and a batch of 1 is the usual example.
    larger = private.tree_map_only(Tensor, grown, call)
    yield larger, dynamic_shapes
    # Export also refuses a named range in which some tensor's strides could change.
    if any(type(dim) is Dim for dim in private.tree_leaves(dynamic_shapes)):
        yield larger, private.tree_map(as_hint, dynamic_shapes)
    pairs = zip(private.tree_leaves(larger), private.tree_leaves(call), strict=True)
    if any(a is not b for a, b in pairs):
        yield call, dynamic_shapes


def _greatest(dim: Any) -> int | None:
    greatest = getattr(dim, "max", None)
    return greatest if isinstance(greatest, int) else None


def find_symbols(traced: Traced, dims: Sequence[Mapping[int, Any]]) -> bool:
    """Gives the trace its symbols and requirements. Returns whether they cover the named ranges."""
    examples, covered = [node.meta["val"] for node in traced.inputs], True
    for node, own in zip(traced.inputs, dims, strict=True):
        for axis, size in enumerate(sizes_of(node)):
            for symbol in getattr(size, "free_symbols", set()) - traced.symbols.keys():
                dim = getattr(own.get(axis), "root", own.get(axis))
                least, greatest = private.range_of(symbol, examples)
                # Export raises the least size to 2 on its own. `settle_size_one` tests that.
                least = least if least > 2 else getattr(dim, "min", None) or 0
                name = f"{node.name}_{axis}"
                if type(dim) is Dim:
                    covered &= least <= max(dim.min, 2) and greatest == _greatest(dim)
                    name = dim.__name__ if re.fullmatch(r"\w+", dim.__name__, re.ASCII) else name
                traced.symbols[symbol] = Symbol(name, least, greatest)
    traced.requirements = private.guards_on(examples, set(traced.symbols))
    return covered


def settle_size_one(
    traced: Traced, model: nn.Module | None, call: Any, given: Sequence[Tensor]
) -> bool:
    """Export never asks whether a size is 1, although many a branch depends on it. So the model and
    its trace are compared on the examples in `call`, cut down to that size. Without a model, no
    size may be 1. Returns whether the trace still takes the inputs that were `given`."""
    for name in {symbol.name for symbol in traced.symbols.values() if symbol.least < 2}:
        alike = [symbol for symbol, known in traced.symbols.items() if known.name == name]
        if model is None or not _agree_at(traced, model, call, dict.fromkeys(alike, 1)):
            for symbol in alike:
                traced.symbols[symbol].least = 2
    return all(count >= traced.symbols[s].least for s, count in _values_of(traced, given).items())


def _values_of(traced: Traced, inputs: Sequence[Tensor]) -> dict[sympy.Symbol, int]:
    pairs = (
        zip(sizes_of(n), x.shape, strict=True) for n, x in zip(traced.inputs, inputs, strict=True)
    )
    return {size: count for pair in pairs for size, count in pair if isinstance(size, sympy.Symbol)}


def _agree_at(traced: Traced, model: nn.Module, call: Any, chosen: Mapping[Any, int]) -> bool:
    examples = traced.signature.flatten(*call)
    values = {**_values_of(traced, examples), **chosen}
    own = tensors_of(model) | traced.constants
    feed: dict[Any, Any] = {node: own[name] for node, name in traced.tensors.items()}
    try:
        cut = [
            x[tuple(slice(int(sympy.sympify(size).subs(values))) for size in sizes_of(node))]
            for node, x in zip(traced.inputs, examples, strict=True)
        ]
        for node, x in zip(traced.inputs, cut, strict=True):
            feed[node] = x.clone() if isinstance(node.meta["val"], Tensor) else len(x)
        nodes = traced.module.graph.find_nodes(op="placeholder")
        args, kwargs = traced.signature.unflatten([x.clone() for x in cut])
        with torch.random.fork_rng([]):
            found = traced.module(*(feed.get(node, node.meta.get("val")) for node in nodes))
        with torch.random.fork_rng([]):
            expected = private.tree_leaves(model(*args, **kwargs))
        return all(
            _close(a, b)
            for a, b in zip(found[len(traced.signature.changed) :], expected, strict=True)
        )
    except Exception:  # The model's own code may fail in any way at that size.
        return False


def _close(found: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(found == expected)
    room = 0.0
    if expected.is_floating_point() and expected.numel():
        share = 1e-3 if expected.element_size() > 2 else 5e-2
        room = share * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, 0, room, True)
