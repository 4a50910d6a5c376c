"""The arguments that the sparse operators are timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WIDTH = 64
_RANKS = 8
_ADS = 32  # In each request.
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


class FurtherInputs(Inputs):
    """The same for the operators that compute, regroup and quantize."""

    def _segments(self) -> tuple[Tensor, Tensor]:
        offsets = self.offsets[: self.samples + 1].long()
        return torch.randn(int(offsets[-1]), _WIDTH), offsets

    def _padded(self) -> Tensor:
        return torch.randn(self.samples, self.longest, _WIDTH)

    def _pooled(self) -> Tensor:
        return torch.randn(self.samples, self.features * _WIDTH)

    def jagged_dense_elementwise_add_jagged_output(self) -> tuple[Any, ...]:
        values, offsets = self._segments()
        return values, [offsets], self._padded()

    def jagged_dense_dense_elementwise_add_jagged_output(self) -> tuple[Any, ...]:
        return *self.jagged_dense_elementwise_add_jagged_output(), self._padded()

    jagged_dense_elementwise_mul = jagged_dense_elementwise_add_jagged_output

    def batched_dense_vec_jagged_2d_mul(self) -> tuple[Any, ...]:
        return torch.randn(2 * self.samples, self.longest), *self._segments()

    def jagged_dense_bmm(self) -> tuple[Any, ...]:
        return *self._segments(), torch.randn(self.samples, _WIDTH, _WIDTH) / 8, self.longest

    def jagged_jagged_bmm(self) -> tuple[Any, ...]:
        values, offsets = self._segments()
        return values, torch.randn_like(values) / 8, offsets, self.longest

    def jagged_softmax(self) -> tuple[Any, ...]:
        return *self._segments(), self.longest

    def jagged_index_select(self) -> tuple[Any, ...]:
        values, offsets = self._segments()
        return values, offsets.diff(), torch.randint(self.samples, (self.samples,))

    def batch_index_select_dim0(self) -> tuple[Any, ...]:
        rows, counts = (
            torch.randint(self.samples, self.lengths.shape),
            [self.samples] * self.features,
        )
        return self._pooled().flatten(), rows, counts, counts, [_WIDTH] * self.features, True

    def regroup_keyed_tensor(self) -> tuple[Any, ...]:
        names = [f"feature {number}" for number in range(self.features)]
        shuffled = [names[number] for number in torch.randperm(self.features)]
        keys, groups = [names[::2], names[1::2]], [shuffled[::2], shuffled[1::2]]
        pooled = [torch.randn(self.samples, len(own) * _WIDTH) for own in keys]
        return pooled, keys, [[_WIDTH] * len(own) for own in keys], groups

    def permute_multi_embedding(self) -> tuple[Any, ...]:
        pooled, *names = self.regroup_keyed_tensor()
        return pooled, *torch.ops.fbgemm.kt_regroup_arguments(pooled[0], *names)

    def reorder_batched_ad_lengths(self) -> tuple[Any, ...]:
        return self.lengths, torch.arange(0, self.samples + 1, _ADS).int(), self.samples

    def reorder_batched_ad_indices(self) -> tuple[Any, ...]:
        reordered = self.lengths.view(-1, self.features, _ADS).transpose(0, 1).flatten()
        return self.offsets, self.ids(), _offsets(reordered), *self.reorder_batched_ad_lengths()[1:]

    def FloatToFused8BitRowwiseQuantized(self) -> tuple[Any, ...]:
        return (self._pooled().view(-1, _WIDTH),)

    def Fused8BitRowwiseQuantizedToFloat(self) -> tuple[Any, ...]:
        return (torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(self._pooled().view(-1, _WIDTH)),)

    def FloatToBfloat16Quantized(self) -> tuple[Any, ...]:
        return (self._pooled(),)

    def Bfloat16QuantizedToFloat(self) -> tuple[Any, ...]:
        return (self._pooled().bfloat16(),)

    def FloatToHFP8Quantized(self) -> tuple[Any, ...]:
        return self._pooled(), 4, 7, 480.0

    def HFP8QuantizedToFloat(self) -> tuple[Any, ...]:
        return torch.ops.fbgemm.FloatToHFP8Quantized(*self.FloatToHFP8Quantized()), 4, 7


GROUPS = {"ids and layouts": Inputs, "arithmetic, regrouping and formats": FurtherInputs}


def operators_of(inputs: type[Inputs]) -> list[str]:
    return [name for name in vars(inputs) if not name.startswith("_") and name != "ids"]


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
