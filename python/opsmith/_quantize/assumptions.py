"""What a calibrated model's trace took for granted, so that a later change is refused."""

from operator import attrgetter
from typing import Any

from torch import nn

from opsmith._torch_private import has_call_hooks

_SIMPLE = (bool, int, float, str, type(None))


class Assumptions:
    """Each module's simple settings, its children, and that it has no hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._kept: list[tuple[str, nn.Module, attrgetter[Any], Any, bool]] = []
        for path, module in model.named_modules():
            # The model's own hooks still run, and so do those of a module that had some.
            unhooked = module is not model and not has_call_hooks(module)
            read = attrgetter("_modules", *_settings_of(module), "__class__")
            children, *settings = read(module)
            self._kept.append((path, module, read, (dict(children.items()), *settings), unhooked))

    def check(self) -> None:
        for path, module, read, before, unhooked in self._kept:
            if read(module) != before or (unhooked and has_call_hooks(module)):
                raise RuntimeError(
                    f"{repr(path) if path else 'the model'} has other settings, layers or hooks "
                    "than when it was calibrated, which its trace would ignore: make the change "
                    "first, and then calibrate"
                )


def _settings_of(module: nn.Module) -> list[str]:
    holders = [module, *(kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__)]
    names = {name for holder in holders for name, x in vars(holder).items() if type(x) in _SIMPLE}
    return sorted(
        name
        for name in names - {"training"}
        if not name.startswith("_") and type(getattr(module, name)) in _SIMPLE
    )
