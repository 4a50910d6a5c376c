"""Proves that a batch norm can be folded into the convolution before it.

A trace shows one way of calling a model. Folding is safe only if no way shows the convolution's own
result, or gives the norm another input. So this reads the source of every method of the modules
above the pair, follows each expression that can stand for a submodule, and gives up on a layer as
soon as any use of it is not understood.
"""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from opsmith._quantize.references import Held
from opsmith._torch_private import has_call_hooks

Modules = set[nn.Module]

# These methods set a module up, and compute none of its results.
_SETUP = re.compile(r"(^|_)(init|initialize|reset)(_|$)|^train$")
_CHILDREN = {"children", "named_children", "_modules"}
_ITSELF = {"forward", "__call__", "values", "items"}
_PASS_ON = {"enumerate", "zip", "reversed", "list", "tuple", "iter", "next"}
_ONLY_LOOK = {"len", "hasattr", "isinstance", "type", "super", "setattr", "delattr"}
_CALL_WHOLE = {"checkpoint", "checkpoint_seq", "_gradient_checkpointing_func"}
_COLLECTIONS = (ast.Tuple, ast.List, ast.Starred, ast.IfExp, ast.BoolOp)


def provable(
    model: nn.Module, pairs: Mapping[nn.Module, nn.BatchNorm2d]
) -> dict[nn.Module, nn.BatchNorm2d]:
    """Those of the pairs, of a convolution and its norm, that are safe to fold."""
    if not pairs:
        return {}
    layers = {*pairs, *pairs.values()}
    exposed = {inner for module in Held(model).modules for inner in module.modules()}
    joined: set[tuple[nn.Module, nn.Module]] = set()
    for module in model.modules():
        if module in layers or layers.isdisjoint(module.modules()):
            continue
        if isinstance(module, nn.Sequential):
            children = list(module)
            joined |= set(itertools.pairwise(children))
            if _runs_in_order(module):
                # What becomes of the last layer's result depends on the uses of the whole.
                exposed |= _strays(children, pairs) - ({_source_layer(module)} & pairs.keys())
        for function in _methods_of(type(module)):
            if (tree := _source_of(function)) is None:
                exposed |= set(module.modules())
            else:
                reading = _Reading(module, tree, pairs)
                exposed, joined = exposed | reading.exposed, joined | reading.joined
    exposed |= set(map(_source_layer, exposed)) & pairs.keys()
    return {
        conv: norm
        for conv, norm in pairs.items()
        if (conv, norm) in joined and not exposed & {conv, norm}
    }


def _runs_in_order(module: nn.Module) -> bool:
    return any(vars(kind).get("forward") is nn.Sequential.forward for kind in type(module).__mro__)


def _source_layer(module: nn.Module) -> nn.Module:
    """The module whose result a call of this one gives: a plain `Sequential`'s last, or itself."""
    is_plain = type(module).forward is nn.Sequential.forward and not has_call_hooks(module)
    return _source_layer(module[-1]) if is_plain and len(module) else module  # type: ignore[index, arg-type]


def _strays(sequence: list[nn.Module], pairs: Mapping[nn.Module, nn.Module]) -> Modules:
    """The layers of pairs that a `Sequential` would not call one right after the other."""
    adjacent = {
        x for pair in itertools.pairwise(sequence) if pairs.get(pair[0]) is pair[1] for x in pair
    }
    return set(sequence) - adjacent


def _methods_of(kind: type) -> Iterator[Any]:
    """Those that a model's author wrote, and not the frameworks below it."""
    for base in kind.__mro__[:-1]:
        if re.match(r"torch\.nn\.|(abc|typing)$|transformers\.(?!models\.)", base.__module__):
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            is_method = callable(function) and not isinstance(function, type | staticmethod)
            if is_method and not _SETUP.search(name):
                yield function


@functools.cache
def _source_of(function: Any) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) and _parameters(tree) else None


def _parameters(tree: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in tree.args.posonlyargs + tree.args.args]


def _children(modules: Iterable[nn.Module], names: Any = None) -> Modules:
    """All, or those with these names."""
    members = (member for module in modules for member in module._modules.items())
    return {m for name, m in members if m is not None and (names is None or name in names)}


def _elements(modules: Modules) -> Modules:
    """What indexing or iterating can give. A plain list of modules is held as its elements."""
    return modules | _children(m for m in modules if hasattr(type(m), "__getitem__"))


def _name_of(function: ast.expr) -> str:
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")


class _Reading:
    """What one method does with the pairs under its module."""

    def __init__(
        self, module: nn.Module, tree: ast.FunctionDef, pairs: Mapping[nn.Module, nn.Module]
    ) -> None:
        self.exposed: Modules = set()
        self.joined: set[tuple[nn.Module, nn.Module]] = set()
        self._pairs, self._layers = pairs, {*pairs, *pairs.values()}
        self._nodes = list(ast.walk(tree))
        self._parents = {
            child: node for node in self._nodes for child in ast.iter_child_nodes(node)
        }
        self._bindings = list(self._find_bindings())
        # What each variable can stand for, anywhere in the method.
        self._variables = defaultdict(set, {_parameters(tree)[0]: {module}})
        while self._widen_variables():
            pass
        safe_calls = set(self._joined_calls())
        for node in self._nodes:
            is_read = not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if is_read and node not in safe_calls and (modules := self._modules(node)):
                self.exposed |= self._exposed_by(node, modules)

    def _find_bindings(self) -> Iterator[tuple[str, ast.expr, bool]]:
        """Each variable, an expression that sets it, and whether it takes that one's elements."""
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                bound = [
                    (target, node.value, type(target) is not ast.Name) for target in node.targets
                ]
            elif isinstance(node, ast.For | ast.comprehension):
                bound = [(node.target, node.iter, True)]
            else:
                continue
            for target, value, unpacks in bound:
                for name in ast.walk(target):
                    if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                        yield name.id, value, unpacks

    def _widen_variables(self) -> bool:
        before = sum(map(len, self._variables.values()))
        for name, value, unpacks in self._bindings:
            modules = self._modules(value)
            self._variables[name] |= _elements(modules) if unpacks else modules
        return sum(map(len, self._variables.values())) > before

    def _modules(self, node: ast.AST) -> Modules:
        """The modules that an expression can stand for."""
        match node:
            case ast.Name(id=name):
                return set(self._variables[name])
            case ast.Attribute(value=value, attr=name) if name in _ITSELF:
                return self._modules(value)
            case ast.Attribute(value=value, attr=name):
                return _children(self._modules(value), None if name in _CHILDREN else [name])
            case ast.Subscript(value=value):
                return _elements(self._modules(value))
            case ast.Call(func=ast.Name(id="getattr"), args=[value, name, *_]):
                return _children(self._modules(value), self._literals(name))
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in _PASS_ON:
                return _elements(set().union(*map(self._modules, arguments)))
            case ast.Call(func=ast.Attribute(attr=name) as method) if name in {
                *_CHILDREN,
                "values",
                "items",
            }:
                return self._modules(method)
            case ast.Call(func=ast.Name(id="super")):
                return set().union(*list(self._variables.values())[:1])
        if isinstance(node, _COLLECTIONS):
            return set().union(*map(self._modules, ast.iter_child_nodes(node)))
        return set()

    def _literals(self, node: ast.AST, visiting: frozenset[str] = frozenset()) -> set[Any] | None:
        """The constants that an expression can be or hold. None means that it could be anything."""
        match node:
            case ast.Constant(value=value):
                return {value}
            case ast.Name(id=name) if name in visiting:
                return set()
            case ast.Name(id=name):
                parts = [value for bound, value, _ in self._bindings if bound == name]
                stores = [n for n in self._nodes if _stores(n, name)]
                if not parts or len(stores) != len(parts):
                    return None
                visiting |= {name}
            case ast.Subscript(value=value) | ast.Call(func=ast.Name(id="enumerate"), args=[value]):
                parts = [value]
            case ast.Tuple(elts=parts):
                pass
            case _:
                return None
        found = [self._literals(part, visiting) for part in parts]
        return None if None in found else set().union(*filter(None, found))

    def _joined_calls(self) -> Iterator[ast.AST]:
        """The callees in each `norm(conv(x))`, also where a variable carries the result across."""
        for call in self._nodes:
            if not (isinstance(call, ast.Call) and len(call.args) == 1 and not call.keywords):
                continue
            inner = self._producer(call.args[0])
            if isinstance(inner, ast.Call) and len(convs := self._modules(inner.func)) == 1:
                conv = _source_layer(convs.pop())
                if conv in self._pairs and self._modules(call.func) == {self._pairs[conv]}:
                    self.joined.add((conv, self._pairs[conv]))
                    yield from (call.func, inner.func)

    def _producer(self, node: ast.expr) -> ast.expr | None:
        """The expression whose value this one has, if nothing else can see that value."""
        if not isinstance(node, ast.Name):
            return node
        statement: Any = node
        while not isinstance(statement, ast.stmt):
            statement = self._parents[statement]
        blocks = (block for _, block in ast.iter_fields(self._parents[statement]))
        block = next(block for block in blocks if isinstance(block, list) and statement in block)
        before = block[block.index(statement) - 1] if block.index(statement) else None
        if not _assigns(before, node.id) or not isinstance(statement, ast.Assign | ast.Return):
            return None
        # Later reads see another value if the statement returns or sets the variable again.
        ends_it = isinstance(statement, ast.Return) or _assigns(statement, node.id)
        scope = ast.walk(statement) if ends_it else self._nodes
        reads = [n for n in scope if isinstance(n, ast.Name) and type(n.ctx) is ast.Load]
        return before.value if [n for n in reads if n.id == node.id] == [node] else None  # type: ignore[union-attr]

    def _exposed_by(self, node: ast.AST, modules: Modules) -> Modules:
        """The layers that the use of this expression could show on their own."""
        everything = {inner for module in modules for inner in module.modules()}
        match parent := self._parents[node]:
            case ast.Attribute(attr=name):
                return {
                    x for module in modules for x in self._exposed_by_member(module, name, parent)
                }
            case ast.Call(func=function) if function is node:
                return modules
            case ast.Call(func=ast.Name(id="getattr")):
                return modules
            case ast.Call(func=function) if _name_of(function) in _PASS_ON:
                return set()
            case ast.Call(func=function) if _name_of(function) in _ONLY_LOOK | _CALL_WHOLE:
                return modules
            case ast.Assign(targets=targets):
                escapes = any(
                    isinstance(n, ast.Attribute | ast.Subscript)
                    for t in targets
                    for n in ast.walk(t)
                )
                return everything if escapes else set()
            case ast.Return() if isinstance(node, ast.Name) and node.id == "self":
                return set()
        harmless = (ast.Subscript, ast.For, ast.comprehension, ast.Compare, ast.UnaryOp, ast.If)
        return set() if isinstance(parent, harmless + _COLLECTIONS) else everything

    def _exposed_by_member(self, module: nn.Module, name: str, node: ast.AST) -> Modules:
        if name in _ITSELF | _CHILDREN or name in module._modules or name == "training":
            return set()
        if module in self._pairs:
            # A folded convolution keeps its settings, and its weight's shape and type.
            is_setting = name in vars(module) and not name.startswith("_")
            asked = getattr(self._parents[node], "attr", "")
            harmless = is_setting or (name == "weight" and asked in ("dtype", "device", "shape"))
            return set() if harmless else {module}
        # A method of PyTorch's, such as `modules`, could hand out any layer below.
        is_pytorchs = hasattr(nn.Sequential, name) and not _SETUP.search(name)
        return set(module.modules()) if is_pytorchs or module in self._layers else set()


def _stores(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.arg):
        return node.arg == name
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)


def _assigns(statement: Any, name: str) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return len(targets) == 1 and _stores(targets[0], name)
