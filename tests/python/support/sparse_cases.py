"""Random valid arguments for each of FBGEMM's sparse operators."""

import random

import torch

from support.bags import offsets_of

CASES = {}
INDEX = (torch.int32, torch.int64)
COMMON = (*INDEX, torch.float32, torch.float16, torch.bfloat16)


def case(*names):
    def register(make):
        CASES.update(dict.fromkeys(names, make))
        return make

    return register


def arguments_for(name, seed, size=6):
    torch.manual_seed(seed)
    return CASES[name](random.Random(seed), size)


def _lengths(rng, *shape):
    return torch.randint(rng.choice([2, 5, 40]), shape, dtype=rng.choice(INDEX))


def _values(rng, *shape, dtypes=COMMON):
    return (torch.randn(shape) * 20).to(rng.choice(dtypes))


def _maybe(rng, value):
    return value if rng.random() < 0.5 else None


@case(
    "asynchronous_complete_cumsum", "asynchronous_inclusive_cumsum", "asynchronous_exclusive_cumsum"
)
def _scan(rng, size):
    shape = rng.choice([[rng.randint(0, 30 * size)], [3, rng.randint(1, 20 * size)]])
    return (rng.choice([_values, _lengths])(rng, *shape),)


@case("offsets_range")
def _offsets_range(rng, size):
    offsets = offsets_of(_lengths(rng, rng.randint(1, size)))
    return offsets[: -1 if rng.random() < 0.5 else None], int(offsets[-1])


@case("segment_sum_csr")
def _segment_sum(rng, size):
    segments, scale = offsets_of(_lengths(rng, rng.randint(1, size))), rng.randint(1, 4)
    return (
        scale,
        segments,
        rng.choice([_values, _lengths])(rng, *rng.choice([[], [1]]), scale * int(segments[-1])),
    )


@case("invert_permute")
def _invert(rng, size):
    return (torch.randperm(rng.randint(0, 20 * size), dtype=rng.choice(INDEX)),)


@case("expand_into_jagged_permute")
def _expand(rng, size):
    lengths = _lengths(rng, rng.randint(1, size))
    permute = torch.randperm(len(lengths), dtype=lengths.dtype)
    return permute, offsets_of(lengths), offsets_of(lengths[permute]), int(lengths.sum())


def _permuting(rng, lengths):
    permute = torch.randint(len(lengths), (rng.randint(0, 2 * len(lengths)),), dtype=torch.int32)
    count = int(lengths.sum())
    size = _maybe(rng, int(lengths[permute].sum()))
    return permute, lengths, _values(rng, count), _maybe(rng, torch.rand(count)), size


@case("permute_1D_sparse_data")
def _permute_1d(rng, size):
    permute, lengths, *rest = _permuting(rng, _lengths(rng, rng.randint(1, size)))
    return permute, rng.choice([lengths, lengths[None]]), *rest


@case("permute_2D_sparse_data", "permute_sparse_data")
def _permute_2d(rng, size):
    return _permuting(rng, _lengths(rng, rng.randint(1, 5), rng.randint(0, size)))


@case("permute_2D_sparse_data_input1D")
def _permute_flat(rng, size):
    permute, lengths, values, *rest = _permuting(rng, _lengths(rng, 4, rng.randint(1, size)))
    return permute, lengths.flatten(), values, lengths.size(1), *rest


@case(*(f"permute_pooled_embs{end}" for end in ("", "_split", "_auto_grad", "_auto_grad_split")))
def _pooled(rng, size):
    widths = torch.randint(1, 30, (rng.randint(1, 6),))
    permute = torch.randperm(len(widths))
    pooled = _values(rng, rng.randint(0, size), int(widths.sum()))
    return pooled, offsets_of(widths), permute, offsets_of(widths[permute]), permute.argsort()


@case("block_bucketize_sparse_features")
def _bucketize(rng, size):
    features, ranks, dtype = rng.randint(1, 3), rng.randint(1, 5), rng.choice(INDEX)
    variable = rng.random() < 0.3
    sizes = [rng.randint(1, size) for _ in range(features)] if variable else [size] * features
    lengths = _lengths(rng, sum(sizes))
    ids = torch.randint(
        rng.choice([-50, 0]), rng.choice([100, 2**31]), (int(lengths.sum()),), dtype=dtype
    )
    block_sizes = torch.tensor([rng.choice([0, 1, 7, 30]) for _ in range(features)], dtype=dtype)
    totals = _maybe(rng, torch.randint(1, 4, (features,), dtype=dtype) * ranks)
    boundaries = None
    if rng.random() < 0.3:
        boundaries = [offsets_of(torch.randint(1, 30, (ranks,), dtype=dtype)) for _ in sizes]
    flag = lambda: rng.random() < 0.5  # noqa: E731
    return (
        *(lengths, ids, flag(), flag(), block_sizes, ranks, _maybe(rng, torch.rand(len(ids)))),
        *(torch.tensor(sizes, dtype=lengths.dtype) if variable else None, max(sizes), boundaries),
        *(flag(), totals, _maybe(rng, torch.rand(features) < 0.5)),
    )


@case("block_bucketize_sparse_features_inference")
def _bucketize_inference(rng, size):
    arguments = _bucketize(rng, size)
    # FBGEMM fills the mapping only for a sequence.
    return *arguments[:10], arguments[3], *arguments[10:]


def _levels(rng, size, count):
    dtype, offsets, segments = rng.choice(INDEX), [], rng.randint(1, size)
    for level in range(count):
        longest = 12 if level == count - 1 else 3
        offsets.append(offsets_of(torch.randint(longest + 1, (segments,), dtype=dtype)))
        segments = int(offsets[-1][-1])
    return offsets, [rng.randint(1, 3) for _ in range(count - 1)] + [rng.randint(1, 14)], segments


@case("jagged_to_padded_dense")
def _to_dense(rng, size):
    offsets, extents, count = _levels(rng, size, rng.choice([1, 1, 1, 2, 3, 5]))
    return (
        _values(rng, count, *rng.choice([[], [3], [40]])),
        offsets,
        extents,
        rng.choice([0.0, -2.0]),
    )


@case("dense_to_jagged")
def _to_jagged(rng, size):
    offsets, extents, count = _levels(rng, size, rng.choice([1, 1, 1, 2, 3, 5]))
    return _values(rng, len(offsets[0]) - 1, *extents, rng.choice([1, 9])), offsets, count


@case("jagged_2d_to_dense")
def _2d_to_dense(rng, size):
    offsets, extents, count = _levels(rng, size, 1)
    return _values(rng, count, 5), offsets[0], extents[0]


@case("jagged_1d_to_dense")
def _1d_to_dense(rng, size):
    offsets, extents, count = _levels(rng, size, 1)
    return _values(rng, count), offsets[0], extents[0], -1


@case("group_index_select_dim0")
def _group(rng, size):
    dtype = rng.choice([torch.float32, torch.float64])
    inputs = [torch.randn(rng.randint(1, size), rng.randint(1, 70), dtype=dtype) for _ in range(3)]
    return inputs, [
        torch.randint(len(x), (rng.randint(1, size),), dtype=rng.choice(INDEX)) for x in inputs
    ]


@case("get_unique_indices")
def _unique(rng, size):
    dtype = rng.choice(INDEX)
    limit = rng.choice([1, 9, 5000, torch.iinfo(dtype).max])
    ids = torch.randint(rng.choice([0, -limit]), limit, (rng.randint(0, 10 * size),), dtype=dtype)
    return ids, limit, rng.random() < 0.7


@case("get_unique_indices_with_inverse")
def _unique_with_inverse(rng, size):
    return *_unique(rng, size), True


@case("keyed_jagged_index_select_dim1")
def _keyed(rng, size):
    samples = rng.randint(1, size)
    lengths = _lengths(rng, rng.randint(1, 3) * samples)
    count, picked = int(lengths.sum()), torch.randint(samples, (rng.randint(0, size),))
    return (
        _values(rng, count),
        lengths,
        offsets_of(lengths),
        picked,
        samples,
        _maybe(rng, torch.rand(count)),
    )


FLOATS = COMMON[2:]


def _whole(dtype, *shape):
    """Small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


def _jagged_and_dense(rng, size, dense_operands):
    offsets, extents, count = _levels(rng, size, rng.choice([1, 1, 1, 2, 3]))
    dtype, width = rng.choice(FLOATS), rng.choice([1, 3, 20])
    shape = len(offsets[0]) - 1, *extents, width
    return _whole(dtype, count, width), offsets, *(_whole(dtype, *shape) for _ in dense_operands)


@case("jagged_dense_elementwise_add_jagged_output", "jagged_dense_elementwise_mul")
def _with_dense(rng, size):
    return _jagged_and_dense(rng, size, "y")


@case("jagged_dense_dense_elementwise_add_jagged_output")
def _with_two_dense(rng, size):
    return _jagged_and_dense(rng, size, "yz")


def _matrices(rng, size):
    """The offsets, a limit that may cut segments short, the rows, and a type."""
    (offsets,), (longest,), count = _levels(rng, size, 1)
    return offsets, longest, count, rng.choice(FLOATS)


@case("batched_dense_vec_jagged_2d_mul")
def _weighted_sums(rng, size):
    (offsets, longest, count, dtype), heads = _matrices(rng, size), rng.randint(1, 3)
    weights = _whole(dtype, (len(offsets) - 1) * heads, longest)
    return weights, _whole(dtype, count, heads * rng.choice([1, 5, 20])), offsets


@case("jagged_dense_bmm")
def _times_dense(rng, size):
    (offsets, longest, count, dtype), depth = _matrices(rng, size), rng.randint(1, 9)
    dense = _whole(dtype, len(offsets) - 1, depth, rng.choice([1, 5, 20]))
    return _whole(dtype, count, depth), offsets, dense, longest


@case("jagged_jagged_bmm")
def _times_jagged(rng, size):
    offsets, longest, count, dtype = _matrices(rng, size)
    return *(_whole(dtype, count, rng.choice([1, 5, 20])) for _ in "xy"), offsets, longest


@case("jagged_softmax")
def _softmax(rng, size):
    offsets, _, count, _ = _matrices(rng, size)
    return torch.randn(count, rng.choice([1, 5, 20])), offsets, 12


def _keyed_tensors(rng, size):
    """Each key goes to at least one group, since FBGEMM leaves the others' gradients unwritten."""
    keys = [[f"{t}.{k}" for k in range(rng.randint(1, 4))] for t in range(rng.randint(1, 3))]
    lengths = [[rng.randint(1, 20) for _ in own] for own in keys]
    chosen = [key for own in keys for key in own] + rng.choices(keys[0], k=rng.randint(0, 2))
    rng.shuffle(chosen)
    count, samples, dtype = (
        min(rng.randint(1, 3), len(chosen)),
        rng.randint(1, size),
        rng.choice(FLOATS),
    )
    pooled = [_whole(dtype, samples, sum(own)) for own in lengths]
    return pooled, keys, lengths, [chosen[group::count] for group in range(count)]


case("regroup_keyed_tensor")(_keyed_tensors)


@case("permute_multi_embedding", "permute_multi_embedding_function")
def _regroup(rng, size):
    pooled, keys, lengths, groups = _keyed_tensors(rng, size)
    places = {
        key: (t, sum(lengths[t][:k]), lengths[t][k])
        for t, own in enumerate(keys)
        for k, key in enumerate(own)
    }
    moves, widths, latest = [], [0] * len(groups), {}
    for g, key in ((g, key) for g, group in enumerate(groups) for key in group):
        source, start, width = places[key]
        # FBGEMM links the moves of one key, and marks all but the first with a minus sign.
        if key in latest:
            earlier = moves[latest[key]]
            earlier[5] = len(moves) * (-1 if earlier[5] < 0 else 1)
        moves.append([source, g, start, widths[g], width, -(10**6) if key in latest else 0])
        latest[key], widths[g] = len(moves) - 1, widths[g] + width
    lists = moves, list(map(sum, lengths)), widths
    return pooled, *(torch.tensor(each, dtype=torch.int32) for each in lists), widths


@case("batch_index_select_dim0")
def _batch_select(rng, size):
    interleaved, matrices = rng.random() < 0.5, range(rng.randint(1, 4))
    rows, columns = ([rng.randint(1, most) for _ in matrices] for most in (size, 30))
    counts = [size if interleaved else rng.randint(1, size) for _ in matrices]
    indices = torch.cat([torch.randint(r, (n,)) for r, n in zip(rows, counts, strict=True)])
    inputs = _whole(rng.choice(FLOATS), sum(map(int.__mul__, rows, columns)))
    return inputs, indices, counts, rows, columns, interleaved


@case("batch_index_select_dim0_tensor")
def _batch_select_by_tensors(rng, size):
    inputs, indices, *sizes, interleaved = _batch_select(rng, size)
    return inputs, indices, *map(torch.tensor, sizes), interleaved


@case("jagged_index_select")
def _select_segments(rng, size):
    lengths = _lengths(rng, rng.randint(1, size))
    indices = torch.randint(len(lengths), (rng.randint(1, size),), dtype=rng.choice(INDEX))
    values = _values(rng, int(lengths.sum()), rng.choice([1, 7]))
    return values, lengths, indices, _maybe(rng, int(lengths[indices].sum()))


def _ads(rng, size):
    """Lengths by request, and the same by feature."""
    ads, features = torch.randint(1, 6, (rng.randint(1, size),)).int(), rng.randint(1, 3)
    broadcast = rng.random() < 0.5
    requests = [torch.randint(4, (features, 1 if broadcast else n)).int() for n in ads.tolist()]
    joined = torch.cat(
        [r.expand(features, n) for r, n in zip(requests, ads.tolist(), strict=True)], 1
    )
    lengths = torch.cat([request.flatten() for request in requests])
    return lengths, joined.flatten(), (offsets_of(ads), int(ads.sum()), broadcast)


@case("reorder_batched_ad_lengths")
def _ad_lengths(rng, size):
    lengths, _, batch = _ads(rng, size)
    return lengths.to(rng.choice(COMMON[:3])), *batch


@case("reorder_batched_ad_indices")
def _ad_ids(rng, size):
    lengths, reordered, batch = _ads(rng, size)
    ids = _values(rng, int(lengths.sum()), dtypes=COMMON[:3])
    return offsets_of(lengths), ids, offsets_of(reordered), *batch, int(reordered.sum())
