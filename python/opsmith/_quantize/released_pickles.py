"""Opens a model that version 0.1.0 calibrated and pickled whole.

Its `forward` was a list of calls, made of classes and functions that no longer exist. The model's
own layers and ranges are all that is needed of it, so those names lead to placeholders.
"""

import gc
import sys
import types
from typing import Any

from torch import nn

from opsmith._quantize.calibrated import CalibratedForward


class _Ignored:
    def __setstate__(self, _: Any) -> None:
        pass


class _ReleasedForward:
    inputs: list[str]

    def replace(self, model: nn.Module) -> None:
        del vars(model)["forward"]
        CalibratedForward(model, self.inputs).install()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The pickle does not say whose `forward` this is.
        modules = (x for x in gc.get_objects() if issubclass(type(x), nn.Module))
        model = next(module for module in modules if vars(module).get("forward") is self)
        self.replace(model)
        return model.forward(*args, **kwargs)


def _after_loading(model: nn.Module, _: Any) -> None:
    if isinstance(model.forward, _ReleasedForward):
        model.forward.replace(model)


def _named(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return {"Int8Forward": _ReleasedForward, "_read_quantizations": _after_loading}.get(
        name, _Ignored
    )


def register() -> None:
    for name in ("int8_forward", "int8_steps", "program"):
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = _named
        sys.modules[module.__name__] = module
