"""The operators that FBGEMM has only for CUDA, against plain Python, and its own CPU lookup."""

import itertools
import random

import pytest
import torch
from torch import tensor

from support.bags import offsets_of
from support.plugin import plugged_in

pytest.importorskip("fbgemm_gpu")

fbgemm, ops = torch.ops.fbgemm, torch.ops.opsmith


@pytest.mark.parametrize("seed", range(20))
def test_unique_indices_follow_their_definition(seed):
    rng, samples = random.Random(seed), [0, 1, 5, 2000][seed % 4]
    torch.manual_seed(seed)
    sharing = [rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    rows = [rng.choice([1, 9, 10**6]) for _ in sharing]
    lengths = [torch.randint(5, (features * samples,)) for features in sharing]
    ids = [torch.randint(r, (int(n.sum()),)) for r, n in zip(rows, lengths, strict=True)]
    # As TorchRec has them: a table's rows count with its last feature, its features with its first.
    starts = offsets_of(
        tensor([n for r, f in zip(rows, sharing, strict=True) for n in [0] * (f - 1) + [r]])
    )
    groups = offsets_of(tensor([n for f in sharing for n in [f] + [0] * (f - 1)]))
    with plugged_in():
        new_lengths, offsets, unique, inverse = fbgemm.jagged_unique_indices(
            starts, groups, offsets_of(torch.cat(lengths)), torch.cat(ids)
        )
    expected = [own.unique() for own in ids]
    assert torch.equal(unique, torch.cat(expected))
    assert torch.equal(offsets, offsets_of(new_lengths))
    firsts = itertools.accumulate(map(len, expected), initial=0)
    places = [
        first + torch.searchsorted(u, own)
        for first, u, own in zip(firsts, expected, ids, strict=False)
    ]
    assert torch.equal(inverse, torch.cat(places))
    for own, distinct in zip(new_lengths.split(list(map(len, lengths))), expected, strict=True):
        assert own.tolist() == [len(range(bag, len(distinct), len(own))) for bag in range(len(own))]


def empty_table(slots, dtype=torch.int64):
    return torch.full((slots, 1), -1, dtype=dtype), torch.full((slots, 1), -1, dtype=torch.int32)


def find(operator, ids, identities, probes, **options):
    return operator(ids, identities, probes, circular_probe=True, readonly=True, **options)[0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("options", [{}, {"opt_in_prob": 100, "num_reserved_slots": 7}])
@pytest.mark.parametrize("buckets", [1, 4])
def test_fbgemm_finds_what_we_insert(dtype, fallback, options, buckets):
    ids, (identities, _) = torch.randint(2**62, (6000,)), empty_table(4000, dtype)
    options = {"disable_fallback": not fallback, **options}
    if buckets > 1:
        options |= {"local_sizes": torch.full_like(ids, 1000), "offsets": ids % 4 * 1000}
    with plugged_in():
        slots, evicted = fbgemm.zero_collision_hash(ids, identities, 5, True, **options)
        found = find(fbgemm.zero_collision_hash, ids, identities, 5, **options)
    assert evicted is None
    assert (identities >= 0).sum() > 3500
    assert torch.equal(slots, found)
    assert torch.equal(slots, find(fbgemm.zero_collision_hash, ids, identities, 5, **options))


def insert_one(held, scores, reach, id, score, threshold, lowest):
    """Returns the slot, and whether an id was evicted from it."""
    known = [s for s in reach if held[s] == id]
    empty = [s for s in reach if held[s] == -1]
    expired = [s for s in reach if scores[s] < threshold]
    if lowest:
        choices = known or empty or sorted(expired, key=scores.__getitem__)
    else:
        choices = known or [s for s in reach if s in empty or s in expired]
    if not choices:
        return reach[0], False
    slot, evicts = choices[0], held[choices[0]] not in (id, -1)
    held[slot], scores[slot] = id, score if lowest else max(scores[slot], score)
    return slot, evicts


@pytest.mark.parametrize("lowest", [False, True])
def test_insertion_and_eviction_follow_their_definition(lowest):
    size, probes, total = 50, 4, 0
    identities, metadata = empty_table(size)
    held, scores = [-1] * size, [-1] * size
    for hour in range(1, 30):
        ids, given = torch.randint(150, (25,)), torch.randint(hour, hour + 4, (25,)).int()
        # In an empty table FBGEMM falls back to each id's first slot.
        homes = find(fbgemm.zero_collision_hash, ids, empty_table(size)[0], probes).tolist()
        expected = [
            insert_one(
                held, scores, [(home + i) % size for i in range(probes)], id, score, hour, lowest
            )
            for home, id, score in zip(homes, ids.tolist(), given.tolist(), strict=True)
        ]
        settings = {
            "input_metadata": given,
            "eviction_threshold": hour,
            "eviction_policy": int(lowest),
        }
        slots, evicted = ops.zero_collision_hash(
            ids, identities, probes, True, metadata=metadata, **settings
        )
        assert slots.tolist() == [slot for slot, _ in expected]
        assert evicted.tolist() == sorted({slot for slot, evicts in expected if evicts})
        assert (identities.flatten().tolist(), metadata.flatten().tolist()) == (held, scores)
        total += len(evicted)
    assert total > 100


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic_outputs", [False, True])
def test_a_compiler_keeps_the_writes_that_fbgemms_schemas_hide(mode, dynamic_outputs):
    def evict_and_reset(identities, metadata, weights, sums):
        settings = {"input_metadata": tensor([9, 9]).int(), "eviction_threshold": 5}
        _, evicted = fbgemm.zero_collision_hash(
            tensor([7, 8]), identities, 2, True, metadata=metadata, **settings
        )
        first, none = tensor([0]), torch.empty(0)
        rows = evicted, tensor([0, 1]), first, first
        buffers = weights, none, none, first, first, sums, none, first, first
        fbgemm.reset_weight_momentum(*buffers, tensor([0, 1]), *rows, first, first, 0)
        return evicted.numel()

    torch.compiler.reset()
    state = tensor([[1], [2]]), empty_table(2)[1], torch.ones(2), torch.ones(2)
    with (
        plugged_in(),
        mode(),
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=dynamic_outputs),
    ):
        assert torch.compile(evict_and_reset, backend="aot_eager")(*state) == 2
    assert sorted(state[0].flatten().tolist()) == [7, 8]
    assert state[2].tolist() == state[3].tolist() == [0, 1]


def test_an_id_that_does_not_opt_in_shares_a_reserved_slot():
    identities, counts = empty_table(10)[0], torch.zeros(10, 1, dtype=torch.int64)
    options = {"opt_in_prob": 50, "num_reserved_slots": 2, "runtime_meta": counts}
    ids, draws = tensor([5, 6, 5]), tensor([49, 50, 99]).int()
    slots, _ = ops.zero_collision_hash(ids, identities, 8, True, opt_in_rands=draws, **options)
    assert slots[0] == slots[2] < 8 <= slots[1]
    assert identities[identities >= 0].tolist() == [5]
    assert counts[slots[0]] == counts.sum() == 2


def test_a_bucket_outside_the_table_is_refused_before_anything_is_inserted():
    identities = empty_table(10)[0]
    buckets = {"local_sizes": tensor([5, 5]), "offsets": tensor([0, 6])}
    with pytest.raises(RuntimeError, match="id 1 has a bucket of 5 slots from slot 6"):
        ops.zero_collision_hash(tensor([1, 2]), identities, 8, True, **buckets)
    assert (identities == -1).all()
