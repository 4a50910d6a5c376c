"""An operator's derivatives are those that it has a formula for. Any other raises an error.

`torch.library.register_autograd` would not do: it drops tangents, and gradients of tensors in a
list with None, and it does not work under `torch.func`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opsmith import _torch_private as private
from opsmith._contract.signature import Signature, is_continuous, map_tensors, tensors_in


class Gradient(NamedTuple):
    keep: Callable[..., None]
    """Takes `ctx`, the inputs and the result, and keeps what the formula needs."""
    formula: Callable[..., dict[int, Any]]
    """Takes `ctx` and a gradient for each result, and gives gradients by the input's position.
    `ctx.needed` says which are wanted."""


GRADIENTS: dict[str, Gradient] = {}
TANGENTS: dict[str, Callable[..., Any]] = {}
"""A formula takes the operator, its inputs, and those again with each float tensor replaced by its
tangent or by None. It gives the tangents in the form of the operator's result."""

_library = torch.library.Library("opsmith", "FRAGMENT")
# An operator, because a compiler traces the backward pass even if it is never going to run.
_library.define(
    "_missing_gradient(Tensor like, SymInt[] shape, ScalarType dtype, str why) -> Tensor"
)


def _raise(like: Tensor, shape: Sequence[int], dtype: torch.dtype, why: str) -> Tensor:
    raise RuntimeError(why)


_library.impl("_missing_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "opsmith::_missing_gradient",
    lambda like, shape, dtype, _: like.new_empty(shape, dtype=dtype),
    lib=_library,
)


def kernel(operator: private.Operator, signature: Signature) -> Callable[..., Any]:
    """The Autograd kernel of an operator that writes no argument."""
    redispatch = private.native_redispatch(operator)

    @private.never_compiled
    def differentiate(keys: Any, *arguments: Any) -> Any:
        if has_tangent(arguments):
            return _with_tangents(operator, signature, signature.completed(arguments))
        if not (torch.is_grad_enabled() and signature.requires_grad(arguments)):
            return redispatch(keys & private.AFTER_AUTOGRAD, *arguments)
        with private.below_autograd():
            result = redispatch(keys & private.AFTER_AUTOGRAD, *arguments)
        return with_history(signature, arguments, result)

    return differentiate


def _unpacked(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    # PyTorch has only this one level. Nested transforms wrap the tensor again instead.
    return forward_ad.unpack_dual(tensor, level=0) if is_continuous(tensor) else (tensor, None)


def has_tangent(arguments: Sequence[Any]) -> bool:
    # A compiler opens its dual level without recording that in Python. Its later stages have no
    # tangents, and Inductor fails on the views that looking for one would add to its traces.
    if not (private.tangents_are_possible() or private.is_functionalizing()):
        return False
    return any(_unpacked(tensor)[1] is not None for tensor in tensors_in(arguments))


def no_forward_mode(signature: Signature) -> NotImplementedError:
    return NotImplementedError(f"{signature.name}: this operator has no forward-mode derivative")


def _with_tangents(operator: private.Operator, signature: Signature, duals: list[Any]) -> Any:
    if (formula := TANGENTS.get(signature.name)) is None:
        raise no_forward_mode(signature)
    inputs = map_tensors(lambda t: _unpacked(t)[0], duals)
    directions = map_tensors(lambda t: _unpacked(t)[1] if is_continuous(t) else t, duals)
    result = operator(*inputs)
    tangents = iter(tensors_in(formula(operator, inputs, directions)))

    def dual(primal: Tensor) -> Tensor:
        tangent = next(tangents)
        return forward_ad.make_dual(primal, tangent, level=0) if is_continuous(primal) else primal

    return map_tensors(dual, result)


class _Place(NamedTuple):
    """Where a tensor is among the inputs, and the form of its gradient."""

    position: int
    index_in_list: int | None
    shape: Sequence[int]
    dtype: torch.dtype


class _Call(NamedTuple):
    """A finished call. Autograd does not look inside it, and so takes its result for new."""

    signature: Signature
    inputs: list[Any]
    places: list[_Place]
    result: Any
    overwritten: bool


def with_history(
    signature: Signature, arguments: Sequence[Any], result: Any, *, overwritten: bool = False
) -> Any:
    """Makes `result` depend on the arguments. It is `overwritten` if it is one of them."""
    if not any(map(is_continuous, tensors_in(result))):
        return result
    inputs, tracked = signature.completed(arguments), []
    for position in signature.tensors:
        given = inputs[position]
        for index, t in enumerate(given or ()) if position in signature.lists else [(None, given)]:
            if t is not None and (t.requires_grad or t is result):
                tracked.append((t, _Place(position, index, t.shape, t.dtype)))
    # Autograd expects a view that is overwritten to be the first input.
    tracked.sort(key=lambda each: each[0] is not result)
    tensors, places = map(list, zip(*tracked, strict=True))
    call = _Call(signature, inputs, places, result, overwritten)
    outputs = iter(_history_of(signature.name).record(*tensors, call))
    return map_tensors(lambda _: next(outputs), result)


@functools.cache
def _history_of(name: str) -> Any:
    """A class for each operator, so that `grad_fn` shows the operator's name."""
    return type(f"opsmith_{name}_", (_History,), {})


class _History(private.KernelFunction):
    @staticmethod
    def forward(ctx: Any, *tensors_and_call: Any) -> tuple[Tensor, ...]:
        ctx.signature, inputs, ctx.places, result, overwritten = tensors_and_call[-1]
        if overwritten:
            ctx.mark_dirty(result)
        elif gradient := GRADIENTS.get(ctx.signature.name):
            ctx.needed = map_tensors(lambda t: t.requires_grad, inputs)
            ctx.result_numbers = _numbered(result)
            gradient.keep(ctx, inputs, result)
        return tuple(tensors_in(result))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        signature, found = ctx.signature, {}
        if gradient := GRADIENTS.get(signature.name):
            if ctx.result_numbers is None:
                found = gradient.formula(ctx, list(gradients))
            else:
                given = (None if n is None else gradients[n] for n in ctx.result_numbers)
                found = gradient.formula(ctx, *given)

        def gradient_at(place: _Place) -> Any:
            position, index, shape, dtype = place
            if position in found:
                return found[position] if index is None else found[position][index]
            why = f"{signature.name}: this operator has no gradient for {signature.names[position]}"
            if signature.name.endswith("_backward"):
                why += f", so {signature.name.removesuffix('_backward')} has no second derivative"
            else:
                why += "; detach that, or make the call under torch.no_grad()"
            like = next(filter(is_continuous, tensors_in(gradients)))
            return torch.ops.opsmith._missing_gradient(like, shape, dtype, why)

        needed = zip(ctx.places, ctx.needs_input_grad, strict=False)
        return *(gradient_at(place) if wanted else None for place, wanted in needed), None


def _numbered(result: Any) -> Sequence[int | None] | None:
    """Which of autograd's outputs each result is, or None if they are all one list."""
    if isinstance(result, list):
        return None
    numbers = itertools.count()
    results = result if isinstance(result, tuple) else (result,)
    return [None if each is None else next(numbers) for each in results]
