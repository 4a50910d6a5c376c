"""How a model is called and what it returns, as a description that a file can hold.

A description is a tree of dictionaries. A leaf is {"kind": "tensor"}, a symbolic number's
{"kind": "number"}, {"kind": "constant", "value": ...}, or the one that `keyed` describes. Any other
has "children".
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsmith import _torch_private as private
from opsmith._compile import keyed
from opsmith._compile.aliases import first_overlap

Tree = dict[str, Any]


class Results(dict[str, Any]):
    """Stands for a model's own class of results, if no module that defines it has been imported. A
    field is read by attribute, by name or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the results have {list(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


_seen_types: dict[str, type] = {}


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _fields_apart(value: Any) -> tuple[list[Any], list[list[str]]]:
    """As export takes apart a dataclass that has been registered with it."""
    members = {field.name: getattr(value, field.name) for field in fields(value)}
    given = {name: member for name, member in members.items() if member is not None}
    return list(given.values()), [list(given), [name for name in members if name not in given]]


def _fields_together(kind: type, members: Any, context: Any) -> Any:
    """Its constructor is not called, since `__post_init__` has had its effect already."""
    whole: Any = object.__new__(kind)
    for name, member in (
        dict(zip(context[0], members, strict=True)) | dict.fromkeys(context[1])
    ).items():
        object.__setattr__(whole, name, member)
    return whole


@contextlib.contextmanager
def dataclasses_as_containers(call: Any) -> Iterator[None]:
    """Lets export look into those of a call, such as TorchRec's `Batch`."""
    with contextlib.ExitStack() as undo:
        while kinds := {type(x) for x in private.tree_leaves(call) if is_dataclass(type(x))}:
            for kind in kinds:
                private.register_container(kind, _fields_apart, partial(_fields_together, kind))
                undo.callback(private.unregister_container, kind)
        yield


def _taken_apart(value: Any) -> tuple[str, Any, list[Any]] | None:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    parts = (list(value._fields), list(value)) if is_named_tuple else private.taken_apart(value)
    if parts is None and is_dataclass(type(value)):
        members, context = _fields_apart(value)
        parts = context, members
    if parts is None:
        return None
    if type(value).__module__.startswith("torchrec.") and isinstance(parts[0], tuple):
        parts = list(parts[0]), parts[1]  # As a file gives it back.
    _seen_types[name := _name_of(type(value))] = type(value)
    return name, parts[0], parts[1]


def _put_together(name: str, context: Any, children: list[Any]) -> Any:
    """None if the class is unknown. A file never makes a module be imported."""
    if name not in _seen_types:
        _seen_types.update({_name_of(kind): kind for kind in private.container_types()})
    if (kind := _seen_types.get(name)) is None:
        return None
    if is_dataclass(kind) and kind not in private.container_types():
        return _fields_together(kind, children, context)
    return (
        kind(*children) if hasattr(kind, "_make") else private.put_together(kind, context, children)
    )


def _described(value: Any) -> Tree:
    if Signature.varies(value):
        return {"kind": "tensor" if isinstance(value, Tensor) else "number"}
    if keyed.is_traced(value):
        tree: Tree = value.description()
        return tree
    if (parts := _taken_apart(value)) is None:
        return {"kind": "constant", "value": value}
    kind, context, children = parts
    return {"kind": kind, "context": context, "children": [_described(x) for x in children]}


def _collect(tree: Tree, value: Any, name: str, leaves: list[Tensor]) -> None:
    kind = tree["kind"]
    if kind == "tensor":
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        leaves.append(value)
    elif kind == keyed.KIND:
        leaves += keyed.arrays_of(tree, name, value)
    elif kind == "number":
        if not isinstance(value, int | torch.SymInt) or value < 0:
            raise TypeError(f"{name} must be a size, got {value!r}")
        leaves.append(torch.empty((value, 0)))
    elif kind == "constant":
        if type(value) is not type(tree["value"]) or value != tree["value"]:
            raise ValueError(
                f"the program was compiled for {name}={tree['value']!r}, got {value!r}"
            )
    else:
        keys = tree["context"] if kind in ("dict", "collections.OrderedDict") else None
        if keys is not None and isinstance(value, Mapping) and set(value) == set(keys):
            children = [value[key] for key in keys]
        elif kind in ("tuple", "list") and isinstance(value, tuple | list):
            children = list(value)
        else:
            parts = _taken_apart(value)
            children = parts[2] if parts and list(parts[:2]) == [kind, tree["context"]] else None  # type: ignore[assignment]
        if children is None or len(children) != len(tree["children"]):
            held = keys or f"{len(tree['children'])} entries"
            raise TypeError(
                f"{name} must be a {kind} with {held}, as when the program was compiled"
            )
        for number, (subtree, child) in enumerate(zip(tree["children"], children, strict=True)):
            _collect(subtree, child, f"{name}[{keys[number] if keys else number!r}]", leaves)


def _fields_of(tree: Tree) -> list[Any] | None:
    """A dataclass lists its fields first, and then those that are None."""
    context = tree["context"]
    names = (
        context[0]
        if isinstance(context, list) and context and isinstance(context[0], list)
        else context
    )
    return names if isinstance(names, list) and len(names) == len(tree["children"]) else None


def _built(tree: Tree, leaves: Iterator[Any], number: Any) -> Any:
    kind = tree["kind"]
    if kind in ("tensor", "number"):
        return next(leaves) if kind == "tensor" else number(next(leaves))
    if kind == "constant":
        return tree["value"]
    if kind == keyed.KIND:
        return keyed.put_together(tree, [next(leaves) for _ in tree["dtypes"]])
    children = [_built(child, leaves, number) for child in tree["children"]]
    if kind in ("tuple", "list"):
        return tuple(children) if kind == "tuple" else children
    if kind == "dict":
        return dict(zip(tree["context"], children, strict=True))
    if (whole := _put_together(kind, tree["context"], children)) is not None:
        return whole
    names = _fields_of(tree)
    return tuple(children) if names is None else Results(zip(names, children, strict=True))


def _leaf_names(tree: Tree, name: str) -> Iterator[str]:
    if tree["kind"] in ("tensor", "number"):
        yield name
    yield from (f"{name}.{array}" for array in tree.get("dtypes", ()))
    for number, child in enumerate(tree.get("children", ())):
        field = (_fields_of(tree) or range(len(tree["children"])))[number]
        yield from _leaf_names(child, f"{name}.{field}" if name else str(field))


@dataclass
class Signature:
    positional: list[str]
    """The names of the model's positional parameters."""
    given_by_position: int
    arguments: dict[str, Tree]
    results: Tree
    changed: list[int]
    """The inputs that the model writes to. Their new values follow the results."""

    @staticmethod
    def varies(value: Any) -> bool:
        return isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)

    @classmethod
    def of(cls, positional: list[str], call: Any, results: Any, changed: list[int]) -> "Signature":
        args, kwargs = call
        named = dict(zip(positional, args, strict=False)) | kwargs
        trees = {name: _described(value) for name, value in named.items()}
        return cls(positional, len(args), trees, _described(results), changed)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        named = dict(zip(self.positional, args, strict=False))
        named.update(kwargs)
        if len(named) != len(args) + len(kwargs) or named.keys() != self.arguments.keys():
            raise TypeError(
                "the program takes only the arguments it was compiled with, "
                f"{list(self.arguments)}; "
                f"got {len(args)} by position and {list(kwargs)} by name"
            )
        leaves: list[Tensor] = []
        for name, tree in self.arguments.items():
            _collect(tree, named[name], name, leaves)
        return leaves

    def unflatten(self, inputs: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        leaves = iter(inputs)
        named = [(name, _built(tree, leaves, len)) for name, tree in self.arguments.items()]
        count = self.given_by_position
        return [value for _, value in named[:count]], dict(named[count:])

    def refuse_overlap(self, inputs: Sequence[Tensor]) -> None:
        if self.changed and (pair := first_overlap(self.changed, inputs)):
            written, other = (self.input_names()[position] for position in pair)
            raise ValueError(
                f"the model writes to {written}, which shares memory with {other}; pass a copy"
            )

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> Any:
        """Writes to the inputs that the model changes, and gives what it returns."""
        for position, value in zip(reversed(self.changed), reversed(outputs), strict=False):
            inputs[position].copy_(value)
        return _built(
            self.results, iter(outputs), lambda x: x.item() if isinstance(x, Tensor) else x
        )

    def input_names(self) -> list[str]:
        return [leaf for name, tree in self.arguments.items() for leaf in _leaf_names(tree, name)]

    def output_names(self) -> list[str]:
        inputs = self.input_names()
        names = [name or "output" for name in _leaf_names(self.results, "")]
        return names + [f"new {inputs[position]}" for position in self.changed]

    def text(self) -> str | None:
        """None if it holds something that JSON would not give back."""
        try:
            text = json.dumps(asdict(self))
        except (TypeError, ValueError):
            return None
        return text if json.loads(text) == asdict(self) else None
