"""Autograd is told of every write in place. None has a derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsmith import _torch_private as private
from opsmith._contract import derivatives, repairs
from opsmith._contract.signature import Signature, is_continuous, tensors_in


def kernel(operator: private.Operator, signature: Signature) -> Callable[..., Any]:
    """The ADInplaceOrView kernel of an operator that writes some of its arguments."""
    redispatch = private.native_redispatch(operator)

    @private.never_compiled
    def write(keys: Any, *arguments: Any) -> Any:
        if derivatives.has_tangent(arguments):
            raise derivatives.no_forward_mode(signature)
        tracked = torch.is_grad_enabled() and signature.requires_grad(arguments)
        if tracked:
            _replace_histories(signature, arguments)
        repaired = repairs.watch(arguments) if signature.name == repairs.OPERATOR else None
        with private.below_versioning():
            result = redispatch(keys & private.AFTER_VERSIONING, *arguments)
        private.increment_versions(repaired() if repaired else signature.destinations(arguments))
        return derivatives.with_history(signature, arguments, result) if tracked else result

    return write


def refusing_the_tracer(signature: Signature) -> Callable[..., None]:
    """The Tracer kernel of an operator that writes to the tensors of a list."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(
            f"{signature.name}: torch.jit.trace takes a write to a list of tensors for dead code, "
            "and would drop it; use torch.export"
        )

    return refuse


def _replace_histories(signature: Signature, arguments: Sequence[Any]) -> None:
    """Makes a backward pass through any destination raise.

    It comes before the write, so that a destination that autograd refuses keeps its values.
    """
    for position in signature.written:
        for destination in filter(is_continuous, tensors_in(arguments[position : position + 1])):
            try:
                # Such a transform wraps a tensor from outside anew in each call, and forgets it.
                if private.in_func_transform():
                    raise RuntimeError("a transform of torch.func would not see the write")
                if destination.is_leaf and destination.requires_grad:
                    raise RuntimeError("it is a leaf that requires a gradient")
                derivatives.with_history(signature, arguments, destination, overwritten=True)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{signature.name}: {signature.names[position]} can be written only under "
                    f"torch.no_grad(): {error}"
                ) from None
