"""What PyTorch's Python functions do with a quantized weight, where `aten.py` is not enough.

The common products are taken here when nothing is being differentiated, which saves several trips
through the dispatcher. The rest are properties and methods that never reach an operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith import _torch_private as private
from opsmith._ops import portable
from opsmith._weights import aten, products
from opsmith._weights.contents import Contents
from opsmith._weights.tensor import QuantizedWeight


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if type(weight) is not QuantizedWeight:
        return None
    return products.linear(input, weight, weight._geometry, bias)


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor | None:
    return products.embedding(weight, input) if max_norm is None and weight.dim() == 2 else None


def _conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    return products.convolve(input, weight, bias, stride, padding, dilation, None, groups)


def _conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    return products.convolve(input, weight, bias, stride, padding, dilation, output_padding, groups)


def _positional(product: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: None if kwargs else product(*args)


_PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.conv2d: _conv2d,
    functional.conv_transpose2d: _conv_transpose2d,
    torch.addmm: _positional(aten.multiply_and_add),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _positional(aten.multiply)),
}
"""Each gives None if it does not apply."""


def needs_the_dispatcher(*operands: Any) -> bool:
    """Whether autograd, a `torch.func` transform or the compiler has to see this call."""
    return (
        (torch.is_grad_enabled() and private.any_requires_grad(*operands))
        or private.tangents_are_possible()
        or torch.compiler.is_compiling()
        or private.is_functionalizing()
    )


def _set_data(weight: Any, values: Tensor) -> None:
    if values is weight or (type(values) is QuantizedWeight and values._is_whole):
        source: Any = values
    else:
        floats = aten.plain(values).detach().to("cpu").clone(memory_format=torch.contiguous_format)
        layout = weight._contents.layout
        source = QuantizedWeight(
            Contents(layout.reshaped(floats.shape), {"floats": floats}), floats.dtype
        )
    weight.data = source
    weight._contents, weight._geometry = source._contents, source._geometry
    weight._is_whole = source._is_whole


def _address(weight: QuantizedWeight) -> int:
    """Programs compare addresses to find tied weights, so each weight needs one of its own."""
    return next((tensor.data_ptr() for tensor in weight._contents.tensors.values()), 0)


def _share_memory(weight: QuantizedWeight) -> Tensor:
    for tensor in weight._contents.tensors.values():
        tensor.share_memory_()
    return weight


def _contiguous(weight: QuantizedWeight, memory_format: Any = torch.contiguous_format) -> Tensor:
    # A copy would keep the codes, and with them the strides that the caller wants changed.
    if weight.is_contiguous(memory_format=memory_format):
        return weight
    return (weight * 1).contiguous(memory_format=memory_format)


def _on_values(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(weight: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
        result = method(products.dequantized(weight), *args, **kwargs)
        if weight._has_codes and hasattr(result, "setflags"):
            # The array is a copy, so a write to it would be lost.
            result.setflags(write=False)
        return result

    return call


_READ_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
_METHODS: dict[Any, Callable[..., Any]] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.data_ptr: _address,
    Tensor.share_memory_: _share_memory,
    Tensor.contiguous: _contiguous,
    **{method: _on_values(method) for method in _READ_MEMORY},
}


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tracing = private.is_tracing()
    if product := _PRODUCTS.get(function):
        direct = not (needs_the_dispatcher(*args, *kwargs.values()) or private.is_autocasting())
        if (direct or tracing) and (result := product(*args, **kwargs)) is not None:
            return result
    elif method := _METHODS.get(function):
        return method(*args, **kwargs)
    return _traced(function, args, kwargs) if tracing else function(*args, **kwargs)


def _traced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`torch.jit.trace` records a call before it is dispatched, so it must never see the weight."""
    if (operator := getattr(function, "default", function)) in portable.TWINS:
        return aten.with_packed_bytes(operator, args, kwargs)
    tensors = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if all(type(x) is QuantizedWeight for x in tensors):
        # Views and properties need no record, since they are the same in every run.
        with private.untraced():
            result = function(*args, **kwargs)
        if not any(type(x) is Tensor for x in private.tree_leaves(result)):
            return result
    return function(*aten.plain(args), **aten.plain(kwargs))


QuantizedWeight._call_function = staticmethod(_call)
