"""FBGEMM's own modules with the plug-in on."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import random_bags
from support.plugin import plugged_in

tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
# FBGEMM's own warnings.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(?s).*(EXPERIMENTAL|autograd kernel was not registered)"
)

SHAPES = [(30, 8), (11, 8)]
ADAM = tbe.OptimType.ADAM
ROWWISE = tbe.OptimType.EXACT_ROWWISE_ADAGRAD
HALF = {"weights_precision": tbe.SparseType.FP16, "learning_rate": 0.01}
DECAYING = {"betas": (0.5, 0.6), "weight_decay": 0.1}


def split_module(shapes=SHAPES, **options):
    torch.manual_seed(0)
    specs = [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for shape in shapes]
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        specs, **{"learning_rate": 0.1, "eps": 1e-4, **options}
    )


def train(module, rows=(30, 11), steps=range(3), samples=5, weighted=False, **options):
    """The outputs, and the per-sample weights' gradients."""
    results = []
    for step in steps:
        torch.manual_seed(step)
        indices, offsets = random_bags(rows, samples)
        scales = torch.rand(len(indices), requires_grad=True) if weighted else None
        out = module(indices, offsets, scales, **options)
        out.backward(torch.randn_like(out))
        results += [out.detach(), scales.grad if weighted else None]
    return results


def own_twin(module, optimizer, **options):
    weights = {str(i): w.detach().clone() for i, w in enumerate(module.split_embedding_weights())}
    return TableBatchedEmbedding(weights, optimizer=optimizer, **options)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, {"weighted": True, "feature_requires_grad": torch.tensor([0, 1], dtype=torch.int32)}),
        ({"pooling_mode": tbe.PoolingMode.MEAN}, {}),
        ({"pooling_mode": tbe.PoolingMode.NONE}, {}),
        ({"feature_table_map": [0, 0, 1]}, {"rows": (30, 30, 11)}),
        ({"gradient_clipping": True, "max_gradient": 0.3}, {"weighted": True}),
        ({"bounds_check_mode": tbe.BoundsCheckMode.IGNORE}, {"rows": (50, 50)}),
        ({"weights_precision": tbe.SparseType.FP16, "stochastic_rounding": False}, {}),
        ({}, {"samples": [3, 5], "batch_size_per_feature_per_rank": [[1, 2], [5, 0]]}),
    ],
    ids=["weighted", "mean", "none", "shared", "clipped", "repaired", "half", "variable"],
)
def test_fused_training_matches_stock(optimizer, options, inputs):
    if optimizer == "EXACT_ADAGRAD" and "samples" in inputs:
        pytest.skip("FBGEMM's module refuses variable batches with Adagrad")

    def run():
        module = split_module(optimizer=tbe.OptimType[optimizer], **options)
        return (
            train(module, **inputs),
            module.split_embedding_weights(),
            module.split_optimizer_states(),
        )

    expected = run()
    with plugged_in() as ran:
        tolerance = {"atol": 2e-3, "rtol": 2e-3} if "weights_precision" in options else {}
        assert_close(run(), expected, **tolerance)
    assert ran == {
        **dict.fromkeys(["bounds_check_indices", "embedding_forward", "embedding_update"], 3),
        **({"embedding_sample_weights_gradient": 3} if inputs.get("weighted") else {}),
    }


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        ({"optimizer": ADAM, "weight_decay": 0.1}, optim.Adam, {"weight_decay": 0.1}),
        ({"optimizer": ADAM, "betas": (0.5, 0.6)}, optim.Adam, {"betas": (0.5, 0.6)}),
        (
            {
                "optimizer": ADAM,
                "extra_optimizer_config": tbe.UserEnabledConfigDefinition(
                    use_rowwise_bias_correction=True
                ),
            },
            optim.Adam,
            {"rowwise_bias_correction": True},
        ),
        *(
            ({"optimizer": tbe.OptimType[theirs], **DECAYING}, ours, DECAYING)
            for theirs, ours in {
                "PARTIAL_ROWWISE_ADAM": optim.PartialRowwiseAdam,
                "LAMB": optim.LAMB,
                "PARTIAL_ROWWISE_LAMB": optim.PartialRowwiseLAMB,
            }.items()
        ),
        (
            {"optimizer": tbe.OptimType.LARS_SGD, "momentum": 0.7, "eta": 0.3, "weight_decay": 0.1},
            lambda eps, **settings: optim.LARS(**settings),
            {"momentum": 0.7, "eta": 0.3, "weight_decay": 0.1},
        ),
        ({"optimizer": ROWWISE, "max_norm": 0.2}, optim.RowwiseAdagrad, {"max_norm": 0.2}),
        (
            {
                "optimizer": ROWWISE,
                "weight_decay": 2.0,
                "weight_decay_mode": tbe.WeightDecayMode.L2,
            },
            optim.RowwiseAdagrad,
            {"weight_decay": 2.0},
        ),
        (
            {
                "optimizer": ROWWISE,
                "weight_decay": 2.0,
                "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
                "global_weight_decay": tbe.GlobalWeightDecayDefinition(lower_bound=0.7),
            },
            optim.RowwiseAdagrad,
            {
                "weight_decay": 2.0,
                "weight_decay_mode": "decoupled_global",
                "decay_lower_bound": 0.7,
            },
        ),
    ],
)
def test_options_that_stock_refuses_or_ignores_take_effect(theirs, ours, options):
    with plugged_in():
        module = split_module(**theirs)
        twin = own_twin(module, ours(lr=0.1, eps=1e-4, **options))
        assert_close(train(module, steps=range(6)), train(twin, steps=range(6)))
    assert_close(module.split_embedding_weights(), list(twin.weights.values()))


def test_adam_is_refused_again_after_disable():
    with plugged_in():
        split_module(optimizer=ADAM)
    with pytest.raises(AssertionError, match="not supported in CPU mode"):
        split_module(optimizer=ADAM)


def test_partial_rowwise_adam_keeps_its_first_moment_in_bfloat16():
    narrow = dict.fromkeys(["momentum1", "momentum2"], tbe.SparseType.BF16)
    with plugged_in():
        module, wide = (
            split_module(
                optimizer=tbe.OptimType.PARTIAL_ROWWISE_ADAM, optimizer_state_dtypes=dtypes
            )
            for dtypes in (narrow, None)
        )
        assert_close(train(module), train(wide), rtol=0, atol=1e-2)
        assert module.get_optimizer_state()[0]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("optimizer", ["ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "LARS_SGD"])
def test_it_resumes_exactly_even_into_a_module_that_has_trained(optimizer):
    with plugged_in():
        module, other = (split_module(optimizer=tbe.OptimType[optimizer], **HALF) for _ in "ab")
        train(module)
        train(other, steps=range(7))
        other.load_state_dict(module.state_dict())
        assert_close(train(other), train(module), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_stochastic_rounding_resumes_exactly_without_a_step_count(optimizer):
    with plugged_in():
        module, resumed = (split_module(optimizer=tbe.OptimType[optimizer], **HALF) for _ in "ab")
        train(module)
        resumed.load_state_dict(module.state_dict())
        # These repeat the first batches, as a second epoch would.
        assert_close(train(resumed), train(module), rtol=0, atol=0)
    assert torch.equal(resumed.weights_host, module.weights_host)


@pytest.mark.parametrize("batches", [1, 3])
def test_stochastic_rounding_keeps_steps_that_usually_change_nothing(batches):
    spacing, chance, steps = 2.0**-11, 0.05, 600  # The spacing is that of float16 just below 1.
    with plugged_in():
        module = split_module([(batches, 4)], **{**HALF, "learning_rate": chance * spacing})
        module.weights_host.data.fill_(1)
        for step in range(steps):
            module(torch.tensor([step % batches]), torch.arange(2)).sum().backward()
    moves, expected = (1 - module.weights_host.double()).sum() / spacing, 4 * steps * chance
    assert abs(moves - expected) < 4 * expected**0.5


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_ids_past_the_last_offset_are_padding(pooling):
    def run(padding):
        module = split_module(
            pooling_mode=tbe.PoolingMode[pooling], bounds_check_mode=tbe.BoundsCheckMode.NONE
        )
        out = module(torch.tensor([3, 4, 5, *padding]), torch.tensor([0, 2, 3]))
        out.sum().backward()
        return out.detach(), module.weights_host

    out, weights = run([])
    if pooling == "NONE":
        out = torch.cat([out, torch.zeros(2, 8)])
    with plugged_in():
        assert_close(run([0, 99]), (out, weights))


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "ADAM", "LARS_SGD"])
def test_resetting_rows_clears_their_state_and_no_other(optimizer):
    def arrays():
        states = module.split_optimizer_states() or [[], []]
        return [[w, *s] for w, s in zip(module.split_embedding_weights(), states, strict=True)]

    with plugged_in():
        module = split_module(optimizer=tbe.OptimType[optimizer], feature_table_map=[0, 0, 1])
        train(module, (30, 30, 11), samples=40)
        expected = copy.deepcopy(arrays())
        lists = [7, 29, 0, 10], [0, 2, 4], [2, 0], [1, 0]
        module.reset_embedding_weight_momentum(*map(torch.tensor, lists))
    for own, rows in zip(expected, ([7, 29], [0, 10]), strict=True):
        # As on CUDA, only row-wise Adagrad has its weights cleared too.
        for array in own if "ROWWISE" in optimizer else own[1:]:
            array[rows] = 0
    assert_close(arrays(), expected, rtol=0, atol=0)


def test_loose_settings_that_stock_accepts():
    inputs = {"weighted": True, "feature_requires_grad": torch.tensor([False, True, True])}
    expected = train(split_module(optimizer=ROWWISE, max_norm=-1.0), **inputs)
    with plugged_in():
        assert_close(train(split_module(optimizer=ROWWISE, max_norm=-1.0), **inputs), expected)


def test_features_may_name_tables_in_any_order():
    with plugged_in():
        module = split_module([(30, 8), (11, 4)], optimizer=ROWWISE, feature_table_map=[1, 0, 1])
        twin = own_twin(module, optim.RowwiseAdagrad(0.1, 1e-4), features="101")
        assert_close(train(module, (11, 30, 11)), train(twin, (11, 30, 11)))


@pytest.mark.parametrize("width", [4, 8])
def test_a_rank_may_hold_no_rows_of_a_table(width):
    with plugged_in():
        module = split_module([(0, width), (2, 8), (0, width)], learning_rate=1.0)
        module.weights_host.data.zero_()
        module(torch.tensor([1]), torch.tensor([0, 0, 1, 1])).sum().backward()
    assert module.weights_host.tolist() == [0] * 8 + [-1] * 8


def test_new_buffers_are_noticed_and_old_ones_freed():
    with plugged_in():
        module = split_module()
        train(module)
        old = weakref.ref(module.weights_host.untyped_storage())
        module.weights_host.data = torch.zeros_like(module.weights_host)
        with torch.inference_mode():
            assert not module(*random_bags([30, 11], 2)).any()
        current = weakref.ref(module.weights_host.untyped_storage())
        del module
        gc.collect()
        assert (old(), current()) == (None, None)


def test_a_module_first_used_for_inference_still_trains():
    expected = train(split_module())
    with plugged_in():
        module = split_module()
        with torch.inference_mode():
            module(*random_bags([30, 11], 2))
        assert_close(train(module), expected)


def test_bad_ids_raise_when_nothing_repairs_them():
    with plugged_in(), pytest.raises(RuntimeError, match="id 30"):
        split_module(bounds_check_mode=tbe.BoundsCheckMode.NONE)(
            torch.tensor([30, 0]), torch.arange(3)
        )


def test_a_repacked_list_goes_to_fbgemm(monkeypatch):
    name = "split_embedding_codegen_lookup_sgd_function_pt2"
    operator = getattr(torch.ops.fbgemm, name)
    expected = train(split_module())

    def repacked(aux_int, **others):
        return operator(aux_int=[*aux_int, 0], **others)

    with plugged_in() as ran:
        monkeypatch.setattr(torch.ops.fbgemm, name, repacked)
        with pytest.warns(UserWarning, match=f"{name} to FBGEMM: aux_int has 4"):
            assert_close(train(split_module()), expected)
    assert "embedding_forward" not in ran


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_dense_lookup(pooling):
    module = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        SHAPES,
        feature_table_map=[0, 0, 1],
        pooling_mode=tbe.PoolingMode[pooling.upper()],
        use_cpu=True,
    )
    inputs = {"rows": (30, 30, 11), "weighted": pooling == "sum"}
    # Stock FBGEMM pools even when told not to.
    twin = (
        own_twin(module, None, pooling=pooling, features="001")
        if pooling == "none"
        else copy.deepcopy(module)
    )
    expected = train(twin, **inputs)
    with plugged_in() as ran:
        assert_close(train(module, **inputs), expected)
    assert_close(module.weights.grad, torch.cat([p.grad.flatten() for p in twin.parameters()]))
    assert ran["embedding_dense_gradient"] == 3


def test_dense_lookup_honours_variable_batches_and_the_output_dtype():
    module = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        SHAPES, use_cpu=True, output_dtype=tbe.SparseType.BF16
    )
    twin, sizes = own_twin(module, None, output_dtype=torch.bfloat16), [[1, 2], [5, 0]]
    with plugged_in():
        actual = train(module, samples=[3, 5], batch_size_per_feature_per_rank=sizes)
    assert_close(actual, train(twin, samples=[3, 5], batch_sizes=sizes))


@pytest.mark.parametrize("what", ["weights", "state"])
def test_autograd_notices_that_a_step_overwrote_what_it_had_saved(what):
    module = split_module(optimizer=ROWWISE)
    weights, state = module.split_embedding_weights()[0], module.split_optimizer_states()[0][0]
    product = torch.ones((), requires_grad=True) * (weights if what == "weights" else state)
    with plugged_in():
        train(module, steps=[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
