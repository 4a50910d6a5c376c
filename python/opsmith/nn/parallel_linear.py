"""Linear layers that are split among ranks, for inference."""

from typing import Any

import torch
from torch import Tensor

from opsmith._collective import matmul
from opsmith._collective.communicator import Communicator
from opsmith._collective.gradients import without_gradient
from opsmith._number_formats import INTEGER_FORMATS
from opsmith._weights.contents import Contents
from opsmith._weights.derived import current
from opsmith._weights.layout import Activations, Scheme
from opsmith.formats import Block
from opsmith.nn.quantized_linear import QuantizedLinear, weight_of


def _share(tensor: Tensor, axis: int, communicator: Communicator, parts: int = 1) -> Tensor:
    """This rank's share of each of `parts` equal stretches of an axis."""
    if parts < 1 or tensor.size(axis) % (parts * communicator.size):
        raise ValueError(
            f"{tensor.size(axis)} features do not divide into {parts} x {communicator.size} shares"
        )
    shares: Tensor = tensor.unflatten(axis, (parts, communicator.size, -1))
    return shares.select(axis + 1, communicator.rank).flatten(axis, axis + 1)


class _ParallelLinear(torch.nn.Module):
    """Shares have one shape on all ranks, so a `state_dict` says whose it holds."""

    def __init__(self, shard: QuantizedLinear, communicator: Communicator) -> None:
        super().__init__()
        self.shard, self.communicator = shard, communicator

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # It is a tensor, because safetensors and distributed checkpoints drop the metadata.
        share = [self.communicator.rank, self.communicator.size]
        destination[prefix + "share"] = torch.tensor(share, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        rank, size = own = self.communicator.rank, self.communicator.size
        share = state_dict.pop(prefix + "share", None)  # Version 0.1.0 recorded none.
        saved = own if share is None else tuple(share.tolist())
        # A group of one may prepare the shares of a larger one, or inspect them.
        if saved != own and size > 1 and saved[1] > 1:
            raise RuntimeError(
                f"{prefix}shard is the share of rank {saved[0]} of {saved[1]}, but this is rank "
                f"{rank} of {size}: each rank must save and load a state_dict of its own"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


class RowParallelLinear(_ParallelLinear):
    """Each rank has a share of the inputs, and all get the whole output.

    Args:
        shard: This rank's columns of the weights, with the whole bias, which is added once.
    """

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        communicator: Communicator,
        weights: str = "float32",
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool = False,
    ) -> "RowParallelLinear":
        """Keeps this rank's share of a whole layer, with the options of `QuantizedLinear`."""
        weight = _share(weight_of(linear), 1, communicator)
        scheme = Scheme(weights, activations, group_size, offsets)
        shard = QuantizedLinear._from_weight(weight, current(linear, "bias"), scheme)
        return cls(shard, communicator)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x` is this rank's share. `residual` is the same on all ranks, and is added once."""
        group = self.communicator
        return group._together(matmul.sum_layers, x, self.shard, group, residual)


class ColumnParallelLinear(_ParallelLinear):
    """Each rank has the whole input, and gets a share of the outputs.

    Args:
        shard: This rank's rows of the weights and of the bias.
        gather_output: Give every rank all the outputs.
        parts: How many equal layers this one joins, such as 3 for queries, keys and values. A
            rank has its share of each.
    """

    def __init__(
        self,
        shard: QuantizedLinear,
        communicator: Communicator,
        *,
        gather_output: bool = False,
        parts: int = 1,
    ) -> None:
        super().__init__(shard, communicator)
        self.gather_output, self.parts = gather_output, parts

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        communicator: Communicator,
        weights: str = "float32",
        *,
        activations: Activations = None,
        group_size: int | Block | None = None,
        offsets: bool = False,
        gather_output: bool = False,
        parts: int = 1,
    ) -> "ColumnParallelLinear":
        """Keeps this rank's share of a whole layer, with the options of `QuantizedLinear`."""
        weight = _share(whole := weight_of(linear), 0, communicator, parts)
        if (bias := current(linear, "bias")) is not None:
            bias = _share(bias, 0, communicator, parts)
        scheme = Scheme(weights, activations, group_size, offsets)
        layout = scheme.layout(weight.shape)
        if layout.block[0] == 1 and layout.format in INTEGER_FORMATS and not whole.is_meta:
            # The search for scales looks at all the rows, and must not depend on the ranks.
            matrix = Contents.quantized(whole, scheme.layout(whole.shape)).unpacked()
            own = {n: _share(x, 0, communicator, parts) for n, x in matrix._arrays().items()}
            shard = QuantizedLinear.from_codes(layout.matrix(own), bias, activations=activations)
        else:
            shard = QuantizedLinear._from_weight(weight, bias, scheme)
        return cls(shard, communicator, gather_output=gather_output, parts=parts)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gather_output:
            return self.shard.forward(x)
        return self.communicator._together(self._gathered, x)

    def _gathered(self, x: Tensor) -> Tensor:
        own = self.shard.forward(x)
        ranks, width = self.communicator.size, self.shard.out_features // self.parts

        def join() -> Tensor:
            # Whatever can fail comes before the collective, while the others can still be told.
            joined = own.new_empty((*own.shape[:-1], ranks * own.size(-1)))
            by_rank = joined.unflatten(-1, (self.parts, ranks, width)).movedim(-2, 0)
            by_rank.copy_(self.communicator._gather(own[None]).view(by_rank.shape))
            return joined

        return without_gradient(join, [own])
