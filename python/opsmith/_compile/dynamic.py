"""Which sizes of its inputs a trace holds for."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from opsmith import _torch_private as private
from opsmith._compile import keyed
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


def _lone_symbols(node: fx.Node) -> Iterator[tuple[int, sympy.Symbol]]:
    """The axes that can give a symbol its name. Symbols of one name are one size, so a sum of
    several names none of them."""
    for axis, size in enumerate(sizes_of(node)):
        if len(symbols := getattr(size, "free_symbols", ())) == 1:
            yield axis, next(iter(symbols))


def find_symbols(traced: Traced, dims: Sequence[Mapping[int, Any]]) -> bool:
    """Gives the trace its symbols and requirements. Returns whether they cover the named ranges."""
    examples, covered = [node.meta["val"] for node in traced.inputs], True
    for node, own in zip(traced.inputs, dims, strict=True):
        for axis, symbol in _lone_symbols(node):
            if symbol in traced.symbols:
                continue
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


def open_shapes(
    model: nn.Module, call: Any, dynamic_shapes: Any, ones_are_fixed: bool = False
) -> tuple[dict[int, Any], Any]:
    """What `dynamic_shapes` says of each tensor, by its `id`, and the shapes to export with. Those
    leave every size of keyed features open and, without `dynamic_shapes`, every other size too."""
    hidden = private.tree_map_only(keyed.is_traced, lambda _: None, call, keyed.is_traced)
    specs = private.dynamic_shapes_by_tensor(model, hidden[0], hidden[1], dynamic_shapes)
    shapes = torch.export.ShapesCollection()
    given = {id(x) for x in private.tree_leaves(hidden)}
    fixed = {id(x) for x in batches_of_one(call)} if ones_are_fixed else set()
    for x in private.tree_leaves(call):
        if not isinstance(x, Tensor) or id(x) in fixed:
            continue
        if dynamic_shapes is None or id(x) not in given:
            # An inner size of 1 is there to be broadcast.
            shapes[x] = {axis: Dim.AUTO for axis, n in enumerate(x.shape) if n != 1 or axis == 0}
        else:
            shapes[x] = dict.fromkeys(dims_of(x, specs.get(id(x))), Dim.AUTO)
    return specs, shapes.dynamic_shapes(model, *call)


def batches_of_one(call: Any) -> Iterator[Tensor]:
    for leaf in private.tree_leaves(call, keyed.is_traced):
        if keyed.is_traced(leaf) and leaf.stride() == 1:
            yield from (leaf.lengths(), leaf.hidden[0])
        elif isinstance(leaf, Tensor) and leaf.shape[:1] == (1,):
            yield leaf


def find_open_symbols(traced: Traced, dims: Sequence[Mapping[int, Any]]) -> None:
    """`find_symbols`, for a trace in which sizes of 1 stayed open."""
    nodes = [*traced.inputs, *traced.key_parts]
    examples = [node.meta["val"] for node in nodes]
    names = [re.sub(r"\W", "_", name, flags=re.ASCII) for name in traced.signature.input_names()]
    labels = dict(zip(traced.inputs, names, strict=True))
    batches = [sizes_of(n)[0] for n, part in traced.key_parts.items() if part.key is None]
    for node, own in itertools.zip_longest(nodes, dims):
        for axis, symbol in _lone_symbols(node):
            name = f"{labels[node]}_{axis}" if node in labels else f"ids_of_{node.name}"
            least, greatest = private.range_of(symbol, examples)
            own_symbol = Symbol("batch" if [symbol] == batches[:1] else name, least, greatest)
            known = traced.symbols.setdefault(symbol, own_symbol)
            if sizes_of(node)[axis] == symbol and (dim := (own or {}).get(axis)) is not None:
                known.least = max(known.least, dim.min or 0)
                limits = [n for n in (known.greatest, _greatest(dim)) if n is not None]
                known.greatest = min(limits, default=None)
    traced.requirements = private.guards_on(examples, set(traced.symbols), _squeezed(traced))


def _squeezed(traced: Traced) -> set[sympy.Symbol]:
    symbols = set()
    for node in traced.module.graph.nodes:
        if str(node.target).startswith("aten.squeeze"):
            given: Any = node.args
            sizes = sizes_of(given[0])
            axes = private.tree_leaves(given[1:]) if given[1:] and sizes else range(len(sizes))
            symbols |= {s for axis in axes for s in getattr(sizes[axis], "free_symbols", ())}
    return symbols


def past_size_one(traced: Traced, call: Any) -> Any:
    """The call with 2 for each size that the trace holds for only if it is 1, as when it viewed
    what it would otherwise copy. None if there is no such size. Only its shapes mean anything."""
    stuck = {s: 2 for s in traced.symbols if sympy.Eq(s, 1) in traced.requirements}
    if not stuck:
        return None
    given = {*traced.inputs, *traced.key_parts}
    nodes = [node for node in traced.module.graph.nodes if node in given]
    tensors = [x for x in private.tree_leaves(call) if isinstance(x, Tensor)]
    shapes = {id(x): sizes_of(node) for node, x in zip(nodes, tensors, strict=True)}
    values = _values_of(nodes, tensors)

    def grown(x: Tensor) -> Tensor:
        return x.new_zeros([int(sympy.sympify(n).subs(values | stuck)) for n in shapes[id(x)]])

    return private.tree_map_only(Tensor, grown, call)


def fixed_axes(traced: Traced, dims: Sequence[Mapping[int, Any]]) -> list[str]:
    """Of the axes that `dims` lists for each input, those that the trace has fixed."""
    names = traced.signature.input_names()
    return [
        f"axis {axis} of {name} at {sizes_of(node)[axis]}"
        for name, node, own in zip(names, traced.inputs, dims, strict=True)
        for axis in own
        if not getattr(sizes_of(node)[axis], "free_symbols", None)
    ]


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
    values = _values_of(traced.inputs, given)
    return all(count >= traced.symbols[symbol].least for symbol, count in values.items())


def _values_of(nodes: Sequence[fx.Node], inputs: Sequence[Tensor]) -> dict[sympy.Symbol, int]:
    pairs = (zip(sizes_of(n), x.shape, strict=True) for n, x in zip(nodes, inputs, strict=True))
    return {size: count for pair in pairs for size, count in pair if isinstance(size, sympy.Symbol)}


def _agree_at(traced: Traced, model: nn.Module, call: Any, chosen: Mapping[Any, int]) -> bool:
    examples = traced.signature.flatten(*call)
    values = {**_values_of(traced.inputs, examples), **chosen}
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
