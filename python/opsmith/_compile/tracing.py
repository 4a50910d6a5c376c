"""Traces a model with `torch.export`, down to the operators that can be lowered."""

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind

from opsmith import _torch_private as private
from opsmith._compile import dynamic, keyed
from opsmith._compile.aliases import with_own_memory
from opsmith._compile.lowering import lowering_of
from opsmith._compile.lowering.table import COMPOSITES
from opsmith._compile.signature import Signature
from opsmith._compile.traced import KeyPart, Traced, tensors_of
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


def _checked_one_hot(classes: Tensor, num_classes: int = -1) -> Any:
    """PyTorch 2.11's decomposition gives a row of zeros for a class that is out of range."""
    count: Any = classes.max().item() + 1 if num_classes == -1 else num_classes
    for holds, demand in (
        (classes >= 0, "non-negative"),
        (classes < count, "smaller than num_classes"),
    ):
        aten._assert_async.msg(holds.all(), f"one_hot: Class values must be {demand}.")
    return (classes[..., None] == torch.arange(count, device=classes.device)).long()


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = {**torch.export.default_decompositions(), **private.decompositions_of(_ALSO_DECOMPOSED)}
    table[aten.one_hot.default] = _checked_one_hot
    return {
        each: rule
        for each, rule in table.items()
        if not lowering_of(each) or each.name() in COMPOSITES
    }


def _can_be_lowered(graph: fx.Graph) -> bool:
    """No operator that writes in place has a lowering, so such a graph is also functional."""
    others = (operator.getitem, aten.sym_size.int, aten._assert_tensor_metadata.default)
    calls = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
    return all(node.target in others or lowering_of(node.target) for node in calls)


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    *,
    tries_size_one: bool = True,
    may_skip_decompositions: bool = False,
) -> Traced:
    """With `tries_size_one`, it also calls the model, to learn which dynamic sizes may be 1.

    `may_skip_decompositions` is quicker. It is for a caller that takes no fallbacks, and does not
    rely on the names of nodes.
    """
    with torch.inference_mode(False), torch.no_grad(), _with_float_weights(model):
        separate = with_own_memory(tensors_of(model).values())
        call = tree_map_only(Tensor, separate, (tuple(args), _in_declared_order(model, kwargs)))
        model = _with_each_argument_named(model, call[1])
        specs = private.dynamic_shapes_by_tensor(model, call[0], call[1], dynamic_shapes)
        errors = []
        for examples, shapes in dynamic.attempts(call, dynamic_shapes, specs):
            try:
                traced = _exported(model, examples[0], examples[1], shapes, may_skip_decompositions)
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


def trace_for_any_batch(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Traced:
    """For a recommender, whose sizes all are dynamic unless `dynamic_shapes` says which.

    Its inputs cannot be cut down or repeated, since ids and offsets must agree. So this does not
    try a size of 1, as `trace` does, but has export note every branch on one.
    """
    with torch.inference_mode(False), torch.no_grad(), _with_float_weights(model):
        call = (tuple(args), _in_declared_order(model, kwargs))
        if any(map(keyed.is_keyed, private.tree_leaves(call, keyed.is_keyed))):
            from opsmith._compile.traced_features import TracedFeatures

            call = tree_map_only(keyed.is_keyed, TracedFeatures.of, call, keyed.is_keyed)
        call = tree_map_only(Tensor, with_own_memory(tensors_of(model).values()), call)
        model = _with_each_argument_named(model, call[1])
        with private.sizes_of_one_stay_open():
            try:
                traced = _open_trace(model, call, dynamic_shapes)
            except RuntimeError:
                if not any(True for _ in dynamic.batches_of_one(call)):
                    raise
                # The model may broadcast a batch of 1, as of one user against many candidates.
                return _open_trace(model, call, dynamic_shapes, ones_are_fixed=True)
            if (larger := dynamic.past_size_one(traced, call)) is not None:
                return _open_trace(model, larger, dynamic_shapes)
            return traced


def _open_trace(
    model: nn.Module, call: Any, dynamic_shapes: Any, ones_are_fixed: bool = False
) -> Traced:
    specs, shapes = dynamic.open_shapes(model, call, dynamic_shapes, ones_are_fixed)
    traced = _exported(model, call[0], call[1], shapes)
    given = traced.signature.flatten(*call)
    dims = [dynamic.dims_of(x, specs.get(id(x))) for x in given]
    dynamic.find_open_symbols(traced, dims)
    advice = "A size becomes a constant where Python needs a number, as in int() or range()"
    named = [{axis: dim for axis, dim in own.items() if dim != Dim.AUTO} for own in dims]
    if fixed := dynamic.fixed_axes(traced, named):
        raise ValueError(f"the model fixes {fixed[0]}, which is to be dynamic. {advice}")
    batches = [{0: None} if x.dim() > 0 and len(x) > 1 else {} for x in given]
    is_open = dynamic_shapes is None and not ones_are_fixed
    if is_open and (fixed := dynamic.fixed_axes(traced, batches)):
        warnings.warn(
            f"the model fixes {fixed[0]}, so its program refuses any other size. {advice}. If that "
            "is intended, say with dynamic_shapes which sizes vary",
            stacklevel=2,
        )
    return traced


@contextlib.contextmanager
def _with_symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python's `len` must give an int, which would fix a size at the example's. So the files that
    define the model get another for a while, which is the same for all but a traced tensor."""

    def symbolic_len(x: Any) -> Any:
        return x.size(0) if isinstance(x, Tensor) and x.dim() > 0 else len(x)

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            names = getattr(inspect.unwrap(type(module).forward), "__globals__", {"len": None})
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = symbolic_len
                undo.callback(names.pop, "len")
        yield


@contextlib.contextmanager
def _without_new_attributes(model: nn.Module) -> Iterator[None]:
    """What a model caches in its first call would be left holding a fake tensor."""
    before = [(own, set(own)) for m in model.modules() for own in (vars(m), *private.members_of(m))]
    try:
        yield
    finally:
        for own, names in before:
            for name in own.keys() - names:
                del own[name]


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


def _exported(
    model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, may_skip: bool = False
) -> Traced:
    with warnings.catch_warnings(), _without_new_attributes(model), _with_symbolic_len(model):
        warnings.filterwarnings("ignore", ".*LeafSpec.*", FutureWarning)
        exported = torch.export.export(
            model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
        if not (may_skip and _can_be_lowered(exported.graph)):
            with private.keeping_checks_of_linalg(), private.not_comparing_views():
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

    key_parts = _key_parts(given, (args, kwargs))
    inputs = [node for node in given if varies(node) and node not in key_parts]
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

    returned = exported.call_spec.out_spec.unflatten(examples(results))
    signature = Signature.of(
        _positional_names(model, len(args)),
        exported.call_spec.in_spec.unflatten(examples(given)),
        returned,
        list(changed),
    )
    hidden = _hidden_leaves(returned)
    outputs = [
        node
        for place, (node, value) in enumerate(zip(results, examples(results), strict=True))
        if Signature.varies(value) and place not in hidden
    ]
    outputs += changed.values()
    return Traced(exported.graph_module, signature, inputs, tensors, constants, outputs, key_parts)


def _hidden_leaves(tree: Any) -> set[int]:
    """The places of those that keyed features have only for tracing."""
    hidden, place = set[int](), 0
    for leaf in private.tree_leaves(tree, keyed.is_traced):
        shown, rest = (len(leaf.arrays), len(leaf.hidden)) if keyed.is_traced(leaf) else (1, 0)
        hidden.update(range(place + shown, place := place + shown + rest))
    return hidden


def _key_parts(placeholders: Sequence[fx.Node], call: Any) -> dict[fx.Node, KeyPart]:
    nodes = dict(zip(map(id, private.tree_leaves(call)), placeholders, strict=False))
    parts = {}
    for features in filter(keyed.is_traced, private.tree_leaves(call, keyed.is_traced)):
        arrays = [nodes[id(x)] for x in features.arrays]
        (stride, *by_key), keys = (nodes[id(x)] for x in features.hidden), len(features.keys())
        parts[stride] = KeyPart(arrays[1], arrays[1], keys, None)
        for number, node in enumerate(by_key):
            parts[node] = KeyPart(arrays[number // keys * 2], arrays[1], keys, number % keys)
    return parts


def _positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"argument {i}" for i in range(len(names), count)]
