"""A 1x1 convolution with most of its weights pruned."""

from typing import Any

import torch
from torch import Tensor

from opsmith._epilogue import Clamp
from opsmith._ops.library import direct, ops
from opsmith._weights.derived import current

_convolve_sparse = direct(ops.convolve_sparse.default)


class SparseConv2d(torch.nn.Module):
    """A 1x1 convolution that keeps only the weights that are not zero, for inference.

    Here it is channels-first images that are the fast ones.
    """

    offsets: Tensor
    channels: Tensor
    values: Tensor
    bias: Tensor | None

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.register_buffer("offsets", torch.zeros(out_channels + 1, dtype=torch.int64))
        self.register_buffer("channels", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("values", torch.zeros(0))
        self.register_buffer("bias", torch.zeros(out_channels) if bias else None)

    @classmethod
    def from_float(cls, conv: torch.nn.Conv2d) -> "SparseConv2d":
        """Keeps those weights of a 1x1 `nn.Conv2d` that are not zero."""
        plain = (*conv.kernel_size, *conv.stride, conv.groups) == (1,) * 5
        if conv.transposed or not plain or conv.padding not in ((0, 0), "same", "valid"):
            raise ValueError(
                f"a sparse layer is 1x1, with no stride, padding or groups, got {conv}"
            )
        layer = cls(conv.in_channels, conv.out_channels, conv.bias is not None)
        weight = current(conv, "weight").detach().to("cpu", torch.float32).flatten(1)
        kept = weight != 0
        layer.offsets[1:] = kept.sum(1).cumsum(0)
        layer.channels, layer.values = kept.nonzero()[:, 1].int(), weight[kept]
        if conv.bias is not None:
            layer.bias = current(conv, "bias").detach().to("cpu", torch.float32, copy=True)
        return layer

    def forward(self, x: Tensor, *, clamp: Clamp = (None, None)) -> Tensor:
        if x.dim() != 4 or x.size(1) != self.in_channels:
            raise ValueError(
                f"x must be [batch, {self.in_channels}, height, width], got {list(x.shape)}"
            )
        # The offsets, channels, values and bias. Finding each by name would cost a microsecond.
        out: Tensor = _convolve_sparse(x, *self._buffers.values(), *clamp)
        return out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {len(self.values)} weights"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (values := state_dict.get(prefix + "values")) is not None:
            self.channels, self.values = (
                x.new_zeros(values.numel()) for x in (self.channels, self.values)
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
