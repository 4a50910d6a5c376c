import copy
import functools
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn, tensor
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsmith import optim
from opsmith.bench.harness import threads
from opsmith.nn import DynamicEmbedding, TableBatchedEmbedding
from support.bags import random_bags
from support.dictionary import Dictionaries, build, raw_batch, rows_by_id

LIMITS = [
    {},
    {"min_count": 3},
    {"max_rows": 12},
    {"max_rows": 12, "eviction": "lfu"},
    {"expire_after": 2},
    {"max_rows": 12, "eviction": "lfu", "min_count": 2, "expire_after": 5},
]
EXACT = {"rtol": 0, "atol": 0}


def assert_same_rows(module, oracle):
    assert_close(rows_by_id(module.state_dict()), oracle.rows())
    assert {name: each[:5] for name, each in module.statistics().items()} == oracle.statistics()


def train(module, seeds):
    outputs = []
    for seed in seeds:
        outputs.append(module(*raw_batch(seed, ids=30)))
        outputs[-1].sin().sum().backward()
    return outputs


def one_table(**options):
    return DynamicEmbedding({"t": 2}, "none", optim.SGD(1.0), seed=1, **options)


def look_up(module, *ids):
    return module(tensor(ids, dtype=torch.int64), tensor([0, len(ids)]))


def ids_in(module):
    return sorted(module.state_dict()["t.ids"].tolist())


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_it_trains_as_a_dictionary_of_rows_does(pooling, limits):
    module, oracle = build(pooling, **limits), Dictionaries(pooling, **limits)
    for seed in range(40):
        (ids, offsets), results = raw_batch(seed, ids=30), []
        for each in (module, oracle):
            scales = None if pooling == "none" else torch.linspace(1, 2, len(ids)).requires_grad_()
            out = each(ids, offsets, scales)
            out.sin().sum().backward()
            results.append((out, None if scales is None else scales.grad))
        oracle.step()
        assert_close(*results)
    assert_same_rows(module, oracle)
    batch = raw_batch(99, ids=60)
    assert_close(module.eval()(*batch), oracle(*batch, training=False))
    assert_same_rows(module, oracle)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_lookups_that_share_a_step_and_a_table(deferred, eviction):
    options = {"features": ["film", "user", "film"], "max_rows": 22, "eviction": eviction}
    module, oracle = build(deferred=deferred, **options), Dictionaries(**options)
    for step in range(15):
        for each in (module, oracle):
            losses = (each(*raw_batch(2 * step + i, 3, 60, 3)).sin().sum() for i in range(2))
            for loss in losses if deferred else [sum(losses)]:
                loss.backward()
        if deferred:
            norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            assert_close(norm, nn.utils.clip_grad_norm_(oracle.parameters(), 1.0).float())
        module.optimizer.step(), oracle.step()
    assert module.statistics()["film"].evictions > 50
    assert_same_rows(module, oracle)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        *(getattr(optim, name) for name in optim.__all__ if name != "EmbeddingOptimizer"),
        lambda lr: optim.Adam(lr, rowwise_bias_correction=True),
        lambda lr: optim.RowwiseAdagrad(lr, weight_decay=1, weight_decay_mode="decoupled_global"),
    ],
)
def test_each_optimizer_gives_a_fixed_tables_bits(make, dtype):
    module = DynamicEmbedding({"t": 19}, "mean", make(0.1), dtype=dtype, seed=3)
    with torch.no_grad():
        module(torch.arange(20), tensor([0, 20]))
    fixed = TableBatchedEmbedding({"t": module.state_dict()["t.weight"]}, "mean", make(0.1), seed=3)
    for _ in range(4):
        batch = random_bags([20], 4)
        for each in (module, fixed):
            each(*batch).sin().sum().backward()
    state = module.state_dict()
    assert_close({key: state[key] for key in fixed.state_dict()}, dict(fixed.state_dict()), **EXACT)


def test_any_number_of_threads_gives_the_same_bits():
    def run(count):
        module = build(max_rows=30_000, min_count={"film": 2}, eviction="lfu", expire_after=3)
        with threads(count):
            for seed in range(6):
                module(*raw_batch(seed, 20_000, 80_000)).sin().sum().backward()
        assert module.statistics()["user"].evictions > 0
        return module.state_dict()

    expected = run(1)
    for count in (2, 5):
        assert_close(run(count), expected, **EXACT)


def test_a_first_value_depends_on_the_seed_the_table_and_the_id_alone():
    def rows(seed, name, ids):
        return look_up(DynamicEmbedding({name: 64}, "none", seed=seed, init_range=2), *ids)

    values = rows(1, "t", [-(2**63), 2**63 - 1, 2**32, 0])
    assert torch.equal(rows(1, "t", [0, 5, 2**63 - 1])[::2], values[[3, 1]])
    others = torch.cat([values, rows(2, "t", [0]), rows(1, "u", [0])])
    assert len(others.unique()) == others.numel()
    assert 1.9 < others.abs().max() <= 2


def test_int32_and_uint64_ids_are_the_same_ids():
    module, offsets = one_table(), tensor([0, 2])
    unsigned = tensor([2**64 - 5, 9], dtype=torch.uint64)
    assert torch.equal(module(unsigned, offsets), look_up(module, -5, 9))
    assert torch.equal(module(tensor([-5, 9]).int(), offsets.int()), look_up(module, -5, 9))


@pytest.mark.parametrize("deferred", [False, True])
def test_rows_that_await_their_gradient_are_not_evicted(deferred):
    module = one_table(max_rows=3, deferred=deferred)
    first = look_up(module, 1, 2)
    expected = first.detach() - 1
    if deferred:
        first.sum().backward()
    for id in (3, 4, 5):
        look_up(module, id)
    assert ids_in(module) == [1, 2, 5]
    with pytest.raises(RuntimeError, match=r"2 distinct ids for table 't', and earlier .* hold 2"):
        look_up(module, 6, 7)
    module.optimizer.step() if deferred else first.sum().backward()
    assert_close(look_up(module, 1, 2).detach(), expected)
    look_up(module, 6, 7, 8)
    assert ids_in(module) == [6, 7, 8]


def test_a_batch_that_cannot_fit_changes_nothing():
    module = build(max_rows={"film": 2})
    before = module.state_dict()
    with pytest.raises(RuntimeError, match="3 distinct ids for table 'film', but max_rows is 2"):
        module(tensor([1, 2, 3, 4, 4]), tensor([0, 1, 5]))
    with pytest.raises(RuntimeError, match="offsets"):
        module(tensor([1, 2]), tensor([0, 3, 2]))
    assert_close(module.state_dict(), before, **EXACT)


def test_a_frozen_table_is_only_read():
    module = build()
    train(module, [0])
    before = rows_by_id(module.state_dict())
    module.user.requires_grad_(False)
    train(module, [1, 2])
    after = rows_by_id(module.state_dict())
    assert_close(after["user"], before["user"], **EXACT)
    assert len(after["film"]) > len(before["film"])


def test_a_frozen_tables_rows_do_not_expire_while_they_are_used():
    module = build(expire_after=2)
    module(tensor([1, 2, 9]), tensor([0, 2, 3])).sum().backward()
    module.user.requires_grad_(False)
    for _ in range(5):
        module(tensor([1, 9]), torch.arange(3)).sum().backward()
    module.requires_grad_()(tensor([3, 9]), torch.arange(3))
    assert sorted(rows_by_id(module.state_dict())["user"]) == [1, 3]


def test_one_table_in_eval_mode_admits_nothing():
    train(module := build(), [0])
    before = module.statistics()
    module.user.eval()
    train(module, [1, 2])
    assert [module.statistics()[name] == before[name] for name in before] == [True, False]


def test_clearing_a_deferred_gradient_lets_its_rows_go():
    module = one_table(max_rows=2, deferred=True)
    look_up(module, 1, 2).sum().backward()
    module.zero_grad(set_to_none=False)
    look_up(module, 3, 4)
    assert ids_in(module) == [3, 4]


def test_backward_passes_in_eval_mode_keep_no_rows():
    module = one_table().eval()
    for _ in range(5):
        look_up(module, 1).sum().backward()
    assert len(module._ledger._until_the_step) == 1


def test_a_backward_pass_in_eval_mode_needs_its_rows():
    module = one_table(max_rows=1)
    start = look_up(module, 1).detach()
    look_up(module.eval(), 1, 2).sum().backward()
    stale = look_up(module, 1)
    assert_close(stale, start - 1)
    look_up(module.train(), 2)
    with pytest.raises(RuntimeError, match="has since been dropped"):
        stale.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_count_an_id_twice(reentrant):
    plain, repeated = (build(min_count=2, max_rows=12) for _ in "ab")
    train(plain, range(8))
    for seed in range(8):
        batch, one = raw_batch(seed, ids=30), torch.ones((), requires_grad=True)
        run = lambda x, batch=batch: (x * repeated(*batch)).sin()  # noqa: E731
        checkpoint(run, one, use_reentrant=reentrant).sum().backward()
    assert_close(repeated.state_dict(), plain.state_dict(), **EXACT)


@pytest.mark.parametrize("outer", [None, False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("use", ["trained", "detached", "frozen", "eval"])
def test_checkpoints_that_are_nested_or_train_no_table(outer, reentrant, use):
    def run(wrap):
        train(module := build(min_count=2), range(3))
        module.requires_grad_(use != "frozen").train(use != "eval")

        def layer(x):
            rows = module(*raw_batch(9, ids=30))
            return (x * (rows.detach() if use == "detached" else rows)).sin()

        wrap(layer, one := torch.ones((), requires_grad=True)).sum().backward()
        return one.grad, module.state_dict()

    def wrap(layer, x):
        inner = functools.partial(checkpoint, layer, use_reentrant=reentrant)
        return inner(x) if outer is None else checkpoint(inner, x, use_reentrant=outer)

    assert_close(run(wrap), run(lambda layer, x: layer(x)), **EXACT)


def test_a_compiled_model_trains_alike_and_an_exported_one_is_refused():
    plain, compiled = build(max_rows=12), build(max_rows=12)
    expected = train(plain, range(4))
    assert_close(train(torch.compile(compiled, backend="aot_eager"), range(4)), expected, **EXACT)
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(plain, raw_batch(0))


def test_a_scaled_loss_gives_the_same_steps():
    plain, scaled, scaler = build(), build(deferred=True), torch.amp.GradScaler("cpu")
    train(plain, range(3))
    for seed in range(3):
        scaler.scale(scaled(*raw_batch(seed, ids=30)).sin().sum()).backward()
        scaler.step(scaled.optimizer), scaler.update()
    assert_close(scaled.state_dict(), plain.state_dict())


def test_a_hook_changes_a_tables_gradient():
    module = one_table()
    next(module.t.parameters()).register_hook(lambda gradient: 3 * gradient)
    (before := look_up(module, 5, 9)).sum().backward()
    assert_close(look_up(module, 5, 9), before - 3)


def test_without_an_optimizer_a_backward_pass_is_refused():
    with pytest.raises(RuntimeError, match="have no optimizer"):
        look_up(DynamicEmbedding({"t": 2}), 1).sum().backward()


def through_a_file(module, limits):
    resumed = build(seed=99, **limits)
    train(resumed, [50])
    resumed.load_state_dict(load(save(module.state_dict())))
    return resumed


def through_torch_save(module, _):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize(
    "duplicate", [through_a_file, through_torch_save, lambda module, _: copy.deepcopy(module)]
)
def test_it_resumes_bit_for_bit(limits, duplicate):
    limits = {**limits, "dtype": torch.bfloat16, "count_capacity": 8}
    module = build(**limits)
    train(module, range(15))
    resumed = duplicate(module, limits)
    assert_close(train(resumed, range(15, 30)), train(module, range(15, 30)), **EXACT)
    assert_close(resumed.state_dict(), module.state_dict(), **EXACT)


def test_ids_and_weights_alone_start_a_table():
    module = one_table(max_rows=5, expire_after=9)
    module.load_state_dict({"t.ids": tensor([7, -3]), "t.weight": torch.eye(2)}, strict=False)
    assert look_up(module.eval(), -3, 8, 7).tolist() == [[0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t.ids": tensor([4, 4])}, "id 4 is there twice"),
        ({"t.weight": torch.ones(2, 3)}, r"weight must have shape \[2, 2\]"),
        ({"t.ids": torch.ones(2)}, "ids must be a tensor like torch.int64"),
        ({"t.free_rows": tensor([9])}, "the free rows must be distinct and below 3"),
        ({"t.last_lookup": tensor([1, -1])}, "score must be from 0 to 1, got -1"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(change, message):
    module, other = one_table(), one_table()
    look_up(module, 9), look_up(other, 1, 2).sum().backward()
    before = module.state_dict()
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({**other.state_dict(), **change})
    assert_close(module.state_dict(), before, **EXACT)


def test_a_checkpoint_with_too_many_rows_is_refused():
    look_up(module := one_table(), 1, 2, 3)
    with pytest.raises(RuntimeError, match="has 3 rows, but max_rows is 2"):
        one_table(max_rows=2).load_state_dict(module.state_dict())


def test_a_gradient_from_before_a_load_is_refused():
    out = look_up(module := one_table(), 1)
    module.load_state_dict(module.state_dict())
    with pytest.raises(RuntimeError, match="loaded or reset since this lookup"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_an_empty_module(tmp_path):
    train(module := build(min_count=2), range(5))
    distributed_checkpoint.save(module.state_dict(), checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file")
    (resumed := build(min_count=2)).load_state_dict(torch.load(tmp_path / "file"))
    assert_close(resumed.state_dict(), module.state_dict(), **EXACT)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, checkpoint_wrapper])
def test_the_distributed_state_dict_of_a_wrapped_model(wrap):
    model, resumed = (nn.Sequential(wrap(nn.Sequential(build()))) for _ in "ab")
    train(next(m for m in model.modules() if isinstance(m, DynamicEmbedding)), range(3))
    state = get_model_state_dict(model)
    assert len(state["0.0.user.ids"]) > 0
    set_model_state_dict(resumed, dict(state))
    assert_close(get_model_state_dict(resumed), state, **EXACT)


def test_tables_may_have_the_names_of_the_modules_own_tensors():
    module = DynamicEmbedding({"step": 2, "seed": 2}, optimizer=optim.SGD())
    train(module, range(2))
    assert_close(copy.deepcopy(module).state_dict(), module.state_dict(), **EXACT)
    module.load_state_dict(module.state_dict())
    assert module.step == 2


def test_a_limit_cannot_be_changed_in_silence():
    for target in (module := one_table(), module.t):
        with pytest.raises(AttributeError, match="max_rows is fixed"):
            target.max_rows = 1
    assert not hasattr(module.t, "weight")


def test_converting_keeps_the_rows_and_resetting_drops_them():
    before = look_up(module := one_table(), 1, 2).detach()
    assert torch.equal(look_up(module.half().eval(), 1, 2), before.half().float())
    module.reset_parameters()
    assert ids_in(module) == []
    with pytest.raises(RuntimeError, match="own memory on the CPU"):
        module.share_memory()
    assert ids_in(pickle.loads(pickle.dumps(module))) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rows": 0}, "max_rows of table 'user' must be an integer from 1"),
        ({"max_rows": 1e6}, "got 1000000.0"),
        ({"min_count": {"item": 2}}, "names 'item', which is not one of the tables"),
        ({"eviction": "fifo"}, "eviction must be"),
        ({"init_range": float("nan")}, "init_range must be finite"),
        ({"features": ["user", "item"]}, "item"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
