"""Traces a model with `torch.export`, down to the operators that can be lowered."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from opsmith import _torch_private as private
from opsmith._compile import sizes
from opsmith._compile.lowering import LOWERINGS
from opsmith._compile.signature import Signature
from opsmith._torch_private import tree_leaves, tree_map_only
from opsmith._weights.products import dequantized
from opsmith._weights.tensor import QuantizedWeight

aten = torch.ops.aten

# Export's own decompositions leave these, and they are easier lowered in parts.
_ALSO_DECOMPOSED = (
    aten.grid_sampler_2d, aten.col2im, aten.im2col, aten.upsample_bicubic2d, aten.var_mean,
    aten.linalg_vector_norm, aten._weight_norm_interface, aten.upsample_linear1d,
    aten.upsample_trilinear3d, aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d,
    aten.erfc, aten.exp2, aten.fmin, aten.fmax, aten.hypot, aten.copysign,
)  # fmt: skip


@dataclass
class Symbol:
    name: str
    least: int
    greatest: int | None


@dataclass
class Traced:
    module: fx.GraphModule
    signature: Signature
    inputs: list[fx.Node]
    """The tensors and sizes that a call gives, in the signature's order."""
    tensors: dict[fx.Node, str]
    """The names of the model's own tensors, and of those in `constants`."""
    constants: dict[str, Tensor]
    outputs: list[fx.Node]
    """The signature's results, and then the new values of the inputs that the model changes."""
    symbols: dict[sympy.Symbol, Symbol] = field(default_factory=dict)
    requirements: list[Any] = field(default_factory=list)


class ChangesItsStateError(ValueError):
    def __init__(self, name: str, training: bool) -> None:
        hint = "; call model.eval() first" if training else ""
        super().__init__(f"the model changes its own {name!r} in each call, which a program cannot{hint}")
        self.name = name


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = (model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {name: tensor for each in named for name, tensor in each}


@contextlib.contextmanager
def _with_float_weights(model: nn.Module) -> Iterator[None]:
    """A quantized layer with a plain weight calls PyTorch's own function, which is what is lowered.
    The program then reads the codes in the plain weight's place."""
    held = [
        (members, name, weight)
        for module in model.modules()
        for members in private.members_of(module)
        for name, weight in members.items()
        if type(weight) is QuantizedWeight
    ]
    plain: dict[int, Tensor] = {}
    try:
        for members, name, weight in held:
            if id(weight) not in plain:
                plain[id(weight)] = nn.Parameter(dequantized(weight), False)
            members[name] = plain[id(weight)]
        yield
    finally:
        for members, name, weight in held:
            members[name] = weight


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = {**torch.export.default_decompositions(), **private.decompositions_of(_ALSO_DECOMPOSED)}
    return {operator: rule for operator, rule in table.items() if operator not in LOWERINGS}


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    *,
    tries_size_one: bool = True,
) -> Traced:
    """With `tries_size_one`, it also calls the model, to learn which dynamic sizes may be 1."""
    # Export takes two arguments that are one tensor for one input.
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (tuple(args), dict(kwargs)))
    leaves = tree_leaves((args, kwargs))
    ones = dynamic_shapes is not None and any(1 in x.shape for x in leaves if isinstance(x, Tensor))
    with torch.inference_mode(False), torch.no_grad(), _with_float_weights(model):
        with private.keeping_sizes_of_one_symbolic(ones), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec.*", FutureWarning)
            exported = torch.export.export(
                model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            ).run_decompositions(dict(_decompositions()))
        traced = _described(exported, model, args, kwargs)
        specs = private.dynamic_shapes_by_tensor(model, args, kwargs, dynamic_shapes)
        _find_symbols(traced, [specs.get(id(x)) for x in traced.signature.flatten(args, kwargs)])
        for symbol, known in traced.symbols.items():
            if known.least < 2 and not (
                tries_size_one and _is_right_at_one(traced, model, args, kwargs, symbol)
            ):
                known.least = 2
    return traced


def _described(
    exported: torch.export.ExportedProgram, model: nn.Module, args: Any, kwargs: Any
) -> Traced:
    graph, specs = exported.graph, exported.graph_signature
    placeholders = list(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
    given = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    tensors = {node: str(spec.target) for node, spec in placeholders if node not in given}
    own = tensors_of(model)
    constants = {name: exported.constants[name] for name in tensors.values() if name not in own}
    if not all(isinstance(value, Tensor) for value in constants.values()):
        raise ValueError("the model holds a TorchScript object, which a program cannot")

    def varies(node: Any) -> bool:
        return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor | torch.SymInt)

    inputs = list(filter(varies, given))
    results, changed = [], {}
    for result, spec in zip(graph.output_node().args[0], specs.output_specs, strict=True):  # type: ignore[arg-type]
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            changed[[node.name for node in inputs].index(str(spec.target))] = result
        else:
            raise ChangesItsStateError(str(spec.target), model.training)

    def examples(nodes: Sequence[Any]) -> list[Any]:
        return [node.meta.get("val") if isinstance(node, fx.Node) else node for node in nodes]

    signature = Signature.of(
        _positional_names(model, len(args)),
        exported.call_spec.in_spec.unflatten(examples(given)),
        exported.call_spec.out_spec.unflatten(examples(results)),
        list(changed),
    )
    outputs = [node for node, value in zip(results, examples(results), strict=True) if Signature.varies(value)]
    return Traced(
        exported.graph_module, signature, inputs, tensors, constants, [*outputs, *changed.values()]
    )


def _positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"argument {i}" for i in range(len(names), count)]


def sizes_of(node: fx.Node) -> list[Any]:
    """Those of an input. An input that is itself a size travels as a tensor [size, 0]."""
    example = node.meta["val"]
    shape = example.shape if isinstance(example, Tensor) else (example, 0)
    return [sizes.expression_of(size) for size in shape]


def _find_symbols(traced: Traced, specs: Sequence[Any]) -> None:
    """`specs` has what `dynamic_shapes` says of each input."""
    examples = [node.meta["val"] for node in traced.inputs]
    for node, spec in zip(traced.inputs, specs, strict=True):
        dims = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec or {}
        for axis, size in enumerate(sizes_of(node)):
            for symbol in getattr(size, "free_symbols", set()) - traced.symbols.keys():
                dim = dims.get(axis, dims.get(axis - len(sizes_of(node))))
                dim = getattr(dim, "root", dim)
                name = getattr(dim, "__name__", "?")
                if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                    name = f"{node.name}_{axis}"
                least, greatest = private.range_of(symbol, examples)
                # Export raises the least size to 2 on its own, which `trace` then puts to the test.
                wanted = getattr(dim, "min", None)
                least = least if least > 2 else 0 if wanted is None else wanted
                traced.symbols[symbol] = Symbol(name, least, greatest)
    traced.requirements = private.guards_on(examples, set(traced.symbols))


def _is_right_at_one(traced: Traced, model: nn.Module, args: Any, kwargs: Any, symbol: Any) -> bool:
    """Export never asks whether a size is 1, although `squeeze()` and many a branch depend on it. So
    the model and its trace are compared on the examples, cut down to that size."""
    given = traced.signature.flatten(args, kwargs)
    values = {
        size: count
        for node, x in zip(traced.inputs, given, strict=True)
        for size, count in zip(sizes_of(node), x.shape, strict=True)
        if isinstance(size, sympy.Symbol)
    } | {symbol: 1}
    try:
        cut = [
            x[tuple(slice(int(sympy.sympify(size).subs(values))) for size in sizes_of(node))]
            for node, x in zip(traced.inputs, given, strict=True)
        ]
        own = tensors_of(model) | traced.constants
        feed: dict[fx.Node, Any] = {node: own[name] for node, name in traced.tensors.items()}
        for node, x in zip(traced.inputs, cut, strict=True):
            feed[node] = x.contiguous() if isinstance(node.meta["val"], Tensor) else len(x)
        nodes = traced.module.graph.find_nodes(op="placeholder")
        with torch.random.fork_rng([]):
            found = traced.module(*(feed.get(node, node.meta.get("val")) for node in nodes))
        found = found[len(traced.signature.changed) :]
        arguments = traced.signature.unflatten([x.clone(memory_format=torch.contiguous_format) for x in cut])
        with torch.random.fork_rng([]):
            expected = tree_leaves(model(*arguments[0], **arguments[1]))
        for a, b in zip(found, expected, strict=True):
            if not isinstance(b, Tensor):
                torch.testing.assert_close(a, b) if isinstance(b, int | float) else None
            else:
                scale = float(b.nan_to_num(0, 0, 0).abs().max()) if b.is_floating_point() and b.numel() else 0
                room = 1e-3 if b.element_size() > 2 else 5e-2
                torch.testing.assert_close(a, b, rtol=0, atol=room * scale, equal_nan=True)
    except Exception:  # The model's own code may fail in any way at that size.
        return False
    return True
