"""Traces a model with `torch.export`, down to the operators that can be lowered."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from opsmith import _torch_private as private
from opsmith._compile import dynamic
from opsmith._compile.aliases import with_own_memory
from opsmith._compile.lowering import LOWERINGS
from opsmith._compile.signature import Signature
from opsmith._compile.traced import Traced, tensors_of
from opsmith._torch_private import tree_map_only
from opsmith._weights.products import dequantized
from opsmith._weights.tensor import QuantizedWeight

aten = torch.ops.aten

# Export's own decompositions leave these, and they are easier lowered in parts.
_ALSO_DECOMPOSED = (
    aten.grid_sampler_2d, aten.col2im, aten.im2col, aten.upsample_bicubic2d,
    aten.linalg_vector_norm, aten._weight_norm_interface, aten.upsample_linear1d,
    aten.upsample_trilinear3d, aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d,
)  # fmt: skip


class ChangesItsStateError(ValueError):
    def __init__(self, name: str, training: bool) -> None:
        hint = "; call model.eval() first" if training else ""
        super().__init__(
            f"the model changes its own {name!r} in each call, which a program cannot{hint}"
        )
        self.name = name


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
    with torch.inference_mode(False), torch.no_grad(), _with_float_weights(model):
        separate = with_own_memory(tensors_of(model).values())
        call = tree_map_only(Tensor, separate, (tuple(args), _in_declared_order(model, kwargs)))
        model = _with_each_argument_named(model, call[1])
        specs = private.dynamic_shapes_by_tensor(model, call[0], call[1], dynamic_shapes)
        errors = []
        for examples, shapes in dynamic.attempts(call, dynamic_shapes, specs):
            try:
                traced = _exported(model, examples[0], examples[1], shapes)
            except ChangesItsStateError:
                raise
            except Exception as error:  # The model's own code may fail in any way.
                errors.append(error)
                continue
            given = traced.signature.flatten(*call)
            dims = [dynamic.dims_of(x, specs.get(id(x))) for x in given]
            if dynamic.find_symbols(traced, dims) and (
                dynamic.settle_size_one(traced, model if tries_size_one else None, examples, given)
            ):
                return traced
    raise errors[0] if errors else ValueError("the model does not hold for these dynamic shapes")


def _in_declared_order(model: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """C++ passes inputs by position, so their order must not be that of a tokenizer's results."""
    declared = inspect.signature(model.forward).parameters
    return {name: kwargs[name] for name in (*declared, *kwargs) if name in kwargs}


def _with_each_argument_named(model: nn.Module, kwargs: Mapping[str, Any]) -> nn.Module:
    """Export cannot give dynamic shapes to what a `**kwargs` parameter takes."""
    twin: nn.Module = private.shallow_copy(model)
    own = twin.forward
    declared = [p for p in inspect.signature(own).parameters.values() if p.kind != p.VAR_KEYWORD]
    others = [name for name in kwargs if name not in {p.name for p in declared}]
    if not others:
        return model

    def forward(*args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs)

    named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in others]
    vars(forward)["__signature__"] = inspect.Signature([*declared, *named])
    vars(twin)["forward"] = forward
    return twin


def _exported(model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Traced:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec.*", FutureWarning)
        exported = torch.export.export(
            model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
        exported = exported.run_decompositions(dict(_decompositions()))
        return _described(private.without_effect_tokens(exported), model, args, kwargs)


def _described(
    exported: torch.export.ExportedProgram, model: nn.Module, args: Any, kwargs: Any
) -> Traced:
    graph, specs = exported.graph, exported.graph_signature
    # These checked types and devices, which a program fixes at its inputs.
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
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
    for result, spec in zip(graph.output_node().args[0], specs.output_specs, strict=True):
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
    outputs = [
        node
        for node, value in zip(results, examples(results), strict=True)
        if Signature.varies(value)
    ]
    return Traced(
        exported.graph_module, signature, inputs, tensors, constants, [*outputs, *changed.values()]
    )


def _positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"argument {i}" for i in range(len(names), count)]
