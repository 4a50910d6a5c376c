import pytest
import torch
from torch.library import opcheck

import opsmith  # noqa: F401
from support.bags import random_bags

ops = torch.ops.opsmith


def tables(**options):
    return [torch.randn(6, 4, **options), torch.randn(5, 4, **options)]


@pytest.mark.parametrize(
    ("sizes", "pooling"), [([], "sum"), ([], "none"), ([2, 4], "mean")], ids=str
)
def test_lookups_pass_opcheck(sizes, pooling):
    batch = random_bags([6, 5], sizes or 3)
    scales = torch.rand(len(batch[0]), requires_grad=True)
    opcheck(ops.embedding_forward, (tables(), *batch, None, sizes, pooling))
    opcheck(ops.embedding_lookup, (tables(requires_grad=True), *batch, scales, sizes, pooling))


def test_backward_operators_pass_opcheck():
    indices, offsets = random_bags([6, 5], 3)
    gradient = torch.randn(3, 8)
    opcheck(ops.embedding_sample_weights_gradient, (gradient, tables(), indices, offsets))
    opcheck(ops.embedding_dense_gradient, (tables(), gradient, indices, offsets))
    state = (tables(), [torch.ones(6), torch.ones(5)], [], [], torch.tensor(0))
    batches = ([gradient], [indices], [offsets], [None], [None])
    rule = ("rowwise_adagrad", torch.tensor(0.1))
    opcheck(ops.embedding_update, (*state, *batches, "sum", [], "fatal", "", *rule))
    opcheck(ops.embedding_initialize, (torch.zeros(3, 4), -1.0, 1.0, 7))
    opcheck(
        ops.bounds_check_indices,
        (torch.tensor([3, 3]), indices, offsets, "ignore", torch.tensor([0])),
    )


def test_tables_may_be_column_slices():
    matrix = torch.arange(12.0).view(2, 6)
    out = ops.embedding_forward(
        [matrix[:, 4:], matrix[:, :1]], torch.tensor([1, 0]), torch.arange(3)
    )
    assert out.tolist() == [[10, 11, 0]]
    with pytest.raises(RuntimeError, match="must have contiguous rows"):
        ops.embedding_forward([matrix.T], torch.tensor([1]), torch.arange(2))


def test_one_tensor_cannot_be_trained_as_two_tables():
    twice = [torch.zeros(2, 1)] * 2
    with pytest.raises(RuntimeError, match="share memory"):
        ops.embedding_dense_gradient(twice, torch.ones(1, 2), torch.tensor([0, 0]), torch.arange(3))


def test_rows_past_two_to_the_32_elements():
    # Only the touched pages become memory.
    table = torch.empty(2**32 + 8, 1, dtype=torch.float16)
    rows = torch.tensor([2**32 + 5, 5, 2**32 + 5])
    table[rows] = 0
    ops.embedding_dense_gradient([table], torch.tensor([[1.0], [2], [4]]), rows, torch.arange(4))
    assert ops.embedding_forward([table], rows, torch.arange(4)).tolist() == [[5], [2], [5]]
