"""TorchRec's `KeyedJaggedTensor` as an argument of a program: its ids, its lengths and its weights.

Nothing here imports TorchRec, which a server need not have.
"""

import sys
from typing import Any

import torch
from torch import Tensor

KIND = "keyed"


def is_keyed(value: Any) -> bool:
    module = sys.modules.get("torchrec.sparse.jagged_tensor")
    return module is not None and isinstance(value, module.KeyedJaggedTensor)


def is_traced(value: Any) -> bool:
    module = sys.modules.get("opsmith._compile.traced_features")
    return module is not None and isinstance(value, module.TracedFeatures)


def put_together(tree: Any, arrays: list[Tensor]) -> Any:
    ids, lengths, weights = (*arrays, None)[:3]
    module = sys.modules["torchrec.sparse.jagged_tensor"]
    return module.KeyedJaggedTensor(tree["keys"], ids, weights, lengths)


def described(keys: list[str], values: Tensor, lengths: Tensor, weights: Tensor | None) -> Any:
    """Its node in a signature's tree."""
    arrays = {"ids": values, "lengths": lengths, "weights": weights}
    dtypes = {name: str(x.dtype)[len("torch.") :] for name, x in arrays.items() if x is not None}
    return {"kind": KIND, "keys": list(keys), "dtypes": dtypes}


def refuse_variable_batches(name: str, features: Any) -> None:
    if features._stride_per_key_per_rank is not None or features._inverse_indices is not None:
        raise ValueError(f"{name} has a batch size for each key, which a program does not take")


def dtypes_of(tree: Any) -> list[torch.dtype]:
    return [getattr(torch, dtype) for dtype in tree["dtypes"].values()]


def arrays_of(tree: Any, name: str, value: Any) -> list[Tensor]:
    """Takes such an argument apart. Its keys may come in any order, and among others."""
    dtypes, arrays = dtypes_of(tree), value
    if is_keyed(value):
        refuse_variable_batches(name, value)
        own = value if value.keys() == tree["keys"] else _in_order(tree["keys"], name, value)
        arrays = [own.values(), own.lengths().flatten(), own.weights_or_none()][: len(dtypes)]
    if not isinstance(arrays, tuple | list) or [isinstance(x, Tensor) for x in arrays] != [
        True for _ in dtypes
    ]:
        parts = "ids, lengths and weights" if len(dtypes) == 3 else "ids and lengths"
        raise TypeError(f"{name} must be a KeyedJaggedTensor with {parts}, or a tuple of those")
    converted = [x.to(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    for given, own, part in zip(arrays, converted, ("ids", "lengths"), strict=False):
        if own is not given and not torch.equal(own.to(given.dtype), given):
            raise ValueError(f"the {part} of {name} do not fit {own.dtype}, as the example's did")
    return converted


def _in_order(keys: list[str], name: str, features: Any) -> Any:
    places = {key: place for place, key in enumerate(features.keys())}
    if missing := [key for key in keys if key not in places]:
        raise ValueError(f"{name} lacks the keys {missing}")
    lengths = features.lengths()
    if lengths.numel() and (lengths.min() < 0 or lengths.sum() != features.values().numel()):
        # FBGEMM's permutation would read past the ids.
        raise ValueError(f"the lengths of {name} do not add up to its ids")
    return features.permute([places[key] for key in keys])
