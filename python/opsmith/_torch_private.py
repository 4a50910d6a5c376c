"""PyTorch's private names that opsmith uses, so that a new release is checked in one place."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# Operators and the dispatcher.

Operator = torch._ops.OpOverload[..., Any]
DispatchMode: Any = TorchDispatchMode

below_autograd = _C._AutoDispatchBelowAutograd
"""A context in which operators skip their Autograd kernels."""
below_versioning = _C._AutoDispatchBelowADInplaceOrView
"""One in which they also skip the kernels that advance version counters."""

AFTER_AUTOGRAD = _C._after_autograd_keyset
AFTER_VERSIONING = _C._after_ADInplaceOrView_keyset
LAZY_VIEW_KEYS = _C.DispatchKeySet(_C.DispatchKey.Conjugate).add(_C.DispatchKey.Negative)


def schema_of(operator: Operator) -> Any:
    return operator._schema


def native_call(operator: Operator) -> Callable[..., Any]:
    """Goes straight to the dispatcher, and so ignores `__torch_function__`."""
    return functools.partial(_C._dispatch_call_boxed, operator._handle)


def native_redispatch(operator: Operator) -> Callable[..., Any]:
    """`operator.redispatch`, without a Python frame in between."""
    redispatch: Callable[..., Any] = operator._handle.redispatch_boxed
    return redispatch


def keep_out_of_cuda_graphs(operator: Operator) -> None:
    """Tags the operator for PyTorch's compiler. The stable C++ API cannot give a schema tags."""
    operator._tags = [*operator.tags, torch.Tag.cudagraph_unsafe]


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, without its cost at import and in every call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """PyTorch 2.11's compiler takes `torch.compiler.is_exporting()` as true in `torch.compile` too.
    The flag behind it is right, but the newest releases no longer have it."""
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()  # noqa: TID251


def is_functionalizing() -> bool:
    """Whether the compiler is tracing a captured graph again, to make it functional. PyTorch 2.11
    does not count that stage as compiling."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def breaks_the_graph(function: Function) -> Function:
    """`torch.compiler.disable`, without its cost at import."""
    return cast(Function, _disable_dynamo(function))


def has_constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its cost at import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_traced(kind: type[torch.Tensor]) -> None:
    """Makes the compiler treat tensors of this class as plain Python objects."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)


# Tensor subclasses.

without_subclass_functions = _C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` is called."""
without_dispatch_modes = _disable_current_modes
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled


def wrapper_tensor(
    kind: type, size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype
) -> Any:
    """A CPU tensor of this class that has no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(
        kind, size, strides=stride, storage_offset=offset, dtype=dtype, device=_CPU
    )


_CPU = torch.device("cpu")


def as_parameter(tensor: Any) -> Any:
    """Makes a tensor of a subclass count as an `nn.Parameter`, in place."""
    tensor._is_param = True
    return tensor


@functools.cache
def is_composite(operator: Operator) -> bool:
    """Whether the operator is only a function of other operators."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE))


_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


def call_composite(operator: Operator, *arguments: Any, **keywords: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *arguments, **keywords)


@contextmanager
def untraced() -> Iterator[None]:
    """A context whose calls `torch.jit.trace` does not record."""
    state = _C._get_tracing_state()
    if state is not None:
        _C._set_tracing_state(None)
    try:
        yield
    finally:
        if state is not None:
            _C._set_tracing_state(state)


def before_tracing_a_module(replace: Callable[[torch.nn.Module], torch.nn.Module]) -> None:
    """Makes `torch.jit.trace` take each module's parameters and buffers from `replace(module)`."""
    traced: Any = torch.jit._trace.TracedModule
    initialize = traced.__init__
    traced.__init__ = lambda self, orig, *rest, **more: initialize(
        self, replace(orig), *rest, **more
    )


def before_unwrapping_a_parameter(replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Makes `torch.export` take the tensors inside a subclass from `replace(parameter)`."""
    from torch._functorch._aot_autograd import subclass_parametrization

    unwrap: Any = subclass_parametrization.UnwrapTensorSubclass
    inner_tensors = unwrap.right_inverse
    unwrap.right_inverse = lambda self, tensor: inner_tensors(self, replace(tensor))


# Autograd.

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
"""Of its arguments, whatever their types. It misses tensors in tuples, or in lists with None."""
increment_versions: Callable[[Any], None] = _C._increment_version
"""Of a list of tensors. It passes over inference tensors, which have no version."""
is_tracing: Callable[[], bool] = _C._is_tracing
"""`torch.jit.is_tracing`, without its two Python frames."""
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
current_backward_pass: Callable[[], int] = _C._current_graph_task_id
"""A number for the backward pass that this thread is in, or -1."""
current_backward_node: Callable[[], Node | None] = _C._current_autograd_node
"""The node whose backward this thread is running."""
after_backward_pass: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
"""Calls a function when the running pass ends, or drops it if the pass fails."""


keeps_the_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the running pass was given `retain_graph=True`."""


def in_autograd_function() -> bool:
    """Whether this is inside the `forward` of a function, where both gradient modes are off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_checkpoint() -> Any:
    """Inside a checkpoint that is not reentrant, an object that lives until it is repeated."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    is_checkpoint = hooks and getattr(hooks[1], "__qualname__", "").startswith("_checkpoint_hook")
    return hooks[1] if is_checkpoint else None


will_run: Callable[[Node], bool] = _C._will_engine_execute_node
"""Whether the running pass goes through a node."""


def around_passes(
    context: Callable[[tuple[Any, ...], bool], AbstractContextManager[tuple[Any, ...]]],
    needs_the_engine: Callable[[], bool],
) -> None:
    """Runs `autograd.grad` and `backward(inputs=...)` in a context, on the inputs that it gives.

    The context is told the inputs, and whether their gradients are accumulated or returned.
    While `needs_the_engine`, compiled autograd leaves every pass to the ordinary engine.
    """
    from torch._dynamo import compiled_autograd

    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def running(*arguments: Any, **keywords: Any) -> Any:
        if compiled_autograd.compiled_autograd_enabled and needs_the_engine():
            with compiled_autograd._disable():
                return running(*arguments, **keywords)
        if len(arguments) < 5 or not arguments[4]:
            return run(*arguments, **keywords)
        with context(arguments[4], keywords.get("accumulate_grad", False)) as inputs:
            return run(*arguments[:4], inputs, *arguments[5:], **keywords)

    autograd._engine_run_backward = never_compiled(running)


def take_gradient_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    """Takes the hooks of `register_hook` away from autograd. Their handles still remove them."""
    hooks, tensor._backward_hooks = tensor._backward_hooks, None
    return hooks


def version_of(tensor: torch.Tensor) -> int:
    """How many times it has been written to. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def tangents_are_possible() -> bool:
    return forward_ad._current_level >= 0 or in_func_transform()


class KernelFunction(torch.autograd.function._SingleLevelFunction):
    """An `autograd.Function` for use inside an operator's kernel.

    `torch.func` calls a kernel once for each of its transforms, so the function must record history
    for the current one only. An ordinary one would go through all of them again.
    """

    @classmethod
    def record(cls: Any, *arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return cls.apply(*arguments)


# Containers that `torch.export` can see into.


def taken_apart(container: Any) -> tuple[Any, list[Any]] | None:
    """What else is needed to make it again, and its members. None if it is no container."""
    node = _pytree.SUPPORTED_NODES.get(type(container))
    if node is None:
        return None
    members, context = node.flatten_fn(container)
    return context, list(members)


def register_container(kind: type, take_apart: Any, put_together: Any) -> None:
    def with_keys(container: Any) -> Any:
        members, context = take_apart(container)
        return [(_pytree.SequenceKey(i), x) for i, x in enumerate(members)], context

    _pytree.register_pytree_node(kind, take_apart, put_together, flatten_with_keys_fn=with_keys)


def unregister_container(kind: type) -> None:
    _pytree._deregister_pytree_node(kind)


def container_types() -> list[type]:
    return [kind for kind in _pytree.SUPPORTED_NODES if isinstance(kind, type)]


def put_together(kind: type, context: Any, members: list[Any]) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(members, context)


# Exporting. These import slow modules, so they do that only when they are called.


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Any]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(operators))


def dynamic_shapes_by_tensor(
    model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> dict[int, Any]:
    """What `dynamic_shapes` says of each tensor among the arguments, by the tensor's `id`."""
    from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

    found: dict[int, Any] = {}
    if isinstance(dynamic_shapes, dict | tuple | list):
        named: Any = dict(_combine_args(model, args, kwargs))
        tree = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
        _tree_map_with_path(
            lambda _, x, spec: found.update({id(x): spec}), tree, dynamic_shapes, tree_name="inputs"
        )
    return found


assume: Callable[[Any], None] = torch._check
"""Tells a trace that a condition on sizes holds. Its program then checks that."""


def sizes_of_one_stay_open() -> AbstractContextManager[Any]:
    """A context in which export takes a size of 0 or 1 for a value like any other, and so notes
    each branch that depends on it."""
    from torch.fx.experimental import _config

    patched: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patched


@contextmanager
def keeping_checks_of_linalg() -> Iterator[None]:
    """PyTorch 2.11 does not know that they have an effect, and would drop them as dead code."""
    kept, check = (
        torch.fx.node._side_effectful_functions,
        torch.ops.aten._linalg_check_errors.default,
    )
    with ExitStack() as undo:
        if check not in kept:
            kept.add(check)
            undo.callback(kept.discard, check)
        yield


def not_comparing_views() -> AbstractContextManager[Any]:
    """PyTorch 2.16 compares an output's sizes with those of the tensor that it is a view of. That
    would fix a varying size whose example happens to equal another, as in a transposed square."""
    from unittest.mock import patch

    from torch._functorch._aot_autograd import collect_metadata_analysis as analysis

    return patch.object(analysis, "has_same_metadata", lambda *_: False, create=True)


def without_effect_tokens(exported: Any) -> Any:
    """Export threads a token through operators with an effect, such as the checks of `linalg`."""
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    return _remove_effect_tokens(exported) if exported.graph_signature.input_tokens else exported


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, it also tells the storages of fake tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def _environment_of(examples: Sequence[Any]) -> Any:
    sizes = (n for x in examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None)


def range_of(symbol: Any, examples: Sequence[Any]) -> tuple[int, int | None]:
    """The values of a symbol for which a trace of these examples holds. None is no bound."""
    bounds = _environment_of(examples).var_to_range[symbol]
    return max(int(bounds.lower), 0), int(bounds.upper) if bounds.upper < 2**62 else None


def _concerns_only_layout(guard: Any) -> bool:
    """Whether PyTorch asked this to choose strides. Its question is most often if a size is 1."""
    place, condition = guard.sloc.framework_loc, guard.expr
    if not getattr(place, "filename", "").startswith(os.path.dirname(torch.__file__) + os.sep):
        return False
    return (
        "_prims_common" in place.filename
        or place.name == "conv"
        # PyTorch 2.11 asks for the remainder of a pool's size, which only a negative one needs.
        or (place.name == "div_rtn" and "Mod" in str(condition))
        or place.name.startswith("_reshape_view_helper")
        or (getattr(condition, "rel_op", "") in ("!=", ">") and condition.rhs == 1)
    )


def _is_from_a_view(guard: Any) -> bool:
    """Whether an operator's own code asked if a size is 1, as reshaping does. So does squeezing."""
    place, condition = guard.sloc.framework_loc, guard.expr
    is_inside = any(name in getattr(place, "filename", "") for name in ("_ops.py", "_prims_common"))
    return is_inside and _concerns_only_layout(guard) and getattr(condition, "rhs", None) == 1


def guards_on(
    examples: Sequence[Any], symbols: set[Any], squeezed: set[Any] | None = None
) -> list[Any]:
    """What the trace's values took for granted of these symbols, beside their ranges. A trace in
    which sizes of 1 stayed open names the symbols of the axes that it tries to squeeze."""
    if (environment := _environment_of(examples)) is None:
        return []

    def matters(guard: Any) -> bool:
        if squeezed is None:
            return not _concerns_only_layout(guard)
        return not _is_from_a_view(guard) or bool(
            environment.replace(guard.expr).free_symbols & squeezed
        )

    kept = (each.expr for each in environment.guards if matters(each))
    guards = dict.fromkeys(map(environment.replace, kept))
    return [guard for guard in guards if guard.free_symbols and guard.free_symbols <= symbols]


def is_a_models_own(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a graph from `torch.compile` is a parameter or a buffer."""
    marked = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(placeholder.meta["example_value"], torch.nn.Parameter)


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


@contextmanager
def called_as(module: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """A context in which calling the module calls the function, and runs none of its hooks."""
    before = vars(module).get("_compiled_call_impl")
    vars(module)["_compiled_call_impl"] = function
    try:
        yield
    finally:
        vars(module)["_compiled_call_impl"] = before


def without_call_hooks(module: torch.nn.Module) -> Any:
    twin = shallow_copy(module)
    for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        vars(twin)[name] = type(vars(module)[name])()
    vars(twin)["_compiled_call_impl"] = None
    return twin


# Others.


class _WithStandIns(set[str]):
    def __contains__(self, name: object) -> bool:
        return name in ("_anchor", "_gradient") or super().__contains__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


def expect_no_stand_ins_in_checkpoints(module: torch.nn.Module) -> None:
    """torch.distributed.checkpoint asks this set whether it may skip a parameter. The set must not
    list them, because torch.export would then leave them out of a program that has them."""
    module._non_persistent_buffers_set = _WithStandIns(module._non_persistent_buffers_set)


def replace_when_traced(library: Any, operator: Operator, other: Any) -> None:
    """Makes a compiler ask `other` what a call returns, and what it writes."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    def call(mode: Any, _: Any, __: Any, arguments: Any, keywords: Any) -> Any:
        with mode:
            return other(*arguments, **keywords)

    for kind in (FakeTensorMode, FunctionalTensorMode):
        torch.library.register_torch_dispatch(operator, kind, call, lib=library)


def wrap_state_dict_api(name: Any, get: Any, load: Any) -> None:
    """Wraps how torch.distributed.checkpoint names a model's key, and gets and loads its state.
    Each wrapper is given PyTorch's function, and then that function's arguments."""
    from torch.distributed.checkpoint import state_dict as api

    wrappers = {"_get_fqns": name, "_get_model_state_dict": get, "_load_model_state_dict": load}
    for function, wrapper in wrappers.items():
        setattr(api, function, functools.partial(wrapper, getattr(api, function)))


def key_without_wrappers(model: torch.nn.Module, key: str) -> str:
    from torch.distributed.checkpoint import state_dict as api

    return next(iter(api._get_fqns(model, key)))


def wrap_in_place(decorated: Any, wrap: Callable[[Any], Any]) -> None:
    """Wraps the function inside a decorator, and so reaches programs that have imported it."""
    for cell in decorated.__closure__:
        if cell.cell_contents is decorated.__wrapped__:
            cell.cell_contents = wrap(cell.cell_contents)


def until_next_update(scaler: torch.amp.GradScaler) -> Callable[[], bool]:
    """A function that is true until the scaler's next `update()`, which replaces its states."""
    alive, states = weakref.ref(scaler), scaler._per_optimizer_states
    return lambda: getattr(alive(), "_per_optimizer_states", None) is states


def has_call_hooks(module: Any) -> bool:
    """Whether calling the module runs hooks of its own, in either pass."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def only_forwards(module: Any) -> bool:
    """Whether a call of the module does nothing but run its class's `forward`."""
    wrapped = module._compiled_call_impl is not None or "forward" in module.__dict__
    return not (wrapped or has_call_hooks(module) or torch.nn.modules.module._has_any_global_hook())


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether PyTorch gives its products of bfloat16 or float16 to oneDNN on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(getattr(torch.ops.mkldnn, name)())


def forward_hooks_of(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that hold the hooks around its `forward`."""
    return {name: v for name, v in vars(module).items() if name.startswith("_forward_")}


def share_hooks(source: torch.nn.Module, destination: torch.nn.Module) -> None:
    """Gives a module all of another's hooks. Their handles still remove them."""
    vars(destination).update({name: v for name, v in vars(source).items() if "_hook" in name})


def shallow_copy(module: torch.nn.Module) -> Any:
    """A module with the same members, which can be changed without changing the original.

    The hooks around its calls are shared, so their handles still remove them.
    """
    twin: Any = object.__new__(type(module))
    vars(twin).update(vars(module))
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(twin)[name] = vars(module)[name].copy()
    for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks"):
        vars(twin)[name] = vars(module)[name].copy()
    _rebind_loading_hooks(twin)
    return twin


def overwrite(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Gives a module the class and members of a changed `shallow_copy` of it."""
    module.__class__ = type(twin)
    vars(module).clear()
    vars(module).update(vars(twin))
    _rebind_loading_hooks(module)


def _rebind_loading_hooks(module: Any) -> None:
    for number, hook in module._load_state_dict_pre_hooks.items():
        if getattr(hook, "with_module", False):
            module._load_state_dict_pre_hooks[number] = type(hook)(hook.hook, module)


def drop_checkpoint_hooks(module: torch.nn.Module, package: str) -> None:
    """Removes the hooks of saving and loading that were written in this package."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for number, hook in list(hooks.items()):
            if str(getattr(hook, "hook", hook).__module__).startswith(package):
                del hooks[number]


def pruned_name(method: Any) -> str:
    """The tensor that a pruning hook sets."""
    return str(method._tensor_name)


def is_joining(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether a rank that has run out of inputs may be standing in for it, under `ddp.join()`."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def communication_hooks(ddp: torch.nn.parallel.DistributedDataParallel) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def register_cpu_backend(name: str, create: Callable[..., Any]) -> None:
    """Once any backend is listed among the plug-ins, PyTorch gives a group such as "cpu:gloo" no
    default backend, and its sharded tensors ask for CUDA. So this one is found, but not listed."""

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [key for key in self if key != name.upper()]

    backend: Any = torch.distributed.Backend
    backend._plugins = Plugins(backend._plugins)
    backend.register_backend(name, create, devices=["cpu"])


@functools.cache
def collective_options(call: str) -> Any:
    """The class of a collective's options, which torch.distributed does not export for all."""
    return getattr(_C._distributed_c10d, f"{call}Options")


def give_gloo_to(gloo: Any, *groups: Any) -> None:
    """Gives process groups the backend for the calls that their classes do not take over.

    A group then also tells PyTorch that its backend is named gloo, without which a
    `ShardedTensor` asks for a CUDA device on a rank that has no shard.
    """
    gloo._set_sequence_number_for_group()
    for group in groups:
        group._register_backend(_CPU, group.BackendType.GLOO, gloo)
        group._set_default_backend(group.BackendType.GLOO)


def empty_int4(rows: int, columns: int) -> torch.Tensor:
    return torch._empty_affine_quantized((rows, columns), dtype=torch.quint4x2, device="cpu")
