"""What a model refers to outside PyTorch's registries: in lists, closures and helper objects."""

import functools
import gc
import logging
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_HOLDERS = (list, tuple, dict, set, deque, functools.partial, types.CellType, types.MethodType)
# These lead out of the model, or hold its parameters only to update them.
_OUTSIDE = (type, types.ModuleType, logging.Logger, torch.optim.Optimizer, torch.jit.ScriptModule)
_REGISTRIES = ("_modules", "_parameters", "_buffers")


def _reachable(model: nn.Module) -> Iterator[Any]:
    """Each object once. A module's registered members count only if something else holds them."""
    seen: dict[int, Any] = {}
    own = set(model.modules())
    pending = [x for m in own for name, x in vars(m).items() if name not in _REGISTRIES]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, _OUTSIDE):
            continue
        yield seen.setdefault(id(value), value)
        if isinstance(value, types.FunctionType):
            pending += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif isinstance(value, _HOLDERS):
            pending += gc.get_referents(value)
        elif isinstance(value, Tensor) or (isinstance(value, nn.Module) and value in own):
            continue
        elif isinstance(members := getattr(value, "__dict__", None), dict):
            pending.append(members)


class Held:
    """The layers and weights that the model's code can reach without going through its registries.

    Putting a new one in the registry would leave that code with the old one.
    """

    def __init__(self, model: nn.Module) -> None:
        found = list(_reachable(model))
        self.modules = {value for value in found if isinstance(value, nn.Module)}
        found += [m._buffers.get(n) for m in model.modules() for n in m._non_persistent_buffers_set]
        self._spans: dict[Any, list[range]] = defaultdict(list)
        for tensor in filter(_is_plain, found):
            self._spans[tensor.untyped_storage()].append(_span_of(tensor))

    def shares_memory(self, tensor: Tensor) -> bool:
        # Sharing a storage is not enough, since all the weights of a mapped file may do that.
        if not _is_plain(tensor):
            return False
        own, others = _span_of(tensor), self._spans.get(tensor.untyped_storage(), ())
        return any(own.start < other.stop and other.start < own.stop for other in others)


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_nested


def _span_of(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return range(first * tensor.itemsize, (first + last + 1) * tensor.itemsize)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undoes what running or tracing the model leaves in its attributes, caches and buffers."""
    found = list(_reachable(model))
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            found += [vars(module), module._buffers, *module._buffers.values()]
    containers = [(x, _members(x)) for x in found if isinstance(x, list | dict | set | deque)]
    tensors = [(x, x.clone()) for x in found if _is_plain(x) and not (x.requires_grad or x.is_meta)]
    try:
        yield
    finally:
        for container, before in containers:
            if list(map(id, _members(container))) != list(map(id, before)):
                _refill(container, before)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.resize_as_(values).copy_(values)


def _members(container: Any) -> list[Any]:
    """Those of a dictionary are its keys and values in turn."""
    return list(
        chain.from_iterable(container.items()) if isinstance(container, dict) else container
    )


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(members[::2], members[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
