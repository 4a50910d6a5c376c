"""Tensors that share memory. A program sees only values, and gives fresh, contiguous results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith._torch_private import storage_id


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from an array's first to its last."""
    return all(shape) * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))


def first_overlap(written: Iterable[int], tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The positions of a written tensor, and of another whose range of addresses meets its own."""

    def addresses(x: Tensor) -> tuple[int, int]:
        return x.data_ptr(), x.data_ptr() + _reach(x.shape, x.stride()) * x.element_size()

    for position in written:
        first, end = addresses(tensors[position])
        for other, (its_first, its_end) in enumerate(map(addresses, tensors)):
            if other != position and max(first, its_first) < min(end, its_end):
                return position, other
    return None


def with_own_memory(taken: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """The function detaches a tensor, and copies it if one that it has seen has the same storage.
    Export would otherwise take what is true of the examples for a fact about all inputs."""
    seen = {storage_id(x) for x in taken if x.layout == torch.strided}

    def separate(x: Tensor) -> Tensor:
        if x.layout == torch.strided and storage_id(x) in seen:
            place = (x.storage_offset(), x.shape, x.stride())
            return x.new_empty(0).set_(x.untyped_storage().clone(), *place)
        seen.add(storage_id(x) if x.layout == torch.strided else 0)
        return x.detach()

    return separate


class _Place(NamedTuple):
    """Where PyTorch would have put a result."""

    storage: int
    argument: int | None
    """The one that it is a view of. The offset then counts from that argument's own."""
    byte_offset: Any
    strides: Sequence[Any]


class ResultLayouts:
    """Gives the results of a graph from `torch.compile` the strides and the shared memory that they
    have in PyTorch. The code after a graph break was traced for those, and may write to a view."""

    def __init__(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """Both are the compiler's examples. Each size that varies is among the arguments."""
        self._symbols = {
            x.node.expr: i for i, x in enumerate(arguments) if isinstance(x, torch.SymInt)
        }
        sources = {storage_id(x): i for i, x in enumerate(arguments) if _is_array(x)}
        storages = [storage_id(x) if _is_array(x) else None for x in results]
        self._places: dict[int, _Place] = {}
        for number, (x, storage) in enumerate(zip(results, storages, strict=True)):
            if storage is None:
                continue
            source, offset = sources.get(storage), _byte_offset(x)
            if source is not None:
                offset -= _byte_offset(arguments[source])
            elif storages.count(storage) == 1:
                if _is_surely_contiguous(x):
                    continue
                offset = 0
            strides = [_formula(step) for step in x.stride()]
            self._places[number] = _Place(storage, source, _formula(offset), strides)

    def restore(self, arguments: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        if not self._places:
            return results
        values = {symbol: arguments[i] for symbol, i in self._symbols.items()}
        restored = list(results)
        shared: dict[int, list[tuple[int, int, list[int]]]] = {}
        for number, place in self._places.items():
            x = results[number]
            offset, *strides = (
                n if isinstance(n, int) else int(n.xreplace(values))
                for n in (place.byte_offset, *place.strides)
            )
            if place.argument is None:
                shared.setdefault(place.storage, []).append((number, offset, strides))
            else:
                restored[number] = _view_of(arguments[place.argument], x, offset, strides)
        for members in shared.values():
            size = max(
                offset + _reach(results[n].shape, strides) * results[n].element_size()
                for n, offset, strides in members
            )
            first = results[members[0][0]]
            memory = first.new_empty(-(-size // first.element_size()))
            for number, offset, strides in members:
                view = _view_of(memory, results[number], offset, strides)
                # An axis that was expanded holds its elements once.
                once = tuple(slice(None if step else 1) for step in strides)
                view[once].copy_(results[number][once])
                restored[number] = view
        return restored


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_conj() or x.is_neg())


def _byte_offset(x: Tensor) -> Any:
    return x.storage_offset() * x.element_size()


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _is_surely_contiguous(x: Tensor) -> bool:
    """It compares formulas, since asking PyTorch would add a guard."""
    elements = 1
    for size, step in zip(
        map(_formula, x.shape[::-1]), map(_formula, x.stride()[::-1]), strict=True
    ):
        if size != 1 and step != elements:
            return False
        elements *= size
    return True


def _view_of(base: Tensor, like: Tensor, byte_offset: int, strides: Sequence[int]) -> Tensor:
    offset = (_byte_offset(base) + byte_offset) // like.element_size()
    if like.dtype == base.dtype:
        return base.as_strided(like.shape, strides, offset)
    return like.new_empty(0).set_(base.untyped_storage(), offset, like.shape, strides)
