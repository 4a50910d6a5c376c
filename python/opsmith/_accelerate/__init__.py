"""`accelerate_`. A layer changes only its class, to a subclass with another `forward`."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from opsmith import _memory
from opsmith._accelerate import layers
from opsmith._accelerate.faster import SUBCLASSES, Faster

Model = TypeVar("Model", bound=nn.Module)


def accelerate_(model: Model, enabled: bool = True) -> Model:
    """Makes the model's dense layers train on opsmith's kernels, in place, and returns it.

    Those are `nn.Linear` with the activation that follows it, `nn.Dropout`, and TorchRec's
    perceptrons, interaction and cross networks. Parameters, hooks and the `state_dict` stay as they
    are. A call that PyTorch does as fast, or that our kernels do not take, runs as it did before.

    Args:
        enabled: False gives the layers their own classes back, for tools that look for those.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if enabled:
        # These import modules that are slow or optional.
        import_module("opsmith._accelerate.flops")
        if "torchrec" in sys.modules:
            import_module("opsmith._accelerate.torchrec")
        _memory.keep_freed_memory()
    for module in model.modules():
        kind = type(module)
        if enabled and _gains(module):
            module.__class__ = SUBCLASSES[kind]
        elif not enabled and issubclass(kind, Faster):
            if SUBCLASSES[kind.original] is kind:
                module.__class__ = kind.original
            elif parametrize.is_parametrized(module):
                # A parametrized layer has a class of its own, made from the one that it had then.
                kind.__bases__ = (kind.original,)
    return model


def _gains(module: nn.Module) -> bool:
    if type(module) not in SUBCLASSES or "forward" in vars(module):
        return False
    return type(module) is not nn.Sequential or layers.has_activated_layer(module)


@contextlib.contextmanager
def as_written(model: nn.Module, *, for_good: bool = False) -> Iterator[None]:
    """A context in which the layers have their own classes. If it fails, they are ours again."""
    swapped = {module: type(module) for module in model.modules() if isinstance(module, Faster)}
    accelerate_(model, False)
    try:
        yield
        if for_good:
            swapped.clear()
    finally:
        for module, kind in swapped.items():
            module.__class__ = kind
