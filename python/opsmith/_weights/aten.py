"""What PyTorch's operators do with a quantized weight.

These run below autograd, autocast and `vmap`, and the compiler traces through them. So those tools
treat the weight as they would the float one.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from opsmith import _torch_private as private
from opsmith._contract.signature import Signature
from opsmith._ops import portable
from opsmith._weights import products
from opsmith._weights.contents import Contents
from opsmith._weights.tensor import Geometry, QuantizedWeight

aten = torch.ops.aten

_RULES: dict[Any, Callable[..., Any]] = {}
"""Each gives None if it does not apply."""


def rule(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def plain(arguments: Any) -> Any:
    return private.tree_map_only(QuantizedWeight, products.dequantized, arguments)


def _call(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (found := _RULES.get(operator)) and (result := found(*args, **kwargs)) is not None:
        return result
    if operator in portable.TWINS:
        return with_packed_bytes(operator, args, kwargs)
    # Inference mode hands over whole the operators that are made of others.
    if private.is_composite(operator):
        return private.call_composite(operator, *args, **kwargs)
    if operator.is_view and (views := _views(operator, args, kwargs)) is not None:
        return views
    if private.schema_of(operator).is_mutable:
        return _write(operator, args, kwargs)
    return operator(*plain(args), **plain(kwargs))


QuantizedWeight._call_operator = staticmethod(_call)


def with_packed_bytes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Our own operators take a quantized weight for their packed bytes."""
    position = portable.position_of_packed(operator)
    if kwargs or not products.has_codes(weight := args[position]):
        return operator(*plain(args), **plain(kwargs))
    before, after = plain(args[:position]), plain(args[position + 1 :])
    return products.on_contents(operator)(*before, weight._contents, *after)


# Views and copies.


def _view(weight: QuantizedWeight, geometry: Geometry) -> QuantizedWeight:
    # A view shares its base's version counter, which an inference tensor does not have.
    if weight.is_inference() == torch.is_inference_mode_enabled():
        return QuantizedWeight(weight._contents, weight.dtype, geometry)
    with torch.inference_mode(weight.is_inference()):
        return QuantizedWeight(weight._contents, weight.dtype, geometry)


@rule(aten.detach.default, aten.alias.default)
def _same(weight: QuantizedWeight) -> Tensor:
    return _view(weight, weight._geometry)


@rule(aten.t.default)
def _transposed(weight: QuantizedWeight) -> Tensor:
    return _view(weight, weight._geometry.transposed())


def _views(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch works out each view's geometry, on a tensor that has no values."""
    weight, *rest = args
    if any(isinstance(x, Tensor | torch.SymInt) for x in private.tree_leaves((rest, kwargs))):
        return None
    with private.without_dispatch_modes():
        whole = torch.empty(weight._contents.layout.shape, dtype=weight.dtype, device="meta")
        shells = operator(whole.as_strided(*weight._geometry), *rest, **kwargs)
    if any(x.dtype != weight.dtype or x.is_neg() for x in private.tree_leaves(shells)):
        return None
    return private.tree_map_only(
        Tensor,
        lambda x: _view(weight, Geometry(tuple(x.shape), x.stride(), int(x.storage_offset()))),
        shells,
    )


@rule(aten._to_copy.default, aten.clone.default)
def _copy(
    weight: QuantizedWeight,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Tensor | None:
    dtype, view = dtype or weight.dtype, weight._geometry
    stays = (device is None or device.type == "cpu") and layout in (None, torch.strided)
    if not (weight._has_codes and stays and dtype in (*products.KERNEL_FLOATS, torch.float64)):
        return None
    # Packed filters suit every memory format, so a model that changes its own keeps them.
    if memory_format in (None, torch.preserve_format):
        same = weight._is_whole or products.first_row(weight, view.transposed()) is not None
    else:
        same = weight._is_whole
    if same or (products.first_row(weight, view) is not None and memory_format is None):
        return QuantizedWeight(weight._contents.copy(), dtype, view)
    return None


@rule(aten.empty_like.default)
def _empty_like(weight: QuantizedWeight, **options: Any) -> Tensor:
    # `to_empty` must leave a weight that still waits for its checkpoint as it is.
    if not weight._contents.tensors and (same := _copy(weight, **options)) is not None:
        return cast(Tensor, same)
    given: dict[str, Any] = {"dtype": weight.dtype, "device": "cpu"}
    given |= {name: value for name, value in options.items() if value is not None}
    if given.get("memory_format") == torch.preserve_format:
        del given["memory_format"]
    return torch.empty(weight.shape, **given)


# Products and lookups.


@rule(aten.mm.default)
def multiply(left: Any, right: Any, bias: Any = None) -> Tensor | None:
    if type(right) is QuantizedWeight:
        return products.linear(left, right, right._geometry.transposed(), bias)
    if type(left) is QuantizedWeight and bias is None and right.dim() == 2:
        product = products.linear(right.T, left, left._geometry)
        return None if product is None else product.T.contiguous()
    return None


@rule(aten.addmm.default)
def multiply_and_add(
    bias: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1
) -> Tensor | None:
    return multiply(left, right, bias) if beta == 1 and alpha == 1 else None


@rule(aten.bmm.default)
def _multiply_batches(left: Any, right: Any) -> Tensor | None:
    if type(right) is not QuantizedWeight or type(left) is QuantizedWeight:
        return None
    stack, (batches, rows) = right._geometry.transposed(), left.shape[:2]
    if batches != stack.size[0]:
        return None
    if batches == 1 or stack.stride[0] == 0:
        matrix = Geometry(stack.size[1:], stack.stride[1:], stack.offset)
        return products.linear(left, right, matrix)
    ends = torch.arange(1, batches + 1, device="cpu") * rows
    out = products.linear_by_groups(left.flatten(0, 1), right, stack, ends)
    return None if out is None else out.view(batches, rows, stack.size[1])


@rule(aten._grouped_mm.default)
def _multiply_groups(
    left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    if type(right) is not QuantizedWeight or offs is None or bias is not None or out_dtype:
        return None
    return products.linear_by_groups(left, right, right._geometry.transposed(), offs)


@rule(aten.embedding.default)
def _embedding(weight: Any, indices: Tensor, *_: Any) -> Tensor | None:
    return products.embedding(weight, indices) if weight.dim() == 2 else None


@rule(aten.index_select.default)
def _index_select(weight: Any, dim: int, index: Tensor) -> Tensor | None:
    return products.embedding(weight, index) if dim == 0 and index.dim() == 1 else None


@rule(aten.index.Tensor)
def _index(weight: Any, indices: Sequence[Tensor | None]) -> Tensor | None:
    if len(indices) != 1 or (index := indices[0]) is None or index.dtype != torch.int64:
        return None
    return products.embedding(weight, torch.where(index < 0, index + len(weight), index))


@rule(aten.convolution.default)
def _convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Tensor | None:
    transposed, output_padding, groups = rest
    more = output_padding if transposed else None
    return products.convolve(x, weight, bias, stride, padding, dilation, more, groups)


# Writes.


@rule(aten.copy_.default)
def _copy_codes(target: Any, source: Any, non_blocking: bool = False) -> Tensor | None:
    if not (products.has_codes(source) and type(target) is QuantizedWeight):
        return None
    if not (source._is_whole and target._is_whole and source.shape == target.shape):
        return None
    if source._contents is not target._contents:
        target._contents.become(source._contents)
    return target


def _write(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A weight that changes holds floats from then on: rounding could swallow a small change."""
    if torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(f"{operator} cannot change the shape of a quantized weight")
    signature = Signature.of(operator)
    given = dict(zip(signature.names, args, strict=False)) | kwargs
    destinations = private.tree_leaves([given.get(signature.names[i]) for i in signature.written])
    before: dict[Contents, tuple[Contents, Tensor]] = {}
    try:
        for weight in filter(products.has_codes, destinations):
            if torch.compiler.is_compiling() or private.is_functionalizing():
                raise NotImplementedError("compiled code cannot write to a quantized weight")
            contents = weight._contents
            with torch.inference_mode(False):
                floats = products.dequantized(QuantizedWeight(contents, weight.dtype))
            before[contents] = contents.copy(), floats.clone()
            contents.become(Contents(contents.layout, {"floats": floats}))
        result = operator(*plain(args), **plain(kwargs))
    finally:
        # Initializers and broadcasts often write what was there already.
        for contents, (codes, floats) in before.items():
            if torch.equal(contents.tensors["floats"], floats):
                contents.become(codes)
    returns = private.schema_of(operator).returns
    if not any(each.alias_info for each in returns):
        return result
    return destinations[0] if len(returns) == 1 else tuple(destinations)
