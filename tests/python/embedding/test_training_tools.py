"""Fused tables under the tools of an ordinary training loop, beside PyTorch's own tables."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_, prune
from torch.optim import swa_utils
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import random_bags
from support.twins import SHAPES, Model, PlainTables, assert_trains_alike, batch

INF = float("inf")


def dense_optimizer(model):
    """Programs give it all of a fused model's parameters, and it must leave the tables alone."""
    return torch.optim.Adam((model.head if model.kind == "plain" else model).parameters(), 0.1)


@pytest.mark.parametrize("clip", [False, True])
def test_a_scaler_unscales_and_skips(clip):
    def loop(model):
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2), []
        optimizers = [dense_optimizer(model), model.optimizer]
        for step, factor in enumerate([1, INF, 1, 1, float("nan"), 1]):
            model.zero_grad()
            for part in (0, 10):
                scaler.scale(model(*batch(step + part)).sum() * (factor if part else 1)).backward()
            if clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            seen.append(scaler.get_scale())
        assert model.kind == "plain" or model.tables.step == 4
        return seen

    assert_trains_alike("deferred", loop)


def test_max_gradient_limits_the_true_gradient_and_hides_no_overflow():
    scaled, unscaled = (Model("deferred", max_gradient=0.05) for _ in "ab")
    scaler, found = torch.amp.GradScaler("cpu", init_scale=1024), []
    for model, scale in ((scaled, scaler.scale), (unscaled, lambda loss: loss)):
        found.append(torch.ones(len(batch(0)[0]), requires_grad=True))
        scale(model(*batch(0), found[-1]).sum()).backward()
    scaler.step(scaled.optimizer), scaler.update(), unscaled.step()
    assert_close(found[0].grad / 1024, found[1].grad)
    scaler.scale(scaled.tables(*batch(1)).sum() * INF).backward()
    scaler.step(scaled.optimizer), scaler.update()
    assert scaler.get_scale() == 512
    assert_close(scaled.rows(), unscaled.rows())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_fused_tables_refuse_a_scaled_loss(autocast, as_list):
    model, scaler = Model("fused"), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = model(*batch(0)).sum()
    with pytest.raises(RuntimeError, match="deferred=True"):
        torch.autograd.backward(scaler.scale([loss] if as_list else loss))
    assert_close(
        model.state_dict(), Model("fused").state_dict() | {"tables.seed": model.tables.seed}
    )


def in_two_passes(model, scaler, detach=True):
    """As a pipeline does, or a retrieval model that caches its outputs' gradient."""
    pooled = model.tables(*batch(0))
    cut = pooled.detach().requires_grad_() if detach else pooled
    loss = scaler.scale(model.head(cut).tanh().sum())
    loss.backward(inputs=[cut, model.head.weight], retain_graph=True)
    (pooled * cut.grad).sum().backward()


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: Model("fused"), lambda: Model("deferred", max_gradient=1)]
)
def test_a_pass_that_may_continue_a_scaled_one_is_refused_until_the_update(build, detach):
    model, scaler = build(), torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match=r"may be scaled too.* deferred=True"):
        in_two_passes(model, scaler, detach)
    model.step()
    assert_close(model.rows(), build().rows(), rtol=0, atol=0)
    scaler.step(dense_optimizer(model)), scaler.update()
    model(*batch(0)).sum().backward()
    model.step()
    assert model.tables.step == 1


def test_deferred_tables_take_a_scaled_gradient_in_two_passes():
    def loop(model):
        in_two_passes(model, scaler := torch.amp.GradScaler("cpu", init_scale=256))
        scaler.step(model.optimizer), scaler.update()

    assert_trains_alike("deferred", loop)


def test_fused_tables_refuse_a_loss_that_any_kind_of_scaler_has_scaled():
    model = Model("fused")

    class Later(torch.amp.GradScaler):
        def scale(self, outputs):
            return outputs * self.get_scale()

    for scaler in (ShardedGradScaler("cpu"), Later("cpu")):
        with pytest.raises(RuntimeError, match="deferred=True"):
            scaler.scale(outputs=model(*batch(0)).sum()).backward()


@pytest.mark.parametrize("kind", ["fused", "deferred"])
def test_a_hook_sees_and_changes_a_tables_whole_gradient(kind):
    def loop(model):
        seen, films = [], model.tables.weights["film"]
        model.tables.weights["user"].register_hook(seen.append)
        handle = films.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1).roll(1, 0))
        for step in range(3):
            out = model(*batch(step, 2)) + model(*batch(step + 10, 2))
            (out @ films.T if step else out).sum().backward()
            model.step()
            if step == 1:
                handle.remove()
        pickle.dumps(model)
        return seen

    assert_trains_alike(kind, loop)


def test_hooks_from_before_fusing_are_kept_and_one_that_only_looks_changes_nothing():
    ends, seen = [], []
    for hooks in ([], [seen.append]):
        weight = nn.Parameter(torch.ones(3, 2))
        for hook in hooks:
            weight.register_hook(hook)
        module = TableBatchedEmbedding({"t": weight}, optimizer=optim.Adam(0.1, weight_decay=1))
        for row in (0, 2):
            module(torch.tensor([row]), torch.tensor([0, 1])).sum().backward()
        ends.append(weight)
    assert torch.equal(*ends)
    assert [gradient[:, 0].tolist() for gradient in seen] == [[1, 0, 0], [0, 0, 1]]
    (ordinary := copy.deepcopy(weight)).register_hook(torch.neg)
    ordinary.sum().backward()
    assert ordinary.grad.eq(-1).all()


@pytest.mark.parametrize("kind", ["fused", "deferred"])
def test_padding_may_be_set_later(kind):
    def loop(model):
        for step, padding in enumerate([None, 3, 1, None]):
            model.tables.film.padding_idx = padding
            model(*batch(step, 9)).sum().backward()
            model.step()

    assert_trains_alike(kind, loop)


def test_bags_that_share_a_weight_stay_tied_or_are_refused():
    bag = nn.EmbeddingBag(4, 2, mode="sum")
    with pytest.raises(ValueError, match="name it twice in `features`"):
        TableBatchedEmbedding.from_embedding_bags([bag, bag], optim.SGD())
    tables, ids = TableBatchedEmbedding.from_embedding_bags([bag, bag]), torch.tensor([1, 2])
    tables(ids, torch.tensor([0, 1, 2])).sum().backward()
    bag(ids[:, None]).sum().backward()
    assert_close([weight.grad for weight in tables.parameters()], [bag.weight.grad])


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_tools_that_fused_tables_cannot_train_under_name_the_cause():
    model = Model("fused")
    with pytest.raises(RuntimeError, match=r"Trace under torch\.no_grad"):
        torch.jit.trace(model, batch(0))
    with torch.no_grad():
        assert_close(torch.jit.trace(model, batch(0))(*batch(1)), model(*batch(1)))
    prune.l1_unstructured(model.tables.user, "weight", 0.5)
    with pytest.raises(RuntimeError, match="as after pruning"):
        model(*batch(0))
    prune.remove(model.tables.user, "weight")
    model(*batch(0)).sum().backward()
    assert model.tables.step == 1


def test_what_a_table_would_ignore_cannot_be_set():
    tables = Model("fused").tables
    tables.user = tables.user
    with pytest.raises(AttributeError, match="assign to its weight"):
        tables.user = nn.EmbeddingBag(9, 4)
    with pytest.raises(AttributeError, match="max_norm"):
        tables.user.max_norm = 1.0
    with pytest.raises(TypeError, match="Parameter"):
        tables.weights["user"] = torch.zeros(9, 4)


@pytest.mark.parametrize("kind", ["fused", "deferred"])
def test_distributed_checkpoints_load_into_a_wrapped_model(kind):
    model, resumed = Model(kind), Model(kind, seed=1)
    set_model_state_dict(torch.compile(resumed), get_model_state_dict(torch.compile(model)))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_without_a_scaler_takes_the_true_step(dtype):
    def loop(model):
        with torch.autocast("cpu", dtype):
            loss = model(*batch(0)).sum()
        torch.amp.GradScaler("cpu", enabled=False).scale(loss).backward()
        model.step()

    assert_trains_alike("fused", loop)


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: clip_grad_norm_(parameters=parameters, max_norm=0.3),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.3, 1, foreach=False),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, INF),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.1),
    ],
)
@pytest.mark.parametrize("listed_once", [False, True])
def test_deferred_gradients_are_clipped_with_the_dense_ones(clip, listed_once):
    def loop(model):
        norms, early = [], [p for p in model.parameters() if p.requires_grad]
        for step in range(3):
            for part in (0, 10, 20):  # Rows repeat within a pass and between passes.
                model(*batch(step + part, samples=5 * (step != 1))).sum().backward()
                if part != 10:
                    norms.append(clip(early if listed_once else model.parameters()))
            model.step()
        return norms

    assert_trains_alike("deferred", loop)


def test_some_of_a_modules_tables_cannot_be_clipped_alone():
    model = Model("deferred")
    model(*batch(0)).sum().backward()
    with pytest.raises(RuntimeError, match="clipped together"):
        clip_grad_norm_(model.tables.weights["user"], 0.1)


@pytest.mark.parametrize("names", [["user"], ["film"], ["user", "film"]])
@pytest.mark.parametrize("clip", [False, True])
def test_setting_a_tables_grad_to_none_discards_its_gradient(names, clip):
    def loop(model):
        for step in range(3):
            out = model(*batch(step))
            (out @ model.tables.weights["film"].T if step == 2 else out).sum().backward()
            if clip:
                clip_grad_norm_(model.parameters(), 0.5)
            for name in names if step == 0 else ():
                model.tables.weights[name].grad = None
        model.step()

    assert_trains_alike("deferred", loop)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("owner", [lambda m: m, lambda m: m.tables, lambda m: m.optimizer])
def test_zero_grad_discards_a_bad_batch(owner, set_to_none):
    def loop(model):
        (model.tables(*batch(0)) * INF).sum().backward()
        owner(model).zero_grad(set_to_none)
        model.optimizer.step()
        model(*batch(1)).sum().backward()
        model.step()
        assert model.kind == "plain" or model.tables.step == 1

    assert_trains_alike("deferred", loop)


def test_the_dense_optimizer_leaves_deferred_gradients_alone():
    def loop(model):
        dense = dense_optimizer(model)
        for step in range(4):
            dense.zero_grad()
            model(*batch(step)).sum().backward()
            dense.step()
            if step % 2:
                model.step()

    assert_trains_alike("deferred", loop)


def test_a_pending_gradient_stays_out_of_copies_and_checkpoints():
    def loop(model):
        idle = model.optimizer.state_dict()["param_groups"], list(model.state_dict())
        model(*batch(0)).sum().backward()
        assert idle == (model.optimizer.state_dict()["param_groups"], list(model.state_dict()))
        model.optimizer.load_state_dict(model.optimizer.state_dict())
        model.load_state_dict(model.state_dict())
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin.step()
            assert_close(twin.rows(), model.rows(), rtol=0, atol=0)
        model.to(torch.float32).step()

    assert_trains_alike("deferred", loop)


@pytest.mark.parametrize("kind", ["fused", "deferred"])
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.7)])
def test_averaged_models(kind, use_buffers, average):
    def loop(model):
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=use_buffers)
        for step in range(4):
            model(*batch(step)).sum().backward()
            if kind == "deferred":
                averaged.update_parameters(model)  # While the gradient is pending.
            model.step()
            averaged.update_parameters(model)
        return averaged(*batch(9))

    assert_trains_alike(kind, loop)


def reset_children_first(module):
    module.to_empty(device="cpu")
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().fill_(7)
    module.apply(lambda each: each.reset_parameters())


def reset_one_at_a_time(module):
    for each in module.modules():
        each.to_empty(device="cpu", recurse=False).reset_parameters()


@pytest.mark.parametrize(
    "materialize",
    [
        reset_children_first,
        reset_one_at_a_time,
        lambda module: module.to_empty(device="cpu").reset_parameters(),
    ],
)
@pytest.mark.parametrize("make", [lambda: None, lambda: optim.Adam(rowwise_bias_correction=True)])
def test_a_module_built_on_the_meta_device_equals_one_built_directly(materialize, make):
    options = {"seed": 3, "init_range": 0.5, "padding_idx": 1, "dtype": torch.bfloat16}
    with torch.device("meta"):
        module = TableBatchedEmbedding(SHAPES, optimizer=make(), **options)
    materialize(module)
    direct = TableBatchedEmbedding(SHAPES, optimizer=make(), **options)
    for each in (module, direct):
        (each(*batch(0)).sum() + each.weights["film"].sum()).backward()
    assert_close(module.state_dict(), direct.state_dict(), rtol=0, atol=0)


def test_reset_parameters_draws_anew_without_a_seed():
    module = TableBatchedEmbedding(SHAPES)
    before = copy.deepcopy(module)
    module.reset_parameters()
    assert not torch.equal(module.weights["user"], before.weights["user"])


@given(
    mode=st.sampled_from(["sum", "mean"]),
    padding=st.lists(st.none() | st.integers(-3, 2), min_size=2, max_size=2),
    samples=st.integers(1, 6),
    kind=st.sampled_from(["dense", "fused", "deferred"]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_padding_is_left_out_of_bags(mode, padding, samples, kind, index_dtype):
    bags = PlainTables(
        {
            name: nn.EmbeddingBag(3, 5, mode=mode, padding_idx=row, _weight=torch.randn(3, 5))
            for name, row in zip("ab", padding, strict=True)
        }
    )
    optimizer = None if kind == "dense" else optim.Adam(0.1, eps=0.1, weight_decay=0.5)
    module = TableBatchedEmbedding.from_embedding_bags(bags, optimizer, deferred=kind == "deferred")
    indices, offsets = (t.to(index_dtype) for t in random_bags([3, 3], samples))
    found = []
    for each in (module, bags):
        scales = torch.linspace(1, 2, len(indices), requires_grad=True) if mode == "sum" else None
        out = each(indices, offsets, scales)
        out.square().sum().backward()
        found.append([out, None if scales is None else scales.grad])
    assert_close(*found)
    if kind == "deferred":
        nn.utils.clip_grad_norm_(module.parameters(), INF)
        optimizer.step()
    for ours, bag in zip(module.weights.values(), bags.values(), strict=True):
        gradient = bag.weight.grad
        if kind == "dense":
            assert_close(ours.grad, gradient)
            continue
        stepped = 0.95 * bag.weight - 0.1 * gradient / (gradient.abs() + 0.1)
        assert_close(ours, stepped.where(gradient.any(1, keepdim=True), bag.weight))


def test_without_pooling_a_padding_row_is_read_but_not_trained():
    plain = nn.Embedding(4, 3, padding_idx=2, _weight=torch.randn(4, 3))
    module = TableBatchedEmbedding(
        {"t": plain.weight.detach().clone()}, "none", optim.SGD(1), padding_idx=2
    )
    ids = torch.tensor([2, 0, 2, 3])
    out, expected = module(ids, torch.tensor([0, 4])), plain(ids)
    assert_close(out, expected)
    (out.sum() + expected.sum()).backward()
    assert_close(module.weights["t"], plain.weight - plain.weight.grad)
    assert not TableBatchedEmbedding({"t": (4, 3)}, padding_idx=-1).weights["t"][3].any()


@pytest.mark.parametrize("stochastic_rounding", [False, True])
def test_adams_bfloat16_moments_follow_their_true_values(stochastic_rounding):
    optimizer = optim.Adam(betas=(0.998, 0.998), state_dtype=torch.bfloat16)
    module = TableBatchedEmbedding(
        {"t": (8, 37)}, "none", optimizer, stochastic_rounding=stochastic_rounding
    )
    for _ in range(600):
        module(torch.arange(8), torch.tensor([0, 8])).sum().backward()
    for key in ("t.exp_avg", "t.exp_avg_sq"):
        assert module.state_dict()[key].float().mean() == pytest.approx(1 - 0.998**600, rel=0.01)


def test_the_optimizer_takes_no_other_parameters():
    with pytest.raises(TypeError, match=r"torch\.optim"):
        optim.SGD().add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def test_quantized_rows_do_not_load_as_floats():
    module = TableBatchedEmbedding({"t": torch.ones(2, 4)})
    with pytest.raises(RuntimeError, match=r"t\.weight must hold floats, got torch\.uint8"):
        module.load_state_dict({"t.weight": torch.zeros(2, 4, dtype=torch.uint8)}, strict=False)
    assert module.weights["t"].eq(1).all()
