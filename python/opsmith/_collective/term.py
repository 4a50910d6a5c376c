"""One rank's term of a sum of products."""

from typing import Any, NamedTuple

from torch import Tensor

from opsmith.formats import ScaledMatrix


class Term(NamedTuple):
    """`(x @ weights.T + inner_bias) * row_scales * column_scales + bias + residual`.

    Attributes:
        weights: Packed bytes, or a matrix `[n, k]`.
        bias: If it is int32, it counts as `inner_bias`, exactly.
        compression: The format in which terms travel, and for int8 their scales and the sum's.
    """

    x: ScaledMatrix
    weights: Tensor
    quantize_input: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None
    inner_bias: Tensor | None = None
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    compression: tuple[str, Tensor | None, Tensor | None] = ("float32", None, None)

    def arguments(self) -> tuple[Any, ...]:
        """As the operator takes them."""
        return (*self.x._arguments(), *self[1:-1], *self.compression)
