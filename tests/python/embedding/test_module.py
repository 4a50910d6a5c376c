import copy
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import plain_lookup, random_bags

TABLES = {"user": (30, 5), "film": (20, 24)}
ROWS = [30, 20]
OPTIMIZERS = {
    "sgd": lambda: optim.SGD(0.1),
    "adagrad": lambda: optim.Adagrad(0.1),
    "rowwise": lambda: optim.RowwiseAdagrad(
        0.1, weight_decay=0.1, weight_decay_mode="decoupled_global", max_norm=1.0
    ),
    "adam": lambda: optim.Adam(0.1, rowwise_bias_correction=True, state_dtype=torch.bfloat16),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def train(module, batches):
    for batch in batches:
        module(*batch).square().sum().backward()


def assert_same_state(first, second):
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@given(
    pooling=st.sampled_from(["sum", "mean", "none"]),
    widths=st.lists(st.integers(1, 70), min_size=2, max_size=2),
    features=st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
    samples=st.integers(0, 5),
    weighted=st.booleans(),
    fused=st.booleans(),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_gradients_match_float64_autograd(
    pooling, widths, features, samples, weighted, fused, index_dtype
):
    tables = {"a": (7, widths[0]), "b": (4, widths[pooling != "none"])}
    optimizer = optim.SGD(1.0) if fused else None
    module = TableBatchedEmbedding(tables, pooling, optimizer, features=features)
    exact = {name: w.detach().double().requires_grad_() for name, w in module.weights.items()}
    indices, offsets = random_bags([tables[name][0] for name in features], samples)
    scales = exact_scales = None
    if weighted and pooling != "none":
        scales = torch.randn(len(indices), requires_grad=True)
        exact_scales = scales.detach().double().requires_grad_()

    out = module(indices.to(index_dtype), offsets, scales)
    expected = plain_lookup(
        [exact[name] for name in features], indices, offsets, pooling, exact_scales
    )
    assert_close(out, expected.float())
    gradient = torch.randn_like(out)
    out.backward(gradient)
    inputs = [*exact.values(), *([] if scales is None else [exact_scales])]
    gradients = torch.autograd.grad(expected, inputs, gradient.double(), materialize_grads=True)
    for weight, before, g in zip(module.weights.values(), exact.values(), gradients, strict=False):
        assert_close(weight if fused else weight.grad, (before - g if fused else g).float())
    if scales is not None:
        assert_close(scales.grad, gradients[-1].float())


def test_variable_batches_are_laid_out_by_rank():
    module = TableBatchedEmbedding(
        {"a": torch.arange(3.0).repeat(4, 1).T.clone(memory_format=torch.contiguous_format),
         "b": torch.tensor([[3.0] * 8, [4.0] * 8])},
    )  # fmt: skip
    out = module(torch.tensor([0, 1, 2, 0, 1]), torch.arange(6), batch_sizes=[[1, 2], [2, 0]])
    assert out.tolist() == [0] * 4 + [3] * 8 + [4] * 8 + [1] * 4 + [2] * 4
    out.backward(torch.arange(28.0))
    assert module.weights["a"].grad[:, 0].tolist() == [0, 20, 24]
    assert module.weights["b"].grad[:, 0].tolist() == [4, 12]


def test_features_can_opt_out_of_the_sample_weights_gradient():
    module = TableBatchedEmbedding(
        {"a": torch.ones(1, 2), "b": torch.ones(1, 3)}, "sum", optim.SGD(1)
    )
    scales = torch.ones(2, requires_grad=True)
    wanted = torch.tensor([0, 1], dtype=torch.int32)
    module(
        torch.tensor([0, 0]), torch.arange(3), scales, feature_requires_grad=wanted
    ).sum().backward()
    assert scales.grad.tolist() == [0, 3]
    assert module.weights["a"].tolist() == [[0, 0]]


def test_strided_inputs_and_gradients():
    module = TableBatchedEmbedding(TABLES, optimizer=optim.Adagrad(0.1))
    twin = copy.deepcopy(module)
    batch = (*random_bags(ROWS, 6),)
    batch += (torch.rand(len(batch[0])),)
    gradient = torch.randn(29, 6).T
    module(*(tensor.repeat_interleave(2)[::2] for tensor in batch)).backward(gradient)
    twin(*batch).backward(gradient.contiguous())
    assert_same_state(module, twin)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_resumed_run_continues_bit_for_bit(make, dtype):
    batches = [random_bags(ROWS, 8) for _ in range(6)]
    module = TableBatchedEmbedding(TABLES, optimizer=make(), dtype=dtype)
    train(module, batches[:3])
    saved = safetensors.torch.save(module.state_dict())
    clones = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    clones.append(TableBatchedEmbedding(TABLES, optimizer=make(), dtype=dtype))
    clones[-1].load_state_dict(safetensors.torch.load(saved))
    with torch.device("meta"):
        clones.append(TableBatchedEmbedding(TABLES, optimizer=make(), dtype=dtype))
    clones[-1].load_state_dict(safetensors.torch.load(saved), assign=True)

    train(module, batches[3:])
    assert module.step == 6
    for clone in clones:
        train(clone, batches[3:])
        assert_same_state(clone, module)


def test_state_dict_is_keyed_by_table_name_whatever_the_name():
    module = TableBatchedEmbedding({"type": (3, 2), "step": (3, 2)}, optimizer=optim.Adagrad())
    train(module, [random_bags([3, 3], 2)])
    module.load_state_dict(module.state_dict())
    keys = {"step", "seed", "type.weight", "type.sum", "step.weight", "step.sum"}
    assert set(module.state_dict()) == keys
    assert list(TableBatchedEmbedding(TABLES).state_dict()) == ["user.weight", "film.weight"]


def test_seeds_decide_the_initial_weights():
    def weights(**options):
        return TableBatchedEmbedding({"a": (100, 8), "b": (100, 8)}, **options).weights

    assert_close(weights(seed=3), weights(seed=3), rtol=0, atol=0)
    assert not torch.equal(weights()["a"], weights()["a"])
    assert not torch.equal(*weights().values())
    assert 0.09 < weights()["a"].abs().max() <= 0.1


def test_half_converts_weights_but_not_optimizer_state():
    state = TableBatchedEmbedding(TABLES, optimizer=optim.Adagrad()).half().state_dict()
    assert (state["user.weight"].dtype, state["user.sum"].dtype) == (torch.float16, torch.float32)


def test_freezing_stops_updates():
    module = TableBatchedEmbedding(TABLES, optimizer=optim.SGD(1)).requires_grad_(False)
    before = copy.deepcopy(module)
    indices, offsets = random_bags(ROWS, 4)
    scales = torch.ones(len(indices), requires_grad=True)
    module(indices, offsets, scales).sum().backward()
    assert scales.grad is not None
    assert_same_state(module, before)


def test_bounds_check_modes():
    def build(mode):
        tables = {"user": torch.tensor([[1.0], [10.0]])}
        return TableBatchedEmbedding(tables, optimizer=optim.SGD(1), bounds_check=mode)

    batch = (torch.tensor([1, 7, -1]), torch.tensor([0, 1, 3]))
    with pytest.raises(RuntimeError, match=r"id 7 .*sample 1.* 2 rows of table 'user'"):
        build("fatal")(*batch)
    with pytest.warns(UserWarning, match="id 7"):
        assert build("warning")(*batch).tolist() == [[10], [1]]
    module = build("ignore")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module(*batch).sum().backward()
    assert module.weights["user"].tolist() == [[0], [9]]
    assert batch[0].tolist() == [1, 7, -1]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_from_embedding_bags(mode):
    bags = torch.nn.ModuleDict({n: torch.nn.EmbeddingBag(*s, mode=mode) for n, s in TABLES.items()})
    ids = [torch.randint(rows, (4, 3)) for rows in ROWS]
    expected = torch.cat([bag(i) for bag, i in zip(bags.values(), ids, strict=True)], dim=1)
    for source in (bags, list(bags.values())):
        module = TableBatchedEmbedding.from_embedding_bags(source, optim.SGD(1))
        out = module(torch.cat(ids).flatten(), torch.arange(0, 25, 3))
        assert_close(out, expected)
        out.sum().backward()
    with pytest.raises(ValueError, match="max_norm"):
        TableBatchedEmbedding.from_embedding_bags([torch.nn.EmbeddingBag(3, 2, max_norm=1)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": {}}, "at least one table"),
        ({"tables": {"a.b": (2, 2)}}, "without '.'"),
        ({"tables": {"a": (2, 0)}}, "width >= 1"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"pooling": "none"}, "one width"),
        ({"features": ["actor"]}, "'actor'"),
        ({"padding_idx": 25}, "padding_idx is 25, but table 'film' has 20 rows"),
        ({"padding_idx": {"actor": 0}}, "padding_idx names 'actor'"),
        ({"deferred": True}, "needs an optimizer"),
        ({"dtype": torch.float64}, "dtype must be"),
    ],
)
def test_bad_construction_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        TableBatchedEmbedding(**{"tables": TABLES, **arguments})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.zeros(2), torch.arange(3)), "indices must be int32 or int64, got float32"),
        ((torch.arange(3), torch.arange(4)), "got 4 for 2 features"),
        ((torch.arange(2).view(1, 2), torch.arange(3)), "indices must be 1-dimensional"),
        ((torch.arange(2), torch.arange(3), torch.ones(3)), r"must have shape \[2\], got \[3\]"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(RuntimeError, match=message):
        TableBatchedEmbedding(TABLES)(*batch)


def test_python_threads_can_train_at_once():
    batches = [random_bags(ROWS, 500) for _ in range(10)]
    modules = [TableBatchedEmbedding(TABLES, "sum", optim.Adagrad(), seed=1) for _ in range(4)]
    train(modules[0], batches)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, modules[1:], [batches] * 3))
    for module in modules[1:]:
        assert_same_state(module, modules[0])


@pytest.mark.parametrize("make", [lambda: None, OPTIMIZERS["adagrad"], OPTIMIZERS["rowwise"]])
def test_compiles_to_one_graph(make):
    module = TableBatchedEmbedding(TABLES, optimizer=make())
    twin = copy.deepcopy(module)
    batches = [random_bags(ROWS, samples) for samples in (4, 6, 7)]
    train(torch.compile(module, fullgraph=True, backend="aot_eager"), batches)
    train(twin, batches)
    assert_same_state(module, twin)
    if module.optimizer is None:
        assert_close(module.weights["user"].grad, twin.weights["user"].grad)


def test_a_scheduled_rate_does_not_recompile_at_every_step():
    def scheduled(module, run):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(module.optimizer, 0.7)
        for _ in range(5):
            run(*batch).sum().backward()
            scheduler.step()

    module, batch = TableBatchedEmbedding(TABLES, optimizer=optim.SGD(0.1)), random_bags(ROWS, 4)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2):
        scheduled(module, torch.compile(module, fullgraph=True, backend="aot_eager"))
    scheduled(twin, twin)
    assert_same_state(module, twin)


def test_whole_module_saves_with_its_scheduler():
    module = TableBatchedEmbedding(TABLES, optimizer=optim.SGD(1.0))
    torch.optim.lr_scheduler.StepLR(module.optimizer, 1, 0.5).step()
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    assert torch.load(file, weights_only=False).optimizer.param_groups[0]["lr"] == 0.5
