"""DLRM's interaction of features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opsmith._ops.library import direct, ops

_interact = direct(ops.dot_interaction.default)


def dot_interaction(dense: Tensor, sparse: Tensor, *, order: Sequence[int] = ()) -> Tensor:
    """Each sample's dense feature, and then the dot product of each two of its features.

    It gives what TorchRec's `InteractionArch` does, in the same dtype, under autocast too.

    Args:
        dense: `[samples, width]`.
        sparse: `[samples, features, width]`. It is read where it lies, if its last axis is
            contiguous.
        order: A permutation of the features. It stands for `sparse[:, order]`, without the copy.
    """
    products = sparse.dtype
    if sparse.dim() == 3 and sparse.size(1) == 0:
        products = dense.dtype
    elif torch.is_autocast_enabled("cpu"):
        products = torch.get_autocast_dtype("cpu")
    out: Tensor = _interact(dense, sparse, list(order), torch.promote_types(dense.dtype, products))
    return out
