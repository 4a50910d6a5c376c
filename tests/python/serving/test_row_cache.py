import hypothesis.strategies as st
import pytest
import torch
from hypothesis import example, given

import opsmith  # noqa: F401
from support.bags import random_bags
from support.cache_model import CacheModel
from support.row_cache import Cache

ops = torch.ops.opsmith


def state_of(cache):
    names = ("residents", "last_used", "last_missed", "uses", "statistics")
    return [torch.as_tensor(getattr(cache, name)).tolist() for name in names]


def test_linearizing():
    first_rows, ids = torch.tensor([0, -1, 10, 30]), torch.tensor([4, -1, 7, 0, 19])
    offsets = torch.tensor([0, 2, 3, 5])
    assert ops.linearize_cache_indices(first_rows, ids, offsets).tolist() == [4, 30, 30, 10, 29]
    assert ops.linearize_cache_indices(first_rows, ids[2:], offsets, None, -1, 2).tolist() == [
        30,
        10,
        29,
    ]
    bags = torch.tensor([0, 2, 2, 3], dtype=torch.int32)
    assert ops.linearize_cache_indices(first_rows, ids, offsets, bags, 2).tolist() == [
        4,
        30,
        7,
        10,
        29,
    ]
    by_row = ops.linearize_cache_indices_from_row_idx(
        first_rows, torch.tensor([2, 1, 0]).int(), torch.tensor([5, 5, -1]).int()
    )
    assert (by_row.dtype, by_row.tolist()) == (torch.int32, [15, 30, 30])


def test_known_answers():
    lru = Cache("lru", 2, 32)
    lru.populate([3, 2, 0, 3, 12], 1)
    assert lru.statistics.tolist() == [1, 5, 4, 3, 0, 0]
    assert lru.lookup([3, 2, 0, 5, 12]).tolist() == [1, 32, 0, -1, -1]
    lru.populate([3, 1], 2)
    assert lru.lookup([1]).tolist() == [3]

    lfu = Cache("lfu", 2, 32)
    lfu.populate([3, 0, 3, 2, 12], 1)
    assert lfu.lookup([0, 2, 3]).tolist() == [1, 32, 0]

    direct = Cache("direct", 4, 1)
    direct.populate([4, 5, 2, 12], 1)
    direct.populate([7, 4, 6], 2)
    state = torch.cat([direct.residents, direct.last_used, direct.last_missed], dim=1).T
    assert state.tolist() == [[-1, 4, -1, 6], [0, 2, 0, 2], [0, 3, 0, 3]]
    assert direct.lookup([4, 7, 6]).tolist() == [1, -1, 3]


@given(
    st.sampled_from(["lru", "lfu", "direct"]),
    st.integers(1, 9),
    st.sampled_from([1, 3, 4, 32, 64]),
    st.sampled_from([20, 400]),
    st.integers(1, 60),
)
@example("lru", 100, 32, 9000, 2000)
@example("lfu", 100, 32, 9000, 2000)
@example("direct", 3000, 1, 9000, 2000)
def test_policies_follow_the_model_and_never_change_a_lookup(policy, sets, ways, rows, samples):
    ways = 1 if policy == "direct" else ways
    cache, model = Cache(policy, sets, ways, rows), CacheModel(sets, ways, 2 * rows)
    lookup = ops.int_nbit_split_embedding_codegen_lookup_function
    for time in range(1, 6):
        ids, offsets = random_bags([rows + 1] * 3, samples)
        ids -= 1
        linear = ops.linearize_cache_indices(cache.first_rows, ids, offsets)
        cache.populate(linear, time)
        if len(linear):
            getattr(model, policy)(linear.tolist(), time)
        locations = cache.lookup(linear)
        assert locations.tolist() == model.lookup(linear.tolist())
        assert state_of(cache) == state_of(model)
        cached = cache.packed.lookup_arguments(ids, offsets, cache=(cache.rows, locations))
        assert torch.equal(lookup(*cached), lookup(*cache.packed.lookup_arguments(ids, offsets)))


def test_lookups_read_the_cache_and_updates_write_it():
    cache = Cache("lru", 2, 4)
    cache.populate([3], 1)
    held = (cache.rows, cache.lookup([3]))
    arguments = cache.packed.lookup_arguments(
        torch.tensor([3]), torch.tensor([0, 1, 1, 1]), cache=held
    )
    lookup = ops.int_nbit_split_embedding_codegen_lookup_function
    new = torch.nn.functional.pad(ops.quantize_rows(torch.full((1, 16), 2.0), "int4")[0], (0, 4))
    zero = torch.tensor([0])
    ops.emb_inplace_update(*cache.packed.layout(2), new, zero.int(), zero + 3, zero, 16, *held)
    assert torch.equal(cache.packed.tables[0][3], new)
    cache.packed.buffer.zero_()
    assert lookup(*arguments)[0, :16].tolist() == [2] * 16


def test_a_lookup_can_fill_the_start_of_a_given_output():
    residents, out = torch.tensor([[5, 7]]), torch.full((3,), 9, dtype=torch.int32)
    indices, two = torch.tensor([7, 6, 5]), torch.tensor([2], dtype=torch.int32)
    assert (
        ops.lxu_cache_lookup(indices, residents, -1, False, None, two, out).data_ptr()
        == out.data_ptr()
    )
    assert out.tolist() == [1, -1, 9]
    with pytest.raises(RuntimeError, match="statistics cannot be gathered"):
        ops.lxu_cache_lookup(indices, residents, -1, True, torch.zeros(6).int(), two)


@pytest.mark.parametrize("policy", ["lru", "lfu", "direct"])
def test_a_bad_call_leaves_the_cache_as_it_was(policy):
    cache = Cache(policy, 4, 1)
    cache.populate([1], 1)
    before = state_of(cache)
    with pytest.raises(RuntimeError, match=r"linear_cache_indices\[1\] is 13"):
        cache.populate([1, 13], 2)
    cache.feature_of_row[9] = 0
    cache.packed.starts[2] = cache.packed.starts[1]
    with pytest.raises(RuntimeError, match="linear index 9 is outside the"):
        cache.populate([1, 2, 9], 2)
    assert state_of(cache) == before
