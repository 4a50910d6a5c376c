"""Tensors that are only marked as conjugated or negated, as `z.conj()` and `z.conj().imag` are.

A kernel reads memory, and would miss the mark. PyTorch's own fallback misses tensors in a list with
None, and fails on an operator that writes an argument without returning it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opsmith import _torch_private as private
from opsmith._contract.signature import Signature, is_continuous, map_tensors
from opsmith._contract.storage import whole


def kernel(operator: private.Operator, signature: Signature) -> Callable[..., Any]:
    """The dispatcher runs it only if some argument has a mark."""

    def resolved(tensor: Tensor) -> Tensor:
        return whole(signature.name, tensor).clone() if _is_marked(tensor) else tensor

    @private.never_compiled
    def resolve(keys: Any, *arguments: Any) -> Any:
        destinations = signature.destinations(arguments)
        marked = [i for i, tensor in enumerate(destinations) if _is_marked(tensor)]
        # Copies would hide from the kernel that destinations overlap.
        if marked and sum(_is_marked(t) or is_continuous(t) for t in destinations) > 1:
            raise RuntimeError(
                f"{signature.name}: one of several tensors to write is a conjugated or negated "
                "view; write to its resolve_conj() or resolve_neg() instead"
            )
        plain = map_tensors(resolved, arguments)
        result = operator.redispatch(keys - private.LAZY_VIEW_KEYS, *plain)
        for i in marked:
            destinations[i].copy_(signature.destinations(plain)[i])
        return result

    return resolve


def _is_marked(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()
