"""The tensor class. `functions.py` and `aten.py` say what operations on it do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith import _torch_private as private
from opsmith._weights import programs
from opsmith._weights.contents import ARRAYS, Contents
from opsmith._weights.layout import Activations, Layout
from opsmith.formats import ScaledMatrix


class Geometry(NamedTuple):
    """Where a view lies in the float weight, if that were contiguous."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Geometry":
        stride = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            stride[axis - 1] = stride[axis] * max(shape[axis], 1)
        return cls(tuple(shape), tuple(stride))

    def transposed(self) -> "Geometry":
        """With its last two axes swapped."""
        size, stride = ((*x[:-2], *x[-2:][::-1]) for x in (self.size, self.stride))
        return Geometry(size, stride, self.offset)


def _held(name: str) -> Any:
    def get(weight: "QuantizedWeight") -> Tensor:
        if name not in weight._contents.tensors:
            raise AttributeError(f"the weight holds no `{name}`; see `scaled_matrix()`")
        return weight._contents.tensors[name]

    return property(get)


class QuantizedWeight(Tensor):
    """A layer's weight, which has the shape and dtype of the float one but holds codes.

    Linear products, lookups and 2-D convolutions with it run on opsmith's kernels, also through a
    transpose or a slice of its outputs. Any other operation gets the dequantized values. Casting it
    to another float dtype keeps the codes. Writing to it makes it hold floats, so no change is lost
    to rounding; `quantize_` then quantizes it again.
    """

    _contents: Contents
    _geometry: Geometry
    _is_whole: bool
    _call_function: Callable[..., Any]
    _call_operator: Callable[..., Any]

    # PyTorch's compiler reads the tensors inside a subclass as attributes.
    packed, floats = _held("packed"), _held("floats")
    codes, scales, offsets = map(_held, ARRAYS)

    @staticmethod
    def __new__(
        cls: Any, contents: Contents, dtype: torch.dtype, geometry: Geometry | None = None
    ) -> "QuantizedWeight":
        whole = Geometry.whole(contents.layout.shape)
        size, stride, offset = geometry = geometry or whole
        weight: QuantizedWeight = private.wrapper_tensor(cls, size, stride, offset, dtype)
        weight._contents, weight._geometry, weight._is_whole = contents, geometry, geometry == whole
        return weight

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def _parameter(cls, contents: Contents, dtype: torch.dtype) -> Any:
        programs.keep_packed_bytes_out(cls)
        with torch.inference_mode(False):
            return private.as_parameter(cls(contents, dtype))

    @property
    def format(self) -> str:
        """As `weights=` spells it."""
        if "floats" in self._contents.tensors:
            return str(self.dtype).removeprefix("torch.")
        return self._contents.layout.name

    @property
    def activations(self) -> Activations:
        return self._contents.layout.activations if self._has_codes else None

    @property
    def _has_codes(self) -> bool:
        return "floats" not in self._contents.tensors

    def scaled_matrix(self) -> ScaledMatrix:
        """A copy of the codes and scales of the whole weight, with a row for each output."""
        self._contents.require_values()
        return self._contents.unpacked()

    def __repr__(self) -> str:  # type: ignore[override]
        held = self._contents.layout if self._has_codes else "written to"
        return f"QuantizedWeight({held}, shape={list(self._geometry.size)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with private.without_subclass_functions():
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **(kwargs or {}))
            return cls._call_function(function, args, kwargs or {})

    @classmethod
    @private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with private.without_subclass_functions():
            return cls._call_operator(operator, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._contents.require_values()
        return list(self._contents.tensors), (self._contents.layout, self.dtype, self._geometry)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, context: Any, *_: Any) -> "QuantizedWeight":
        layout, dtype, geometry = context
        return QuantizedWeight(Contents(layout, dict(tensors)), dtype, geometry)

    def _stable_hash_for_caching(self) -> str:
        """The compiler's cache on disk is keyed by this, in place of the pickled values."""
        inner = {name: tuple(tensor.shape) for name, tensor in self._contents.tensors.items()}
        return repr((self._contents.layout, self.dtype, self._geometry, self.requires_grad, inner))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.inference_mode(False):
            twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(twin, self.requires_grad)
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._has_codes:
            return self.__deepcopy__({}).__reduce_ex__(protocol)
        contents, is_parameter = self._contents, isinstance(self, torch.nn.Parameter)
        # As bytes, because plain pickle cannot restore PyTorch's 8-bit floats.
        arrays = contents.unpacked()._arrays() if contents.tensors else {}
        stored = {name: array.view(torch.uint8) for name, array in arrays.items()}
        view = (self.dtype, tuple(self._geometry), is_parameter, self.requires_grad)
        return restore, (contents.layout.record(), stored, *view)


def contents_from_bytes(layout: Layout, stored: dict[str, Tensor]) -> Contents:
    if not stored or stored["codes"].is_meta:
        return Contents(layout)
    like = layout.empty("meta")._arrays()
    arrays = {name: stored[name].cpu().view(array.dtype) for name, array in like.items()}
    return Contents.packing(layout.matrix(arrays), layout)


def restore(
    record: str,
    stored: dict[str, Tensor],
    dtype: torch.dtype,
    geometry: tuple[Any, ...],
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    """Pickles name this function, so it keeps its module, name and arguments."""
    programs.keep_packed_bytes_out(QuantizedWeight)
    contents = contents_from_bytes(Layout.from_record(record), stored)
    weight: Tensor = QuantizedWeight(contents, dtype, Geometry(*geometry))
    return (private.as_parameter(weight) if is_parameter else weight).requires_grad_(requires_grad)


torch.serialization.add_safe_globals([restore])
