"""Gradients that FBGEMM's operators lack or get wrong, against finite differences."""

import pytest
import torch
from torch import tensor
from torch.utils._pytree import tree_leaves

from support.plugin import plugged_in

pytest.importorskip("fbgemm_gpu")

fbgemm = torch.ops.fbgemm
REPEATS = tensor([2, 0, 2])
LENGTHS = tensor([[1, 0], [0, 2], [2, 1]])
OFFSETS = tensor([0, 1, 1, 1, 3, 5, 6])
IDS = tensor([9, 0, 4, 7, 1, 20])
UNUSED = torch.empty(0, dtype=torch.int64)


def bucketize(operator, sequence, weights):
    return operator(LENGTHS, IDS, False, sequence, tensor([3, 4, 5]), 2, weights)


# Each takes six values and six weights.
CALLS = {
    "1D": lambda v, w: fbgemm.permute_1D_sparse_data(REPEATS, LENGTHS.sum(1), v, w),
    "2D": lambda v, w: fbgemm.permute_2D_sparse_data(REPEATS, LENGTHS, v, w),
    "2D's alias": lambda v, w: fbgemm.permute_sparse_data(REPEATS, LENGTHS, v, w),
    "flat lengths": lambda v, w: fbgemm.permute_2D_sparse_data_input1D(
        REPEATS, LENGTHS.flatten(), v, 2, w
    ),
    "flat data": lambda v, w: fbgemm.permute_2D_sparse_data(
        REPEATS[None], LENGTHS, v.view(2, 3), torch.cat([w, v])
    ),
    "keyed": lambda v, w: fbgemm.keyed_jagged_index_select_dim1(
        v, LENGTHS.flatten(), OFFSETS, tensor([1, 1, 0]), 2, w
    ),
    "segment sums": lambda v, w: fbgemm.segment_sum_csr(2, tensor([1, 2, 2, 5]), torch.cat([v, w])),
    "buckets": lambda v, w: bucketize(fbgemm.block_bucketize_sparse_features, False, v * w),
    "buckets of rows": lambda v, w: bucketize(
        fbgemm.block_bucketize_sparse_features, True, torch.stack([v, w], 1)
    ),
    "buckets for inference": lambda v, w: bucketize(
        fbgemm.block_bucketize_sparse_features_inference, False, v * w
    ),
    "blocks without inverse lists": lambda v, w: fbgemm.permute_pooled_embs(
        torch.stack([v, w]), tensor([0, 1, 3, 6]), tensor([2, 0, 1]), UNUSED, UNUSED
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_gradient_is_right(name):
    def floats(values, weights):
        outputs = tree_leaves(CALLS[name](values, weights))
        # Joined, because gradcheck passes over an output that requires no gradient.
        return torch.cat([t.flatten() for t in outputs if t is not None and t.is_floating_point()])

    inputs = [torch.randn(6, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with plugged_in():
        assert torch.autograd.gradcheck(floats, inputs)


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_is_right_or_refused(name):
    def total(values):
        outputs = tree_leaves(CALLS[name](values, values * 2))
        return sum(t.sum() for t in outputs if t is not None and t.is_floating_point())

    values, step = torch.randn(6, dtype=torch.float64), 1e-6
    with plugged_in():
        expected = (total(values + step) - total(values - step)) / (2 * step)
        try:
            _, slope = torch.func.jvp(total, (values,), (torch.ones_like(values),))
        except RuntimeError:
            return
    torch.testing.assert_close(slope, expected, rtol=1e-5, atol=1e-5)
