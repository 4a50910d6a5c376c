"""While a model is traced, these replace the calls of TorchRec's that read a tensor's values only
to learn what a trace knows already. They give the same results, so another thread may meet them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse import jagged_tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from opsmith._compile.traced_features import TracedFeatures

_from_jt_dict = KeyedJaggedTensor.from_jt_dict


def _joined(by_key: dict[str, Any]) -> Any:
    if all(type(each.lengths()) is Tensor for each in by_key.values()):
        return _from_jt_dict(by_key)
    return TracedFeatures.joined(list(by_key), list(by_key.values()))


def _regrouped(module: Any, keyed_tensors: list[Any]) -> dict[str, Tensor]:
    groups = jagged_tensor._regroup_keyed_tensors(keyed_tensors, module._groups)
    return dict(zip(module._keys, module.embedding_cast(groups), strict=True))


@contextlib.contextmanager
def traceable(modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in (
            (KeyedTensor, "regroup", staticmethod(jagged_tensor._regroup_keyed_tensors)),
            (KeyedJaggedTensor, "from_jt_dict", staticmethod(_joined)),
            # What this works out in advance is also worked out when it is first needed.
            (KeyedJaggedTensor, "sync", lambda features: features),
        ):
            undo.enter_context(patch.object(owner, name, replacement))
        for module in modules:
            if type(module) is KTRegroupAsDict and "forward" not in vars(module):
                undo.enter_context(
                    patch.object(module, "forward", functools.partial(_regrouped, module))
                )
        yield
