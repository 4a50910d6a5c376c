"""The arguments that the sparse operators are timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WIDTH = 64
_RANKS = 8
_ROWS = 1_000_000


class Size(NamedTuple):
    samples: int
    features: int
    mean_length: int


SIZES = {"small": Size(256, 26, 3), "large": Size(4096, 100, 10)}


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


class Inputs:
    """One random batch, as TorchRec holds it: int32 lengths and int64 ids. Each method returns
    the arguments of the operator of that name."""

    def __init__(self, size: Size) -> None:
        self.samples, self.features, mean = size
        self.longest = 2 * mean
        self.lengths = torch.randint(self.longest + 1, (self.features * self.samples,)).int()
        self.offsets = _offsets(self.lengths)
        self.count = int(self.offsets[-1])

    def ids(self) -> Tensor:
        return torch.randint(_ROWS, (self.count,))

    def asynchronous_complete_cumsum(self) -> tuple[Any, ...]:
        return (self.lengths,)

    def offsets_range(self) -> tuple[Any, ...]:
        return self.offsets[:-1].long(), self.count

    def segment_sum_csr(self) -> tuple[Any, ...]:
        return self.samples, torch.arange(self.features + 1).int(), self.lengths

    def invert_permute(self) -> tuple[Any, ...]:
        return (torch.randperm(self.count).int(),)

    def expand_into_jagged_permute(self) -> tuple[Any, ...]:
        permute = torch.randperm(len(self.lengths)).int()
        return permute, self.offsets, _offsets(self.lengths[permute]), self.count

    def permute_2D_sparse_data(self) -> tuple[Any, ...]:
        return torch.randperm(self.features).int(), self.lengths.view(self.features, -1), self.ids()

    def permute_1D_sparse_data(self) -> tuple[Any, ...]:
        return torch.randperm(len(self.lengths)).int(), self.lengths, self.ids()

    def permute_pooled_embs(self) -> tuple[Any, ...]:
        starts, permute = torch.arange(self.features + 1) * _WIDTH, torch.randperm(self.features)
        pooled = torch.rand(self.samples, self.features * _WIDTH)
        return pooled, starts, permute, starts, permute.argsort()

    def block_bucketize_sparse_features(self, sequence: bool = False) -> tuple[Any, ...]:
        block_sizes = torch.full((self.features,), _ROWS // _RANKS)
        return self.lengths, self.ids(), False, sequence, block_sizes, _RANKS

    def block_bucketize_sparse_features_inference(self) -> tuple[Any, ...]:
        return *self.block_bucketize_sparse_features(sequence=True), None, None, -1, None, True

    def jagged_to_padded_dense(self) -> tuple[Any, ...]:
        return self.ids(), [self.offsets], [self.longest]

    def jagged_2d_to_dense(self) -> tuple[Any, ...]:
        offsets = self.offsets[: self.samples + 1]
        return torch.rand(int(offsets[-1]), _WIDTH), offsets, self.longest

    def dense_to_jagged(self) -> tuple[Any, ...]:
        offsets = self.offsets[: self.samples + 1]
        return torch.rand(self.samples, self.longest, _WIDTH), [offsets], int(offsets[-1])

    def keyed_jagged_index_select_dim1(self) -> tuple[Any, ...]:
        picked = torch.randint(self.samples, (self.samples,))
        return self.ids(), self.lengths, self.offsets, picked, self.samples

    def group_index_select_dim0(self) -> tuple[Any, ...]:
        shape, groups = (self.samples, _WIDTH), range(self.features)
        return (
            [torch.rand(shape, requires_grad=True) for _ in groups],
            [torch.randint(self.samples, shape[:1]) for _ in groups],
            [torch.rand(shape) for _ in groups],
        )

    def get_unique_indices(self) -> tuple[Any, ...]:
        return self.ids(), _ROWS, True


OPERATORS = [name for name in vars(Inputs) if not name.startswith("_") and name != "ids"]

Run = Callable[..., Any]


def select_with_permute_1d(
    values: Tensor, lengths: Tensor, _: Tensor, picked: Tensor, samples: int
) -> list[Tensor]:
    """What stands in for keyed_jagged_index_select_dim1 in FBGEMM's CPU build."""
    permute = (torch.arange(0, len(lengths), samples)[:, None] + picked).flatten().int()
    new_lengths, new_values, _ = torch.ops.fbgemm.permute_1D_sparse_data(permute, lengths, values)
    return [new_values, new_lengths]


def with_backward(select: Run) -> Run:
    def run(inputs: list[Tensor], indices: list[Tensor], gradients: list[Tensor]) -> Any:
        outputs = select(inputs, indices)
        return outputs, torch.autograd.grad(outputs, inputs, gradients)

    return run


def index_select_each(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return [table.index_select(0, rows) for table, rows in zip(inputs, indices, strict=True)]


def torch_unique(ids: Tensor, *_: Any) -> Any:
    return torch.unique(ids, return_counts=True)


def trimmed_unique(*arguments: Any) -> Any:
    values, count, counts = torch.ops.fbgemm.get_unique_indices(*arguments)
    return values[:count], counts[:count]
