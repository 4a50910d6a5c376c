"""TorchRec's models as programs, beside the models themselves."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opsmith
from support.programs import Function, error, operators_of
from support.recommenders import PLACES, assert_agree, rounded

torchrec = pytest.importorskip("torchrec")

from support import torchrec_models as models  # noqa: E402
from support.torchrec_models import KEYS, Pooled, Unpooled, request  # noqa: E402


@pytest.fixture(scope="module")
def served():
    torch.manual_seed(0)
    model = models.dlrm()
    return model, opsmith.compile(model, request())


@pytest.mark.parametrize(("make", "samples"), [(models.dlrm, 1), (models.dlrm_dcn, 3)])
def test_dlrm_is_all_native_and_takes_any_batch(make, samples):
    model = make()
    program = opsmith.compile(model, request(samples), tables="int8")
    assert program.fallbacks == []
    assert program.tables == dict.fromkeys(models.TABLES, "int8")
    assert operators_of(program).count("embedding") == 1
    for table in model.sparse_arch.embedding_bag_collection.embedding_bags.values():
        table.weight.data = rounded(table.weight, "int8")
    assert_agree(program, model, request)


def test_the_model_is_left_as_it_is(served):
    model, _ = served
    assert type(model.sparse_arch.embedding_bag_collection) is torchrec.EmbeddingBagCollection
    assert "forward" not in vars(model.inter_arch)


def test_keys_may_come_in_any_order_and_among_others(served):
    model, program = served
    assert_agree(program, model, functools.partial(request, keys=["b", "x", "c", "d", "a"]))


def test_ids_and_lengths_stand_for_the_features(served):
    dense, features = request()
    plain = features.values().int(), features.lengths().long()
    assert torch.equal(served[1](dense, plain), served[1](dense, features))


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([33], [1, 0, 0, 0], "33"),
        ([-1], [0, 1, 0, 0], "-1"),
        ([1, 2], [1, 0, 0, 0], "lengths"),
        ([1], [1, 1, 0, 0], "lengths"),
        ([1], [2, -1, 0, 0], "length"),
        ([1], [1, 0, 0], "lengths"),
        ([1], [1, 0, 0, 0, 0, 0, 0, 0], "lengths|dense"),
    ],
)
def test_bad_features_are_refused(served, ids, lengths, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        served[1](torch.randn(1, 3), (torch.tensor(ids), torch.tensor(lengths)))


def test_a_missing_key_is_named(served):
    with pytest.raises(ValueError, match=r"features lacks the keys \['b'\]"):
        served[1](*request(keys=KEYS[:3]))


def test_a_batch_size_for_each_key_is_refused(served):
    ones = torch.ones(5, dtype=torch.int64)
    uneven = torchrec.KeyedJaggedTensor(
        KEYS, ones, lengths=ones, stride_per_key_per_rank=[[1], [2], [1], [1]]
    )
    with pytest.raises(ValueError, match="batch size for each key"):
        served[1](torch.randn(2, 3), uneven)


def test_a_server_needs_no_torchrec(served, tmp_path):
    dense, features = request()
    served[1].save(tmp_path / "model")
    call = (dense, (features.values(), features.lengths())), served[1](dense, features)
    torch.save(call, tmp_path / "call")
    script = (
        "import sys, torch, opsmith; arguments, expected = torch.load('call');"
        "assert torch.equal(opsmith.load('model', tables='mapped')(*arguments), expected);"
        "assert 'torchrec' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("weighted", [False, True])
def test_means_weights_and_mixed_types_in_every_place(weighted, tmp_path):
    model = Pooled(models.bags(() if weighted else ["t0"], is_weighted=weighted)).eval()
    make_request = functools.partial(request, weighted=weighted)
    types = {"t0": "int4", "t2": "float16"}
    program = opsmith.compile(model, make_request(), tables=types)
    assert program.tables == {"t1": "float32", **types}
    for name, row_type in types.items():
        weight = model.sparse.embedding_bags[name].weight
        weight.data = rounded(weight, row_type)
    assert_agree(program, model, make_request)
    program.save(tmp_path / "model")
    arguments = make_request(40, 9)
    for place in PLACES:
        loaded = opsmith.load(tmp_path / "model", tables=place, cache_bytes=1024)
        assert torch.equal(loaded(*arguments), program(*arguments))


def test_a_collection_without_pooling():
    model = Unpooled(models.sequences()).eval()
    program = opsmith.compile(model, request(1, 1))
    assert program.fallbacks == []
    assert_agree(program, model, request)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.float16])
def test_a_quantized_collection_keeps_its_codes(dtype):
    model = models.quantized(Pooled(models.bags(["t1"])), dtype).eval()
    assert "quant" in type(model.sparse).__module__
    assert_agree(opsmith.compile(model, request()), model, request)


def test_a_quantized_collection_without_pooling():
    from torchrec.quant.embedding_modules import EmbeddingCollection

    qconfig = torch.ao.quantization.PlaceholderObserver.with_args
    model = Unpooled(models.sequences()).eval()
    model.sparse.qconfig = torch.ao.quantization.QConfig(
        qconfig(dtype=torch.float32), qconfig(dtype=torch.qint8)
    )
    model.sparse = EmbeddingCollection.from_float(model.sparse)
    assert_agree(opsmith.compile(model, request()), model, request)


@pytest.mark.parametrize("by", ["TorchRec", "opsmith"])
def test_a_fused_collection(by):
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    if by == "TorchRec":
        configs = models.bag_configs(["t1"])
        sparse = FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.1})
    else:
        sparse = opsmith.torchrec.fuse(models.bags(["t1"]), opsmith.optim.SGD(0.1))
    model = Pooled(sparse).eval()
    assert_agree(opsmith.compile(model, request()), model, request)


def test_dense_layers_are_quantized_and_calibrated_too():
    model, arguments = models.dlrm(), request(200)
    options = {"weights": "int8", "activations": "int8", "tables": "int8"}
    samples = [request(n) for n in (1, 64, 200)]
    program = opsmith.compile(model, request(), calibration=samples, **options)
    assert "int8" in program.describe()
    assert 0 < error(program(*arguments), model(*arguments).detach()) < 0.05


def test_an_operator_that_is_not_native_runs_between_the_lookups():
    class Odd(Unpooled):
        def forward(self, dense, features):
            rows = self.sparse(features)
            return torch.special.i0(rows["a"].values()) + 1, rows["c"].values(), dense

    model = Odd(models.sequences()).eval()
    program = opsmith.compile(model, request())
    assert program.fallbacks == ["aten.i0.default"]
    assert_agree(program, model, request)


def test_a_model_may_read_the_features_itself():
    def counts(dense, features):
        own = features["c"]
        return dense * own.lengths()[:, None], own.values() + 1, features.offsets()

    model = Function(counts)
    program = opsmith.compile(model, request())
    assert program.fallbacks == []
    assert_agree(program, model, request)


def test_hooks_on_a_collection_are_traced():
    model = Pooled(models.bags()).eval()
    model.sparse.register_forward_hook(
        lambda _, __, out: torchrec.KeyedTensor(out.keys(), out.length_per_key(), 2 * out.values())
    )
    assert_agree(opsmith.compile(model, request()), model, request)


def test_a_path_for_a_batch_of_one_alone_is_refused():
    model = nn.Sequential()
    model.inner = models.dlrm()
    model.forward = lambda dense, features: model.inner(dense, features).squeeze()
    with pytest.raises(ValueError, match="squeeze"):
        opsmith.compile(model, request(1))
    with pytest.raises(RuntimeError, match="batch != 1"):
        opsmith.compile(model, request(3))(*request(1))


class Written(nn.Module):
    """A forward pass that is given as a function of the model and its two arguments."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self._modules.update(modules)

    def forward(self, dense, features):
        return self.function(self, dense, features)


def assert_served(model, tmp_path, make_request=request, example=None):
    opsmith.compile(model.eval(), example or make_request()).save(tmp_path / "model")
    assert_agree(opsmith.load(tmp_path / "model"), model, make_request)


@pytest.mark.parametrize("kind", ["modules", "collection", "processor"])
def test_position_weights(kind, tmp_path):
    from torchrec.modules import feature_processor, feature_processor_
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    sparse, limits = models.bags(is_weighted=True), dict.fromkeys(KEYS, 150)
    if kind == "processor":
        sparse = nn.Sequential(feature_processor.PositionWeightedProcessor(limits), sparse)
    elif kind == "collection":
        weights = feature_processor_.PositionWeightedModuleCollection(limits)
        sparse = FeatureProcessedEmbeddingBagCollection(sparse, weights)
    else:
        weights = {key: feature_processor_.PositionWeightedModule(150) for key in KEYS}
        sparse = FeatureProcessedEmbeddingBagCollection(sparse, weights)
    for weight in sparse.parameters():
        weight.data.normal_()
    assert_served(Pooled(sparse), tmp_path)


def test_features_are_split_and_joined_and_results_regrouped(tmp_path):
    from torchrec.modules.regroup import KTRegroupAsDict

    def forward(model, dense, features):
        first, _, second = features.split([1, 0, 3])
        swapped = {"a": second["b"], "b": second["a"], "c": first["d"], "d": second["c"]}
        pooled = [model.sparse(torchrec.KeyedJaggedTensor.from_jt_dict(swapped))]
        groups = torchrec.KeyedTensor.regroup(pooled, [["c", "a"], ["d", "b"]])
        return groups, model.regroup(pooled), dense

    regroup = KTRegroupAsDict([["b"], ["d", "a", "c"]], ["x", "y"])
    assert_served(Written(forward, sparse=models.bags(), regroup=regroup), tmp_path)
    assert torchrec.KeyedJaggedTensor.sync.__module__.startswith("torchrec")


def test_torchrecs_own_types_as_results(tmp_path):
    model = Written(lambda m, x, f: (f.permute([2, 0]), m.sparse(f), x + 1), sparse=models.bags())
    opsmith.compile(model, request()).save(tmp_path / "model")
    arguments = request(7)
    found, expected = opsmith.load(tmp_path / "model")(*arguments), model(*arguments)
    assert_close(found[0]["d"].values(), expected[0]["d"].values())
    assert_close(found[1].to_dict(), expected[1].to_dict())
    assert_close(found[2], expected[2])


def test_a_batch_in_a_dataclass(tmp_path):
    from torchrec.datasets.utils import Batch
    from torchrec.models.dlrm import DLRMTrain

    def batch(samples=4, longest=4):
        return (Batch(*request(samples, longest), torch.randint(2, (samples,))),)

    assert_served(DLRMTrain(models.dlrm()), tmp_path, batch)
    assert Batch not in torch.utils._pytree.SUPPORTED_NODES


@pytest.mark.filterwarnings("error:the model fixes")
@pytest.mark.parametrize("keyed", [False, True])
def test_one_user_against_any_number_of_candidates(keyed, tmp_path):
    def forward(model, user, items):
        user = model.sparse(user)["a"] if keyed else user[:, :1]
        return (user * model.sparse(items)["c"]).sum(1)

    def candidates(samples=4, longest=4):
        return request(1, longest)[keyed], request(samples, longest)[1]

    assert_served(Written(forward, sparse=models.bags()), tmp_path, candidates)


def test_copies_give_the_same_results(served):
    arguments = request()
    assert_close(copy.deepcopy(served[1])(*arguments), served[1](*arguments), rtol=0, atol=0)
