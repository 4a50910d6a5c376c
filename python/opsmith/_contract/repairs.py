"""`bounds_check_indices` may write its ids and offsets, but does so only to repair them.

FBGEMM's module calls it before each lookup. If it always advanced their versions, a second lookup
of the same ids would spoil what the first has saved for its backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

OPERATOR = "bounds_check_indices"


def watch(arguments: Sequence[Any]) -> Callable[[], list[Tensor]]:
    """Call this before the operator, and its result after, to learn which tensors were written."""
    _, indices, offsets, mode, counter = arguments[:5]
    if mode == "fatal":
        return list
    if type(indices) is not Tensor:  # A fake tensor has no values to look at.
        return lambda: [indices, offsets, counter]
    if mode == "warning":
        # Unlike `item`, `tolist` does not go through the dispatcher.
        return lambda: [indices, offsets, counter] if any(counter.tolist()) else [counter]
    # This mode counts nothing.
    before = [(tensor, tensor.clone()) for tensor in (indices, offsets)]
    return lambda: [tensor for tensor, copy in before if not torch.equal(tensor, copy)]
