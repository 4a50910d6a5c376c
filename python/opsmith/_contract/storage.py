"""A check for tensors that PyTorch copies before a kernel sees them.

The bindings refuse storage that is freed or too small, but PyTorch's own copies read past it.
"""

import torch
from torch import Tensor

from opsmith import _torch_private as private


def whole(operator: str, tensor: Tensor) -> Tensor:
    """Returns the tensor, or raises if its storage does not hold all its elements."""
    # A tracer's tensors and a transform's have no storage of their own.
    if torch.compiler.is_compiling() or private.in_func_transform():
        return tensor
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or not tensor.numel():
        return tensor
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise RuntimeError(
            f"{operator}: a tensor of shape {list(tensor.shape)} needs {needed} bytes of storage, "
            f"but has {held}; was it freed?"
        )
    return tensor
