"""`fuse` on an `EmbeddingCollection`, and under managed collisions."""

import copy

import pytest
import torch
from torch.testing import assert_close

import opsmith
from support.bags import random_bags
from support.plugin import plugged_in

torchrec = pytest.importorskip("torchrec")

from support import evictions  # noqa: E402

KEYS = ["unused", "c", "a", "b"]


def make_collection(**options):
    features = {"first": ["a", "b"], "second": ["c"], "third": ["a"]}
    tables = [torchrec.EmbeddingConfig(9, 4, t, feature_names=f) for t, f in features.items()]
    return torchrec.EmbeddingCollection(tables, **options)


@pytest.mark.parametrize("sizes", [[5] * 4, [2, 3, 0, 4]])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_fused_collection_trains_like_the_original(sizes, hooked):
    original = make_collection(need_indices=True)
    original.embeddings["second"].padding_idx = 2
    if hooked:
        original.embeddings["first"].register_forward_hook(lambda _, __, out: out * 0.5)
    optimizer = torch.optim.Adagrad(original.parameters(), 0.1, eps=1e-4)
    fused = opsmith.torchrec.fuse(copy.deepcopy(original), opsmith.optim.Adagrad(0.1, 1e-4))
    for _ in range(3):
        (ids, offsets), results = random_bags([9] * 4, sizes), []
        strides = [[size] for size in sizes] if len(set(sizes)) > 1 else None
        batch = torchrec.KeyedJaggedTensor(
            KEYS, ids, None, offsets.diff(), stride_per_key_per_rank=strides
        )
        for model in (fused, original):
            out = model(batch)
            sum(each.values().mul_(2).sin().sum() for each in out.values()).backward()
            results.append(
                (list(out), [(o.values(), o.lengths(), o.weights()) for o in out.values()])
            )
        optimizer.step(), optimizer.zero_grad()
        assert results[0][0] == results[1][0]
        assert_close(results[0][1], results[1][1])
    assert_close(fused.state_dict(), original.state_dict())


def test_a_renormalised_table_is_refused():
    (collection := make_collection()).embeddings["second"].max_norm = 1.0
    with pytest.raises(ValueError, match=r"'second' must be a plain nn\.Embedding without"):
        opsmith.torchrec.fuse(collection, opsmith.optim.SGD())


def test_a_frozen_collection_beside_others_is_left_alone():
    model = torch.nn.ModuleList([make_collection(), make_collection().requires_grad_(False)])
    opsmith.torchrec.fuse(model, opsmith.optim.SGD())
    assert [type(c.embeddings["first"]) is torch.nn.Embedding for c in model] == [False, True]


@pytest.mark.parametrize("record", [torch.jit.script, torchrec.fx.symbolic_trace])
def test_scripting_and_tracing_are_refused_by_name(record):
    model = torch.nn.Sequential(opsmith.torchrec.fuse(make_collection(), opsmith.optim.SGD()))
    with pytest.raises(RuntimeError, match="a fused collection cannot be scripted or traced"):
        record(model)


def fused_collisions(kind, pooled, deferred=False):
    optimizer = opsmith.optim.RowwiseAdagrad(evictions.RATE, evictions.EPS)
    model = evictions.collection(kind, pooled)
    return opsmith.torchrec.fuse(model, optimizer, deferred=deferred), optimizer


@pytest.mark.parametrize("kind", ["MCH", "HashZch"])
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("lookups", "deferred"), [(1, False), (12, False), (12, True)])
def test_a_new_id_inherits_neither_a_row_nor_its_gradient(kind, pooled, lookups, deferred):
    (model, optimizer), oracle = fused_collisions(kind, pooled, deferred), evictions.Oracle()
    seen, total = evictions.watch_evictions(model), 0
    for number in range(120):
        with plugged_in():
            out, remapped = model(evictions.batch(number))
        while seen:
            oracle.evict(*seen.pop())
        assert_close(evictions.rows_of(out), oracle.look_up(remapped))
        total = total + evictions.rows_of(out).sum()
        if deferred or number % lookups == lookups - 1:
            total.backward()
            total = 0
        if number % lookups == lookups - 1:
            optimizer.step(), oracle.step()
    assert oracle.resets > 20


def test_a_copy_follows_its_own_collisions():
    def run(model, numbers):
        outputs = []
        for number in numbers:
            outputs.append(evictions.rows_of(model(evictions.batch(number))[0]))
            outputs[-1].sum().backward()
        return outputs

    run(model := fused_collisions("MCH", True)[0], range(20))
    assert list(model.state_dict()) == list(evictions.collection("MCH", True).state_dict())
    assert_close(
        run(copy.deepcopy(model), range(20, 60)), run(model, range(20, 60)), rtol=0, atol=0
    )
