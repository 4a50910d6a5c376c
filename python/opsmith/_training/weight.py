"""The parameter that holds a fused table."""

import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from opsmith import _torch_private


class _Changes:
    count = 0
    """Grows whenever any table may have been given other memory, frozen, thawed or padded."""
    any_hooks = False
    """Whether any table has ever had a gradient hook. Until then, steps need not look for them."""


changes = _Changes()

_NOT_SAVED = ("_gradient_hooks", "_trainer")


class TableWeight(torch.nn.Parameter):
    """A parameter whose gradient goes to the fused optimizer, and never stays in `grad`.

    Like that optimizer, a program may write it in place without `torch.no_grad()`.
    """

    _trainer: Callable[[], Any] = staticmethod(lambda: None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        changes.count += name != "grad"
        if name == "grad" and value is None and (trainer := trainer_of(self)) is not None:
            trainer.discard_pending_of(self)

    @staticmethod
    def adopt(parameter: Tensor, trainer: Any) -> None:
        """Makes a parameter one of these in place, so that all who hold it go on sharing it."""
        parameter.__class__ = TableWeight
        vars(parameter)["_trainer"] = weakref.ref(trainer)
        if hooks := _torch_private.take_gradient_hooks(parameter):
            vars(parameter)["_gradient_hooks"], changes.any_hooks = hooks, True

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        if trainer_of(self) is None:
            return super().register_hook(hook)  # type: ignore[no-any-return]
        # Autograd would show the hook only what other operators than the lookups contribute.
        hooks = vars(self).setdefault("_gradient_hooks", OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id], changes.any_hooks = hook, True
        return handle

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().numpy(force=force)

    def _refuse_another_optimizer(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "this table is trained by an opsmith optimizer, so it can neither be sharded by "
            "TorchRec nor get another optimizer in backward. To shard a model, don't fuse it, and "
            "call opsmith.fbgemm.enable()."
        )

    # TorchRec's sharders read this, and would otherwise go on with their default optimizer.
    _optimizer_classes = property(_refuse_another_optimizer, _refuse_another_optimizer)


def trainer_of(weight: Tensor) -> Any:
    """None for an ordinary parameter, as a copy of a table is, or one that outlived its module."""
    trainer = weight._trainer() if isinstance(weight, TableWeight) else None
    is_own = trainer is not None and any(own is weight for own in trainer.weights)
    return trainer if is_own else None


def hooks_of(weight: Tensor) -> Mapping[int, Callable[[Tensor], Tensor | None]]:
    return getattr(weight, "_gradient_hooks", {})


def _untracked(name: str) -> Any:
    def write(weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            result = getattr(Tensor, name)(weight, *arguments, **keywords)
        changes.count += 1
        return result

    return write


for _name in dir(Tensor):
    if re.fullmatch(r"[a-z]\w*[^_]_|__(setitem|iadd|isub|imul|itruediv)__", _name):
        setattr(TableWeight, _name, _untracked(_name))
