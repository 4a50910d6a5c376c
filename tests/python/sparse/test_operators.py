"""What FBGEMM is no oracle for: bad input, more dtypes, more gradients, and PyTorch's contracts."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import opsmith  # noqa: F401
from support.bags import offsets_of
from support.sparse_cases import CASES, arguments_for

ops = torch.ops.opsmith
OWN = [name for name in CASES if hasattr(ops, name)]
DIFFERENTIABLE = [
    name
    for name in OWN
    if name.startswith(("permute", "jagged", "dense", "group", "keyed", "regroup", "batch_"))
    and not name.endswith(("bmm", "softmax"))  # These have no float64.
]
NOTHING = torch.zeros(0, dtype=torch.int64)


def with_gradients(name, seed):
    arguments = list(arguments_for(name, seed, 3))
    position = 2 if "sparse_data" in name else 0
    arguments[position] = tree_map_only(torch.Tensor, torch.Tensor.double, arguments[position])
    return tree_map_only(
        torch.Tensor,
        lambda t: t.double().requires_grad_() if t.is_floating_point() else t,
        arguments,
    )


@pytest.mark.parametrize("name", OWN)
def test_opcheck(name):
    arguments = with_gradients(name, 1) if name in DIFFERENTIABLE else arguments_for(name, 1)
    if "sparse_data" in name:
        # opcheck sums the outputs into the first one's dtype, so it cannot trace a gradient here.
        torch.library.opcheck(
            getattr(ops, name), tuple(arguments), test_utils="test_autograd_registration"
        )
        arguments = tree_map_only(torch.Tensor, lambda t: t.detach().long(), arguments)
    torch.library.opcheck(getattr(ops, name), tuple(arguments))


def test_a_permutation_compiles_with_its_gradient():
    def loss(values):
        return ops.permute_1D_sparse_data(tensor([1, 1]), tensor([1, 2]), values, None, 4)[1].sum()

    values = torch.ones(3, requires_grad=True)
    torch.compile(loss, fullgraph=True, backend="aot_eager")(values).backward()
    assert values.grad.tolist() == [0, 2, 2]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name):
    for seed in range(8):
        leaves, structure = torch.utils._pytree.tree_flatten(with_gradients(name, seed))

        def run(*flat, structure=structure):
            result = getattr(ops, name)(*structure.unflatten(flat))
            outputs = torch.utils._pytree.tree_leaves(result)
            return tuple(out for out in outputs if out is not None and out.is_floating_point())

        assert torch.autograd.gradcheck(run, leaves, fast_mode=True)


def test_keyed_selection_worked_example():
    values = torch.arange(10.0, 17).requires_grad_()
    lengths = tensor([1, 2, 0, 1, 1, 2])
    weights = torch.arange(7.0).requires_grad_()
    out = ops.keyed_jagged_index_select_dim1(
        values, lengths, offsets_of(lengths), tensor([1, 1, 2]), 3, weights
    )
    assert [part.tolist() for part in out] == [
        [11, 12, 11, 12, 14, 14, 15, 16],
        [2, 2, 0, 1, 1, 2],
        [1, 2, 1, 2, 4, 4, 5, 6],
    ]
    out[0].sum().backward(retain_graph=True)
    assert values.grad.tolist() == [0, 2, 2, 0, 2, 1, 1]
    assert weights.grad is None
    (3 * out[2]).sum().backward()
    assert weights.grad.tolist() == [0, 6, 6, 0, 6, 3, 3]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.float8_e4m3fn, torch.float64, torch.complex128]
)
def test_movers_take_any_dtype(dtype):
    def same(actual, expected):
        assert actual.dtype == dtype
        assert_close(actual.view(torch.uint8), tensor(expected).to(dtype).view(torch.uint8))

    data, lengths, swap = tensor([0, 2, 3]).to(dtype), tensor([1, 2]), tensor([1, 0])
    same(ops.permute_1D_sparse_data(swap, lengths, data, data)[2], [2, 3, 0])
    same(ops.group_index_select_dim0([data], [swap])[0], [2, 0])
    same(ops.permute_pooled_embs(data[None], offsets_of(lengths), swap, swap, swap), [[2, 3, 0]])
    padded = ops.jagged_to_padded_dense(data, [offsets_of(lengths)], [2], 1.0)
    same(padded, [[0, 1], [2, 3]])
    same(ops.dense_to_jagged(padded, [offsets_of(lengths)]), [0, 2, 3])
    same(
        ops.block_bucketize_sparse_features(
            lengths, tensor([1, 0, 1]), False, False, tensor([1]), 2, data
        )[2],
        [2, 0, 3],
    )


def test_a_mixed_group_keeps_each_gradient_in_its_own_type():
    inputs = [
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(3, 2, 2, dtype=torch.float64),
        torch.ones(2, 1),
    ]
    inputs[0].requires_grad_(), inputs[1].requires_grad_()
    out = ops.group_index_select_dim0(
        inputs, [torch.zeros(512, dtype=torch.int32), tensor([2, 2]), tensor([0])]
    )
    (out[0].sum() + out[1].sum() * (1 + 1e-12)).backward()
    assert inputs[0].grad.tolist() == [512, 0]  # Summed in bfloat16, it would stop at 256.
    assert inputs[1].grad[:, 0, 0].tolist() == [0, 0, 2 + 2e-12]


def test_a_key_that_no_group_takes_has_a_zero_gradient():
    pooled = torch.ones(1, 3, requires_grad=True)
    groups = ops.regroup_keyed_tensor([pooled], [["a", "b"]], [[1, 2]], [["b", "b"], []])
    assert [group.shape for group in groups] == [(1, 4), (1, 0)]
    groups[0].sum().backward()
    assert pooled.grad.tolist() == [[0, 2, 2]]


def test_a_broadcast_factor_of_another_type_gets_its_own_gradient():
    values, factors = torch.arange(6.0).view(3, 2), torch.ones(2, 1, 1).half().requires_grad_()
    ops.jagged_dense_elementwise_mul(values, [tensor([0, 2, 3])], factors).sum().backward()
    assert_close(factors.grad.flatten(), tensor([1, 9]).half())


def test_rows_past_the_limit_of_a_softmax_are_zero():
    out = ops.jagged_softmax(torch.full((4, 1), 1e4), tensor([0, 3, 4]), 2)
    assert out.flatten().tolist() == [0.5, 0.5, 0, 1]


def test_a_surplus_in_the_given_size_is_zero():
    assert ops.permute_1D_sparse_data(tensor([0]), tensor([1]), tensor([7]), None, 3)[
        1
    ].tolist() == [7, 0, 0]
    assert ops.dense_to_jagged(tensor([[7, 8]]), [tensor([1, 2])], 3).tolist() == [0, 7, 0]
    starts = tensor([0, 1, 3]), tensor([0, 2])
    assert ops.expand_into_jagged_permute(tensor([1]), *starts, 4).tolist() == [1, 2, 0, 0]
    assert ops.offsets_range(tensor([2]), 4).tolist() == [0, 0, 0, 1]


def test_empty_batches_and_ranks():
    zero, two = tensor([0]), tensor([1, 0])
    assert ops.asynchronous_complete_cumsum(NOTHING).tolist() == [0]
    assert ops.asynchronous_complete_cumsum(NOTHING.view(2, 0)).tolist() == [[0], [0]]
    assert ops.permute_2D_sparse_data(two, NOTHING.view(2, 0), NOTHING)[0].shape == (2, 0)
    assert ops.permute_2D_sparse_data(NOTHING, NOTHING.view(0, 4), NOTHING)[0].shape == (0, 4)
    assert ops.jagged_to_padded_dense(NOTHING, [zero], [3]).shape == (0, 3)
    assert ops.jagged_to_padded_dense(tensor([1]), [tensor([0, 1])], [0]).shape == (1, 0)
    assert ops.group_index_select_dim0([torch.ones(0, 2)], [NOTHING])[0].shape == (0, 2)
    for result in (
        ops.asynchronous_exclusive_cumsum(NOTHING),
        ops.offsets_range(NOTHING, 0),
        ops.segment_sum_csr(0, zero, NOTHING),
        ops.expand_into_jagged_permute(NOTHING, zero, zero, 0),
        ops.dense_to_jagged(NOTHING.view(0, 3), [zero]),
        *ops.permute_2D_sparse_data_input1D(two, NOTHING, NOTHING, 0)[:2],
        *ops.keyed_jagged_index_select_dim1(NOTHING, NOTHING, zero, NOTHING, 0),
        *ops.block_bucketize_sparse_features(NOTHING, NOTHING, False, False, two, 2)[:2],
        *ops.block_bucketize_sparse_features(NOTHING, NOTHING, False, False, NOTHING, 2)[:2],
    ):
        assert result.shape == (0,)


def near_the_limit(dtype, count):
    return torch.full((count,), torch.iinfo(dtype).max // (count - 1), dtype=dtype)


THREE, ROWS = tensor([7, 8, 9]), torch.ones(3, 2)
BUCKETS = (False, False, tensor([5]), 2)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("asynchronous_complete_cumsum", [near_the_limit(torch.int32, 9001)], "overflows int32"),
        ("asynchronous_inclusive_cumsum", [near_the_limit(torch.int64, 50001)], "overflows int64"),
        ("asynchronous_inclusive_cumsum", [tensor([2**31 - 1, 1, -5]).int()], "at element 1"),
        ("asynchronous_complete_cumsum", [torch.ones(1, 1, 1)], "one or two dimensions"),
        ("asynchronous_complete_cumsum", [tensor([True])], "got bool"),
        ("segment_sum_csr", [50, tensor([0, 2]), near_the_limit(torch.int32, 100)], "overflows"),
        ("segment_sum_csr", [2, tensor([0, 2]), THREE], "csr_seg ends at 2, past the limit of 1"),
        ("offsets_range", [tensor([0, 3, 2]), 4], "entry 2 is 2, after 3"),
        ("offsets_range", [tensor([0, 5]), 4], "ends at 5"),
        ("invert_permute", [tensor([0, 1, 1])], r"permute\[2\] repeats 1"),
        ("invert_permute", [tensor([0, -1])], r"permute\[1\] is -1"),
        ("expand_into_jagged_permute", [tensor([0]), tensor([0, 1]), tensor([0, 2]), 2], "only 1"),
        (
            "expand_into_jagged_permute",
            [tensor([0]), tensor([0, 2]), tensor([0, 2]), 1],
            "output_offset ends at 2, past the limit of 1",
        ),
        ("permute_1D_sparse_data", [tensor([2]), tensor([1, 2]), THREE], r"permute\[0\] is 2"),
        ("permute_1D_sparse_data", [tensor([0]), tensor([4, -1]), THREE], "entry 1 is -1"),
        ("permute_2D_sparse_data", [tensor([0]), tensor([[4, -1]]), THREE], "entry 1 is -1"),
        ("permute_2D_sparse_data", [tensor([0]), tensor([[2**62] * 4]), THREE], "more than the 3"),
        ("permute_1D_sparse_data", [tensor([0]), tensor([3]), THREE, None, 2], "add up to 3"),
        ("permute_1D_sparse_data", [tensor([0]), tensor([3]), THREE, torch.ones(2)], "both have 3"),
        ("permute_2D_sparse_data_input1D", [tensor([0]), THREE, THREE, 2], "no multiple of stride"),
        (
            "permute_pooled_embs",
            [THREE[None], tensor([0, 1, 4]), *[tensor([1, 0])] * 3],
            "ends at 4",
        ),
        ("permute_pooled_embs", [THREE[None], tensor([0, 1, 3]), *[tensor([1, 1])] * 3], "repeats"),
        ("block_bucketize_sparse_features", [tensor([2]), THREE, *BUCKETS], "add up to 2"),
        ("block_bucketize_sparse_features", [tensor([3]), THREE, *BUCKETS[:3], 0], "my_size"),
        (
            "block_bucketize_sparse_features",
            [tensor([3]), THREE, *BUCKETS, None, None, -1, [THREE]],
            "start at 0",
        ),
        ("jagged_to_padded_dense", [THREE, [tensor([0, 4])], [2]], r"offsets\[0\] ends at 4"),
        ("jagged_to_padded_dense", [THREE, [tensor([0, 2]), tensor([0, 3])], [2, 2]], "ends at 2"),
        ("jagged_to_padded_dense", [THREE, [tensor([0, 1])] * 6, [1] * 6], "1 to 5 levels"),
        ("jagged_to_padded_dense", [THREE, [tensor([0, 1])], [2**62]], "cannot allocate"),
        ("dense_to_jagged", [THREE[None], [tensor([0, 3])], 2], "ends at 3"),
        ("dense_to_jagged", [THREE[None], [tensor([0, 1, 2])]], "must have shape"),
        (
            "keyed_jagged_index_select_dim1",
            [THREE, tensor([3]), tensor([0, 3]), tensor([1]), 1],
            r"indices\[0\] is 1",
        ),
        (
            "keyed_jagged_index_select_dim1",
            [THREE, tensor([3]), tensor([0, 2]), tensor([0]), 1],
            "disagree",
        ),
        (
            "group_index_select_dim0",
            [[THREE, THREE], [tensor([0]), tensor([0, 3])]],
            r"indices_group\[1\]\[1\] is 3",
        ),
        ("group_index_select_dim0", [[THREE], [THREE, THREE]], "equally long"),
        ("get_unique_indices", [torch.ones(2), 5, True], "int32 or int64"),
        (
            "jagged_dense_elementwise_mul",
            [ROWS, [tensor([0, 3])], ROWS[None, :, :0]],
            "must have shape",
        ),
        ("jagged_dense_bmm", [ROWS, tensor([0, 4]), ROWS.T[None, :, :2], 3], "offsets ends at 4"),
        ("jagged_dense_bmm", [ROWS, tensor([0, 3]), ROWS[None], 3], "y must have shape"),
        ("jagged_jagged_bmm", [ROWS, ROWS[:2], tensor([0, 2]), 3], "y_values must have shape"),
        ("jagged_softmax", [ROWS, tensor([0, 3]), -1], "max_L must not be negative"),
        ("batched_dense_vec_jagged_2d_mul", [ROWS, ROWS, tensor([0, 3])], "3 heads do not divide"),
        ("regroup_keyed_tensor", [[ROWS], [["a"]], [[2]], [["b"]]], "no tensor has the key 'b'"),
        ("regroup_keyed_tensor", [[ROWS], [["a"]], [[3]], [["a"]]], "its tensor 0 has 2"),
        ("regroup_keyed_tensor", [[ROWS], [["a"]], [[1, 1]], [["a"]]], "a length for each"),
        (
            "permute_multi_embedding",
            [[ROWS], tensor([[0, 0, 0, 0, 2, 0], [0, 0, 0, 1, 1, 0]]), NOTHING, NOTHING, [2]],
            "two moves write column 1 of output 0",
        ),
        ("batch_index_select_dim0", [THREE, tensor([3]), [1], [3], [1]], r"\[0\] is 3"),
        ("batch_index_select_dim0", [THREE, tensor([0]), [2], [3], [1]], "add up to 2"),
        ("batch_index_select_dim0", [THREE, THREE * 0, [1, 2], [1, 2], [1, 1], True], "equal"),
        ("jagged_index_select", [ROWS, tensor([1, 2]), tensor([2])], r"indices\[0\] is 2"),
        ("jagged_index_select", [ROWS, tensor([1, 2]), tensor([1]), 1], "have 2 rows"),
        ("reorder_batched_ad_lengths", [THREE, tensor([0, 2]), 3], "from 0 to num_ads_in_batch"),
        (
            "reorder_batched_ad_indices",
            [tensor([0, 3]), THREE, tensor([0, 2]), tensor([0, 1]), 1],
            "which have 3 ids",
        ),
    ],
)
def test_bad_input_is_refused(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(*arguments)
