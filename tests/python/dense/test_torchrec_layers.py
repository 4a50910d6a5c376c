"""`dot_interaction`, and `accelerate_` on TorchRec's layers."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opsmith
from support.accelerated import calls_of, check_training, small_layers_too
from support.bags import random_bags

torchrec = pytest.importorskip("torchrec")
dlrm = pytest.importorskip("torchrec.models.dlrm")
crossnet = pytest.importorskip("torchrec.modules.crossnet")

pytestmark = pytest.mark.usefixtures(small_layers_too.__name__)
FEATURES, WIDTH, SAMPLES = ["a", "b", "c", "d"], 12, 21


@pytest.mark.parametrize("dtypes", ["float32 float32", "bfloat16 float32", "bfloat16 bfloat16"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("features", "width"), [(1, 1), (26, 64), (7, 37)])
def test_the_interaction_is_torchrecs(dtypes, autocast, features, width):
    dense, sparse = (
        torch.randn(shape).to(getattr(torch, name))
        for shape, name in zip([(9, width), (9, features, width)], dtypes.split(), strict=True)
    )
    ran = check_training(dlrm.InteractionArch(features), dense, sparse, autocast=autocast)
    assert ran == {"dot_interaction": 1, "dot_interaction_backward": 1}


def test_with_no_sparse_features_it_is_the_dense_one():
    dense = torch.randn(3, 5)
    assert torch.equal(opsmith.dot_interaction(dense, torch.zeros(3, 0, 5)), dense)


def test_an_order_stands_for_a_permutation_in_derivatives_of_any_order():
    dense, wide = torch.randn(4, 6, requires_grad=True), torch.randn(4, 9, 8, requires_grad=True)
    sparse, order = wide[:, ::3, 1:7], [2, 0, 1]

    def derivatives(out):
        loss = out.square().sum()
        slopes = torch.autograd.grad(loss, (dense, wide), create_graph=True)
        second = torch.autograd.grad(
            sum(s.square().sum() for s in slopes), (dense, wide), retain_graph=True
        )
        return out, torch.autograd.grad(loss, (dense, wide), retain_graph=True), slopes, second

    ours = derivatives(opsmith.dot_interaction(dense, sparse, order=order))
    assert_close(
        ours, derivatives(dlrm.InteractionArch(3)(dense, sparse[:, order])), rtol=1e-4, atol=1e-2
    )


NETWORKS = {
    "full": lambda: crossnet.CrossNet(30, 2),
    "low rank": lambda: crossnet.LowRankCrossNet(30, 3, 7),
    "vector": lambda: crossnet.VectorCrossNet(30, 2),
    "mixture": lambda: crossnet.LowRankMixtureCrossNet(30, 2, 3, 5),
    "one expert": lambda: crossnet.LowRankMixtureCrossNet(30, 2, 1, 5, torch.nn.Tanh()),
}


def network_of(kind):
    network = NETWORKS[kind]()
    for bias in network.bias:
        torch.nn.init.normal_(bias)
    return network


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("mode", ["float32", "autocast", "autocast of bfloat16", "bfloat16"])
def test_cross_networks_train_as_before(kind, mode):
    if (kind, mode) == ("vector", "autocast of bfloat16"):
        pytest.skip("TorchRec's own layer refuses this")
    x = torch.randn(70, 30).to(torch.bfloat16 if "bfloat16" in mode else torch.float32)
    network = network_of(kind).to(torch.bfloat16 if mode == "bfloat16" else torch.float32)
    ran = check_training(network, x, autocast="autocast" in mode)
    assert ("cross_layer" if kind in ("full", "low rank") else "dense_layer") in ran


@pytest.mark.parametrize("kind", ["full", "low rank"])
def test_cross_networks_have_second_derivatives(kind):
    stock, x = network_of(kind), (0.3 * torch.randn(5, 30)).requires_grad_()

    def second(network):
        wanted = [x, *network.parameters()]
        slopes = torch.autograd.grad(network(x).sin().sum(), wanted, create_graph=True)
        return torch.autograd.grad(sum(slope.square().mean() for slope in slopes), wanted)

    assert_close(
        second(opsmith.accelerate_(copy.deepcopy(stock))), second(stock), rtol=1e-3, atol=1e-3
    )


class Shuffled(torch.nn.Module):
    """Gives its features in another order, as a sharded collection does, and maybe one more."""

    def __init__(self, bags, names):
        super().__init__()
        self.bags, self.names = bags, names

    def forward(self, features):
        pooled = self.bags(features).to_dict()
        parts = [pooled.get(name, pooled["a"]) for name in self.names]
        return torchrec.KeyedTensor.from_tensor_list(list(self.names), parts)


def recommender(kind, names="abcd"):
    tables = [torchrec.EmbeddingBagConfig(30, WIDTH, f, feature_names=[f]) for f in FEATURES]
    more = {"DLRM": (), "DLRM_DCN": (2, 4), "DLRM_Projection": ([24], [36])}[kind]
    model = getattr(dlrm, kind)(
        torchrec.EmbeddingBagCollection(tables), 5, [9, WIDTH], [16, 1], *more
    )
    if names != "abcd":
        arch = model.sparse_arch
        arch.embedding_bag_collection = Shuffled(arch.embedding_bag_collection, names)
    ids, offsets = random_bags([30] * len(FEATURES), SAMPLES)
    return (
        model,
        torch.randn(SAMPLES, 5),
        torchrec.KeyedJaggedTensor(FEATURES, ids, offsets=offsets),
    )


@pytest.mark.parametrize("kind", ["DLRM", "DLRM_DCN", "DLRM_Projection"])
@pytest.mark.parametrize("names", ["abcd", "cadb", "dxabc"])
def test_whole_models_train_as_before(kind, names):
    stock, *batch = recommender(kind, names)
    model = opsmith.accelerate_(copy.deepcopy(stock))
    with calls_of() as ran:
        for each in (model, stock):
            each(*batch).square().sum().backward()
    assert_close(
        *([p.grad for p in each.parameters()] for each in (model, stock)), rtol=1e-4, atol=1e-5
    )
    assert ("dot_interaction" in ran) == (kind == "DLRM")
    assert ran["dense_layer"] >= 4


def test_hooks_see_the_features_in_the_models_order():
    stock, *batch = recommender("DLRM", "cadb")
    seen = []
    for model in (opsmith.accelerate_(copy.deepcopy(stock)), stock):
        model.inter_arch.register_forward_hook(
            lambda *call: seen.append(call[2:]), with_kwargs=True
        )
        model(*batch)
    assert_close(*seen)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["DLRM", "DLRM_DCN"])
def test_an_accelerated_model_is_traced_and_scripted_as_before(kind):
    model, *batch = recommender(kind)
    expected = model(*batch)
    traced = torchrec.fx.symbolic_trace(opsmith.accelerate_(model))
    assert_close([traced(*batch), torch.jit.script(traced)(*batch)], [expected] * 2)


def test_a_cross_networks_flops_are_counted_as_before():
    stock, counts = network_of("low rank"), []
    for network in (opsmith.accelerate_(copy.deepcopy(stock)), stock):
        with FlopCounterMode(display=False) as counter:
            network(torch.randn(9, 30, requires_grad=True) + 1).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_checkpoint_whose_runs_order_the_features_differently_raises():
    model, *batch = recommender("DLRM", "cadb")
    out = checkpoint(opsmith.accelerate_(model), *batch, use_reentrant=False)
    model.inter_arch.register_forward_hook(lambda *_: None)
    with pytest.raises(CheckpointError):
        out.sum().backward()
