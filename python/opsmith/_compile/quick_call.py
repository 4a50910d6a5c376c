"""The usual call of a program, with as little Python as can be.

A recommender answers one sample in about ten microseconds, and taking its arguments apart in the
general way would add half as much again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith import _torch_private as private
from opsmith._compile import keyed
from opsmith._compile.lowered import Lowered
from opsmith._ops.library import ops

QuickCall = Callable[[Sequence[Any]], Tensor | None]

_run = private.native_call(ops._run_program.default)


def quick_call(lowered: Lowered, handle: Tensor) -> QuickCall | None:
    """For a program that takes tensors and keyed features by position, and gives one tensor. The
    function gives None for any call that needs more care, such as a wrong one."""
    signature = lowered.signature
    trees = list(signature.arguments.values())
    if (
        lowered.between is not None
        or signature.changed
        or signature.results != {"kind": "tensor"}
        or signature.given_by_position != len(trees)
        or any(tree["kind"] not in ("tensor", keyed.KIND) for tree in trees)
    ):
        return None
    count = len(trees)
    wanted = [
        (tree["keys"], *keyed.dtypes_of(tree), None)[:4] if "keys" in tree else None
        for tree in trees
    ]
    # Looking these up in their modules would take a good part of each call.
    is_inference_mode, is_grad_enabled = torch.is_inference_mode_enabled, torch.is_grad_enabled
    requires_grad, tangents_are_possible = private.any_requires_grad, private.tangents_are_possible
    below_autograd = private.below_autograd

    def call(args: Sequence[Any]) -> Tensor | None:
        if len(args) != count:
            return None
        inputs: list[Tensor] = []
        for value, features in zip(args, wanted):  # noqa: B905
            if features is None:
                if type(value) is not Tensor:
                    return None
                inputs.append(value)
                continue
            ids: Any
            lengths: Any
            weights: Any
            keys, ids_dtype, lengths_dtype, weights_dtype = features
            try:
                if type(value) is tuple:
                    ids, lengths, weights = value if weights_dtype else (*value, None)
                elif (
                    value._keys == keys
                    and value._stride_per_key_per_rank is None
                    and value._inverse_indices is None
                ):
                    ids, lengths, weights = value._values, value._lengths, value._weights
                else:
                    return None
                if ids.dtype is not ids_dtype or lengths.dtype is not lengths_dtype:
                    return None
                inputs += (ids, lengths)
                if weights_dtype:
                    if weights.dtype is not weights_dtype:
                        return None
                    inputs.append(weights)
            except (AttributeError, ValueError):
                return None
        if is_inference_mode():
            out: Tensor = _run(handle, inputs, None)[0]
        elif tangents_are_possible() or (is_grad_enabled() and requires_grad(*inputs)):
            return None
        else:
            with below_autograd():
                out = _run(handle, inputs, None)[0]
        return out

    return call
