"""Where an operator's tensors are among its arguments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsmith._torch_private import Operator, any_requires_grad, schema_of


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    tensors: tuple[int, ...]
    """The positions of the arguments that are tensors or lists of them."""
    lists: tuple[int, ...]
    written: tuple[int, ...]

    @classmethod
    def of(cls, operator: Operator) -> "Signature":
        schema = schema_of(operator)
        arguments = schema.arguments
        tensors = tuple(p for p, each in enumerate(arguments) if "Tensor" in str(each.type))
        return cls(
            schema.name.partition("::")[2],
            tuple(each.name for each in arguments),
            tuple(each.default_value for each in arguments),
            tensors,
            tuple(p for p in tensors if "List" in str(arguments[p].type)),
            tuple(p for p in tensors if arguments[p].is_write),
        )

    def completed(self, arguments: Sequence[Any]) -> list[Any]:
        """With the last arguments too, which the dispatcher leaves out if they are defaults."""
        return [*arguments, *self.defaults[len(arguments) :]]

    def flattened(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """With each list of tensors spread out. No Python runs for each of their tensors."""
        flat = list(arguments)
        for position in self.lists:
            if position < len(arguments) and arguments[position] is not None:
                flat[position] = None
                flat += arguments[position]
        return flat

    def requires_grad(self, arguments: Sequence[Any]) -> bool:
        return any_requires_grad(*(self.flattened(arguments) if self.lists else arguments))

    def destinations(self, arguments: Sequence[Any]) -> list[Tensor]:
        found: list[Tensor] = []
        for position in self.written:
            if position < len(arguments) and (given := arguments[position]) is not None:
                found += given if position in self.lists else (given,)
        return found


def tensors_in(value: Any) -> Iterable[Tensor]:
    """Of an argument or a result, or of a sequence of them."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure, with each tensor replaced, in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return value


def is_continuous(tensor: Tensor) -> bool:
    """Whether its values can have a derivative."""
    return tensor.is_floating_point() or tensor.is_complex()
