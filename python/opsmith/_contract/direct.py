"""A faster way to call an operator, for the front end."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from opsmith import _torch_private as private
from opsmith._contract import repairs
from opsmith._contract.signature import Signature


def direct(operator: private.Operator) -> Callable[..., Any]:
    """A function that does what `operator` does, with positional arguments.

    Going from the dispatcher to a Python kernel and back costs more than a small call itself. If
    there is nothing to differentiate, this does those kernels' duties first, and skips them.
    """
    signature, call = Signature.of(operator), private.native_call(operator)
    has_lists, writes = bool(signature.lists), bool(signature.written)
    only_repairs = signature.name == repairs.OPERATOR
    skipping = private.below_versioning if writes else private.below_autograd
    # Looking these up in their modules would take a good part of each call.
    is_grad_enabled, is_inference_mode = torch.is_grad_enabled, torch.is_inference_mode_enabled
    requires_grad, tangents_are_possible = private.any_requires_grad, private.tangents_are_possible

    def call_directly(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return operator(*arguments)
        flat = signature.flattened(arguments) if has_lists else arguments
        if has_torch_function(flat):
            return operator(*arguments)
        if not writes and is_inference_mode():
            return call(*arguments)
        if tangents_are_possible() or (is_grad_enabled() and requires_grad(*flat)):
            return operator(*arguments)
        repaired = repairs.watch(arguments) if only_repairs else None
        with skipping():
            result = call(*arguments)
        if writes:
            private.increment_versions(
                repaired() if repaired else signature.destinations(arguments)
            )
        return result

    return call_directly


def undifferentiated(operator: private.Operator) -> Callable[..., torch.Tensor]:
    """`direct`, for a caller that has checked that its tensors are plain, that nothing is being
    differentiated or compiled, and that the operator writes to no argument."""
    call, skipping = private.native_call(operator), private.below_autograd
    is_inference_mode = torch.is_inference_mode_enabled

    def call_directly(*arguments: Any) -> Any:
        if is_inference_mode():
            return call(*arguments)
        with skipping():
            return call(*arguments)

    return call_directly
