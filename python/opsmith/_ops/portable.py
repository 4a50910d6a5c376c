"""For each operator that reads packed weights, a twin that takes their codes and scales instead.

Packed bytes suit one instruction set and one release, so saved programs call the twins. A twin
packs on its first call, and keeps the bytes for as long as the codes live unchanged.
"""

import functools
import weakref
from typing import Any

from torch import Tensor

from opsmith import _contract, _memory
from opsmith._contract.signature import Signature
from opsmith._ops.library import direct, fake, library, ops
from opsmith._torch_private import Operator, schema_of, version_of

_PACKED = "Tensor packed"
_PORTABLE = (
    "Tensor weight_codes, Tensor? weight_scales, Tensor? weight_offsets, str weight_format, "
    "int[] weight_layout"
)

_kept: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, Tensor]]] = weakref.WeakKeyDictionary()
"""By the codes' storage and then their address: what was packed, and the bytes."""


@functools.cache
def position_of_packed(operator: Operator) -> int:
    return Signature.of(operator).names.index("packed")


def _packed(codes: Tensor, scales: Any, offsets: Any, format: str, layout: list[int]) -> Tensor:
    arrays = [array for array in (codes, scales, offsets) if array is not None]
    versions = [(x.data_ptr(), x.shape, version_of(x)) for x in arrays]
    kept, source = _kept.setdefault(codes.untyped_storage(), {}), (versions, format, layout)
    if (found := kept.get(codes.data_ptr())) is None or found[0] != source:
        packed = ops.pack_weights(codes.flatten(0, -2), scales, offsets, format, layout)
        found = kept[codes.data_ptr()] = source, _memory.use_huge_pages(packed)
    return found[1]


def _twin_of(operator: Operator) -> Any:
    name, position = f"_{Signature.of(operator).name}_portable", position_of_packed(operator)
    arguments = str(schema_of(operator)).partition("(")[2].replace(_PACKED, _PORTABLE)
    library.define(f"{name}({arguments}")
    call = direct(operator)

    def run(*args: Any) -> Any:
        return call(
            *args[:position], _packed(*args[position : position + 5]), *args[position + 5 :]
        )

    library.impl(name, run, "CPU")
    fake(name)(lambda *args: operator(*args[: position + 1], *args[position + 5 :]))
    twin = getattr(ops, name).default
    _contract.enforce(library, twin, differentiable=True)
    return twin


_READERS = (
    "linear linear_sliced linear_of_codes linear_static gather_weights convolve convolve_static"
)
TWINS = {(op := getattr(ops, name).default): _twin_of(op) for name in _READERS.split()}
