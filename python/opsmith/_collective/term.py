"""One rank's term of a sum of products."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Term(NamedTuple):
    """The arguments of the core's `matmul_all_reduce`, in order. It works out their mode.

    Attributes:
        x2: A matrix `[k, n]`, or a layer's packed bytes.
        layer_bias: That layer's own bias.
    """

    x1: Tensor
    x2: Tensor
    x1_format: str
    x2_format: str | None = None
    bias: Tensor | None = None
    x3: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    antiquant_group_size: int = 0
    dequant_scale: Tensor | None = None
    pertoken_scale: Tensor | None = None
    group_sizes: Sequence[int] = (0, 0, 0)
    comm_quant_mode: int = 0
    comm_quant_scale_1: Tensor | None = None
    comm_quant_scale_2: Tensor | None = None
    layer_bias: Tensor | None = None
    quantize_input: bool = False

    @property
    def compression(self) -> tuple[str, Tensor | None, Tensor | None]:
        """The format in which terms travel, and for int8 their scales and the sum's."""
        if self.comm_quant_scale_1 is not None and self.comm_quant_scale_2 is not None:
            return "int8", self.comm_quant_scale_1.flatten(), self.comm_quant_scale_2.flatten()
        return self.x1_format if self.comm_quant_mode else "float32", None, None
