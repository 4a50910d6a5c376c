"""The parameter that holds a fused table."""

import re
from typing import Any, NoReturn

import torch
from torch import Tensor


class _Changes:
    count = 0
    """Grows whenever any table's weight may have been given other memory, frozen or thawed."""


changes = _Changes()


class TableWeight(torch.nn.Parameter):
    """A parameter whose gradient goes to the fused optimizer, and never stays in `grad`.

    Like that optimizer, a program may write it in place without `torch.no_grad()`.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        changes.count += name != "grad"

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
