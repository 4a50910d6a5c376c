import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import opsmith

FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
INDICES = st.sampled_from([torch.int32, torch.int64])
LAYOUTS = {
    "plain": lambda cache: cache,
    "heads first": lambda cache: cache.transpose(1, 2).contiguous().transpose(1, 2),
    "interleaved": lambda cache: torch.stack([cache, cache], dim=1)[:, 0],
    "padded": lambda cache: torch.cat([cache, cache], dim=3)[..., : cache.size(3)],
}


def random_bits(shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@given(
    st.sampled_from(
        [torch.float16, torch.bfloat16, torch.int8, torch.float8_e5m2, torch.complex128]
    ),
    INDICES,
    st.sampled_from([(1, 1, 1), (3, 2, 5), (4, 16, 16), (16, 8, 130)]),
    st.lists(st.integers(0, 3), max_size=6),
    st.sampled_from(list(LAYOUTS)),
)
def test_both_copies_equal_indexing(dtype, index, block, counts, layout):
    caches = [LAYOUTS[layout](random_bits((24, *block), dtype)) for _ in range(6)]
    counts, order = torch.tensor(counts).long(), torch.randperm(24)
    sources, destinations = order[torch.randint(20, 24, counts.shape)], order[: counts.sum()]
    pairs = torch.stack([sources.repeat_interleave(counts), destinations], dim=1)
    expected = [bits(cache).clone() for cache in caches]
    for cache in expected:
        cache[pairs[:, 1]] = cache[pairs[:, 0]]
    opsmith.block_copy(*caches[:2], sources.to(index), destinations, counts.cumsum(0).to(index))
    opsmith.copy_blocks(caches[2:4], caches[4:], pairs.to(index))
    assert all(map(torch.equal, map(bits, caches), expected))


def test_a_copy_that_is_larger_than_the_caches():
    cache = torch.empty(6, 32 << 17, dtype=torch.int64).random_().view(torch.uint8)[:, 3:-2]
    expected = cache[[0, 0, 2, 2, 2, 5]]
    opsmith.copy_blocks([cache], [], torch.tensor([[0, 1], [2, 3], [2, 4]]))
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(
    ("sources", "destinations", "ends", "message"),
    [
        ([0, 6], [1, 2], [1, 2], r"src_block_indices\[1\] is 6"),
        ([0], [1, -1], [2], "destination of copy 1 is block -1"),
        ([0, 4], [1, 2, 1], [2, 3], "destination block 1 is given twice"),
        ([0, 4], [1, 0], [1, 2], "block 0 is both"),
        ([0, 4], [1, 2], [2, 1], r"cum_sum\[1\] is 1"),
        ([0, 4], [1, 2], [1, 3], r"cum_sum\[1\] is 3"),
        ([0, 4], [1, 2], [0, 1], "must end at"),
        ([0, 4], [1, 2], [2], "cum_sum must have shape"),
        ([0.0], [1], [1], "int32 or int64"),
    ],
)
def test_a_refused_copy_writes_nothing(sources, destinations, ends, message):
    caches = torch.randn(2, 6, 4, 2, 8)
    before = caches.clone()
    with pytest.raises(RuntimeError, match=message):
        opsmith.block_copy(*caches, *map(torch.tensor, (sources, destinations, ends)))
    assert torch.equal(caches, before)


@given(
    FLOATS, FLOATS, INDICES, st.integers(0, 20), st.integers(1, 40), st.sampled_from(list(LAYOUTS))
)
def test_writes_go_to_their_slots(source, stored, index, tokens, width, layout):
    caches = [LAYOUTS[layout](torch.randn(5, 4, 3, w).to(stored)) for w in (width, 7)]
    new = [torch.randn(3, tokens, w).to(source).transpose(0, 1) for w in (width, 7)]
    kept = torch.rand(tokens) < 0.8
    slots = torch.randperm(20)[:tokens].where(kept, -1)
    expected = [cache.flatten(0, 1).clone() for cache in caches]
    for cache, rows in zip(expected, new, strict=True):
        cache[slots[kept]] = rows[kept].to(stored)
    opsmith.write_kv_cache(*new, *caches, slots.to(index))
    assert all(map(torch.equal, (cache.flatten(0, 1) for cache in caches), expected))


@pytest.mark.parametrize(
    ("slots", "dtype", "message"),
    [
        ([0, 8], torch.float8_e5m2, "there are 8 slots"),
        ([0, -2], torch.float8_e5m2, r"slot_mapping\[1\] is -2"),
        ([3, 3], torch.float8_e5m2, "slot 3 is given twice"),
        ([0, 1], torch.float8_e4m3fn, "the dtype of their cache"),
    ],
)
def test_a_refused_write_writes_nothing(slots, dtype, message):
    caches = torch.zeros(2, 2, 4, 1, 8, dtype=torch.float8_e5m2)
    with pytest.raises(RuntimeError, match=message):
        opsmith.write_kv_cache(*torch.ones(2, 2, 1, 8).to(dtype), *caches, torch.tensor(slots))
    assert not bits(caches).any()


@given(
    FLOATS,
    FLOATS,
    st.lists(st.sampled_from([0, 1, 2, 16, 17, 100, 257, 700]), max_size=3),
    st.sampled_from([1, 5, 16, 48]),
    st.tuples(st.integers(1, 3), st.integers(1, 9)),
    st.tuples(*[st.sampled_from([1, 7, 64, 80, 128, 200])] * 2),
    st.sampled_from([None, 0.02, 1.5]),
    st.sampled_from(list(LAYOUTS)),
)
def test_attention_equals_pytorchs_in_float64(
    dtype, stored, lengths, block, heads, widths, scale, layout
):
    (heads, group), each = heads, -(-max(lengths, default=0) // block) + 1
    tables = torch.randperm(len(lengths) * each).view(len(lengths), each)
    # What lies past a sequence's end must not be read into its result.
    caches = [
        LAYOUTS[layout](torch.full((tables.numel(), block, heads, w), torch.nan, dtype=stored))
        for w in widths
    ]
    query = torch.randn(len(lengths), heads * group, widths[0]).to(dtype)
    expected = torch.zeros(len(lengths), heads * group, widths[1], dtype=torch.float64)
    for s, length in enumerate(lengths):
        places = torch.arange(length)
        pair = [torch.randn(length, heads, w).to(stored) for w in widths]
        opsmith.write_kv_cache(*pair, *caches, tables[s, places // block] * block + places % block)
        tables[s, -(-length // block) :] = -1
        if length:
            keys, values = (t.double().transpose(0, 1)[None] for t in pair)
            expected[s] = functional.scaled_dot_product_attention(
                query[s, None, :, None].double(), keys, values, scale=scale, enable_gqa=True
            )[0, :, 0]
    actual = opsmith.paged_attention(query, *caches, tables, torch.tensor(lengths).int(), scale)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "table", "length", "message"),
    [
        (3, [0, 1], 8, "multiple of the cache's 2"),
        (2, [0, 1], 9, r"lengths\[0\] is 9"),
        (2, [0, 1], -1, r"lengths\[0\] is -1"),
        (2, [0, 3], 5, r"block_tables\[0, 1\] is 3"),
    ],
)
def test_bad_attention_names_the_cause(heads, table, length, message):
    with pytest.raises(RuntimeError, match=message):
        opsmith.paged_attention(
            torch.ones(1, heads, 8),
            *torch.ones(2, 3, 4, 2, 8),
            torch.tensor([table]),
            torch.tensor([length]),
        )
