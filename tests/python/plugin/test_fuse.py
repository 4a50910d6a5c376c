import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import set_model_state_dict
from torch.nn.utils import prune
from torch.testing import assert_close

import opsmith
from support.bags import random_bags

torchrec = pytest.importorskip("torchrec")

KEYS = ["unused", "c", "a", "b"]


def make_model(weighted=False):
    mean = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(9, 4, "first", feature_names=["a", "b"]),
        torchrec.EmbeddingBagConfig(9, 7, "second", feature_names=["c"], pooling=mean),
        torchrec.EmbeddingBagConfig(9, 3, "third", feature_names=["a"]),
    ]
    return torch.nn.ModuleDict({"bags": torchrec.EmbeddingBagCollection(tables, weighted)})


def make_batch(variable=False):
    sizes = [2, 3, 1, 4] if variable else [5] * 4
    ids, offsets = random_bags([9] * 4, sizes)
    options = {}
    if variable:
        samples = torch.stack([torch.randint(size, (6,)) for size in sizes])
        options = {
            "stride_per_key_per_rank": [[size] for size in sizes],
            "inverse_indices": (KEYS, samples),
        }
    return torchrec.KeyedJaggedTensor(KEYS, ids, torch.rand(len(ids)), offsets.diff(), **options)


def step(model, batch):
    out = model["bags"](batch)
    out.values().square().sum().backward()
    return out


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_fused_model_trains_like_the_original(weighted, variable):
    original = make_model(weighted)
    optimizer = torch.optim.Adagrad(original.parameters(), 0.1, eps=1e-4)
    fused = opsmith.torchrec.fuse(copy.deepcopy(original), opsmith.optim.Adagrad(0.1, 1e-4))
    for _ in range(3):
        batch = make_batch(variable)
        out, expected = step(fused, batch), step(original, batch)
        optimizer.step()
        optimizer.zero_grad()
        assert (out.keys(), out.length_per_key()) == (expected.keys(), expected.length_per_key())
        assert_close(out.values(), expected.values())
    assert list(fused.state_dict()) == list(original.state_dict())
    assert_close(fused.state_dict(), original.state_dict())


@pytest.mark.parametrize("variable", [False, True])
def test_learned_weights_get_their_gradient_when_keys_repeat_or_drop_out(variable):
    original = make_model(weighted=True)
    fused = opsmith.torchrec.fuse(copy.deepcopy(original), opsmith.optim.SGD())
    batch, gradients = make_batch(variable), []
    for model in (fused, original):
        (own := copy.deepcopy(batch)).weights().requires_grad_()
        step(model, own)
        gradients.append(own.weights().grad)
    assert_close(*gradients)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("before_fusing", [False, True])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_hooks_on_bags_run_until_they_are_removed(weighted, variable, before_fusing):
    def reverse_ids(_, arguments, keywords):
        return arguments, keywords | {"input": 8 - keywords["input"]}

    def hook(model):
        bags = model["bags"].embedding_bags
        return [
            bags["first"].register_forward_hook(lambda _, __, out: out * 0.5),
            bags["second"].register_forward_pre_hook(reverse_ids, with_kwargs=True),
            bags["third"].register_full_backward_pre_hook(lambda _, grads: (-grads[0],)),
        ]

    fused = copy.deepcopy(original := make_model(weighted))
    optimizer = torch.optim.Adagrad(original.parameters(), 0.1, eps=1e-4)
    handles = hook(original) + (hook(fused) if before_fusing else [])
    opsmith.torchrec.fuse(fused, opsmith.optim.Adagrad(0.1, 1e-4))
    handles += [] if before_fusing else hook(fused)
    for _ in range(3):
        batch = make_batch(variable)
        assert_close(step(fused, batch).values(), step(original, batch).values())
        optimizer.step(), optimizer.zero_grad()
        handles.pop(0).remove(), handles.pop(len(handles) // 2).remove()
    assert_close(fused.state_dict(), original.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_fused_run_resumes_exactly(assign):
    model, resumed = (opsmith.torchrec.fuse(make_model(), opsmith.optim.Adam(0.1)) for _ in "ab")
    step(model, make_batch())
    resumed.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    opsmith.torchrec.load_optimizer_state(resumed, opsmith.torchrec.optimizer_state(model))
    batch = make_batch()
    step(model, batch), step(resumed, batch)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    make_model().load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="None in the state"):
        opsmith.torchrec.load_optimizer_state(resumed, {})


def test_a_fused_collection_can_be_frozen():
    model = opsmith.torchrec.fuse(make_model(), opsmith.optim.SGD()).requires_grad_(False)
    assert not model["bags"](make_batch()).values().requires_grad


@pytest.mark.parametrize("wrap", [lambda bags: bags, torch.compile(backend="eager")])
def test_a_table_that_was_replaced_after_fusing_is_noticed(wrap):
    bags = opsmith.torchrec.fuse(make_model(), opsmith.optim.SGD())["bags"]
    (run := wrap(bags))(make_batch())
    bags.embedding_bags["third"] = torch.nn.EmbeddingBag(9, 3)
    with pytest.raises(RuntimeError, match="has been replaced"):
        run(make_batch())


def test_distributed_checkpoints_load_into_a_wrapped_fused_model():
    model, resumed = (opsmith.torchrec.fuse(make_model(), opsmith.optim.Adam()) for _ in "ab")
    set_model_state_dict(torch.compile(resumed), model.state_dict())
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_fused_is_refused_whole():
    with pytest.raises(ValueError, match="no unsharded"):
        opsmith.torchrec.fuse(torch.nn.Linear(1, 1), opsmith.optim.SGD())
    model = torch.nn.ModuleList([make_model(), make_model().requires_grad_(False)])
    with pytest.raises(ValueError, match="'first' is frozen"):
        opsmith.torchrec.fuse(model, opsmith.optim.SGD())
    model[0]["bags"].embedding_bags["second"].max_norm = 1.0
    with pytest.raises(ValueError, match=r"'second' must be .* without max_norm"):
        opsmith.torchrec.fuse(model[0], opsmith.optim.SGD())
    prune.identity(model[0]["bags"].embedding_bags["first"], "weight")
    with pytest.raises(ValueError, match="'first' is computed from other tensors"):
        opsmith.torchrec.fuse(model[0], opsmith.optim.SGD())
    assert type(model[0]["bags"].embedding_bags["first"]) is torch.nn.EmbeddingBag


@pytest.mark.parametrize("whole_model", [False, True])
def test_torchrec_quantizes_a_fused_model_as_it_does_the_original(whole_model):
    from torchrec.inference import modules

    def quantize(model):
        if whole_model:
            return modules.quantize_inference_model(model)
        return modules.quantize_embeddings(model, torch.qint8, inplace=False)

    table = torchrec.EmbeddingBagConfig(9, 16, "t", feature_names=["a"])
    original = torch.nn.ModuleDict({"bags": torchrec.EmbeddingBagCollection([table])})
    fused = opsmith.torchrec.fuse(copy.deepcopy(original), opsmith.optim.Adagrad())
    state = quantize(fused).state_dict()
    assert state["bags.embedding_bags.t.weight"].dtype == torch.uint8
    assert_close(state, quantize(original).state_dict(), rtol=0, atol=0)


def test_a_fused_model_is_not_sharded_with_another_optimizer():
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

    model = opsmith.torchrec.fuse(make_model(), opsmith.optim.Adagrad())
    planner = EmbeddingShardingPlanner(Topology(1, "cpu"))
    with pytest.raises(RuntimeError, match="don't fuse it"):
        planner.plan(model, [EmbeddingBagCollectionSharder()])


def test_a_model_on_the_meta_device_can_be_fused():
    table = torchrec.EmbeddingBagConfig(
        9, 4, "t", feature_names=["a"], weight_init_min=1, weight_init_max=2
    )
    bags = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
    model = opsmith.torchrec.fuse(torch.nn.ModuleDict({"bags": bags}), opsmith.optim.Adagrad())
    model.to_empty(device="cpu").apply(lambda m: getattr(m, "reset_parameters", lambda: None)())
    before = bags.embedding_bags["t"].weight.detach().clone()
    assert 1 <= before.min() < before.max() <= 2
    step(model, make_batch())
    moved = (bags.embedding_bags["t"].weight - before).abs().max().item()
    assert moved == pytest.approx(0.01, rel=1e-3)
