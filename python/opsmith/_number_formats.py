"""The core's table of number formats."""

from typing import Literal, NamedTuple

import torch

from opsmith._ops.library import ops


class NumberFormat(NamedTuple):
    name: str
    kind: Literal["floating", "integer", "minifloat"]
    bits: int
    """That a code takes up."""
    dtype: torch.dtype
    """That holds the codes."""
    own_dtype: torch.dtype | None
    """PyTorch's float type for them, if it has one."""
    mx_name: str
    """Its name with e8m0 scales in blocks of 32, or else empty."""
    lowest: float
    highest: float
    takes_int8_activations: bool

    @property
    def middle_code(self) -> int:
        """The zero point that gives an unsigned format both signs."""
        return int(self.highest + 1) // 2 if self.kind == "integer" and self.lowest == 0 else 0

    def stored_columns(self, columns: int) -> int:
        return -(-columns * self.bits // (8 * self.dtype.itemsize))

    def columns_in(self, stored: int) -> int:
        return stored * 8 * self.dtype.itemsize // self.bits


FORMATS = {
    name: NumberFormat(name, kind, bits, getattr(torch, held), getattr(torch, own, None), *rest)
    for name, kind, bits, held, own, *rest in zip(*ops._number_formats(), strict=True)
}

MX_FORMATS = {format.mx_name: format for format in FORMATS.values() if format.mx_name}
"""The format of the elements, by the name of the whole."""

_NAMED = FORMATS | MX_FORMATS

# These are names as `weights=` spells them.
FLOAT_FORMATS = tuple(name for name, format in _NAMED.items() if format.kind == "floating")
INTEGER_FORMATS = tuple(name for name, format in _NAMED.items() if format.kind == "integer")
BYTE_INTEGER_FORMATS = tuple(name for name in INTEGER_FORMATS if FORMATS[name].bits == 8)
SIGNED_BYTE_FORMATS = tuple(name for name in BYTE_INTEGER_FORMATS if FORMATS[name].lowest < 0)
SUB_BYTE_FORMATS = tuple(name for name, format in _NAMED.items() if format.bits < 8)
INTEGER_PRODUCTS = tuple(name for name, format in _NAMED.items() if format.takes_int8_activations)
"""The formats whose weights can multiply int8 activations."""
