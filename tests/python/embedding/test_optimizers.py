import copy

import pytest
import torch
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import random_bags

ONE_BAG = (torch.tensor([0]), torch.tensor([0, 1]))


def step_one_row(optimizer, weight, *gradients):
    module = TableBatchedEmbedding({"t": torch.tensor([weight])}, optimizer=optimizer)
    for gradient in gradients:
        module(*ONE_BAG).backward(torch.tensor([gradient]))
    return {key: value.flatten().tolist() for key, value in module.state_dict().items()}


@pytest.mark.parametrize(
    ("options", "squares", "weight"),
    [
        ({}, 2.5, [2.683772, 4.632456]),
        ({"weight_decay": 0.1}, 2.125, [2.554104, 4.548795]),
        ({"weight_decay": 0.1, "weight_decay_mode": "decoupled"}, 2.5, [2.533772, 4.432456]),
        ({"max_norm": 2.0}, 2.5, [1.002583, 1.730557]),
    ],
)
def test_rowwise_adagrad_worked_examples(options, squares, weight):
    state = step_one_row(optim.RowwiseAdagrad(0.5, 0.0, **options), [3.0, 4.0], [1.0, -2.0])
    assert state["t.sum"] == pytest.approx([squares])
    assert state["t.weight"] == pytest.approx(weight)


def test_adam_worked_example():
    state = step_one_row(optim.Adam(0.1, weight_decay=0.01), [1.0, 2.0], [1.0, -2.0], [0.5, 0.5])
    assert state["t.exp_avg"] == pytest.approx([0.14, -0.13])
    assert state["t.exp_avg_sq"] == pytest.approx([0.001249, 0.004246])
    assert state["t.weight"] == pytest.approx([0.804883, 2.142849])


# A first step from (3, 4) with the gradient (1, -2), whose mean square is 2.5.
@pytest.mark.parametrize(
    ("optimizer", "weight"),
    [
        (optim.PartialRowwiseAdam(0.1), [3 - 0.1 / 2.5**0.5, 4 + 0.2 / 2.5**0.5]),
        (optim.LAMB(0.1), [3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]),
        (optim.PartialRowwiseLAMB(0.1), [3 - 0.5 / 5**0.5, 4 + 1 / 5**0.5]),
        (optim.LARS(0.1, eta=0.5), [3 - 0.25 / 5**0.5, 4 + 0.5 / 5**0.5]),
        (optim.FTRL(0.1), [2.9, 4.1]),
        (optim.FTRL(0.1, l1=30, l2=10, beta=1), [0, (8.2 - 3) / (2 + 1 + 1)]),
    ],
)
def test_worked_examples_of_the_other_rules(optimizer, weight):
    assert step_one_row(optimizer, [3.0, 4.0], [1.0, -2.0])["t.weight"] == pytest.approx(weight)


def test_lars_keeps_its_velocity():
    state = step_one_row(optim.LARS(1.0, momentum=0.5, eta=0.5), [4.0], [1.0], [0.0])
    assert (state["t.momentum_buffer"], state["t.weight"]) == ([1], [1])


@pytest.mark.parametrize("kind", [optim.LAMB, optim.PartialRowwiseLAMB, optim.LARS, optim.FTRL])
def test_a_row_whose_gradient_is_zero_stays(kind):
    assert step_one_row(kind(0.1), [3.0, 0.0], [0.0, 0.0])["t.weight"] == [3, 0]


def test_clipping_comes_before_summing():
    module = TableBatchedEmbedding({"t": torch.zeros(1, 2)}, "sum", optim.SGD(1, max_gradient=1))
    module(torch.tensor([0, 0]), torch.arange(3)).backward(torch.tensor([[5, 0.5], [5, -5]]))
    assert module.weights["t"].tolist() == [[-2, 0.5]]


def test_global_decay_catches_up_on_missed_steps():
    optimizer = optim.RowwiseAdagrad(1.0, weight_decay=0.5, weight_decay_mode="decoupled_global")
    module = TableBatchedEmbedding({"t": torch.full((2, 1), 16.0)}, optimizer=optimizer)
    seen = []
    for row in (0, 1, 1, 0, 0):
        out = module(torch.tensor([row]), torch.tensor([0, 1]))
        out.backward(torch.zeros(1, 1))
        seen.append(out.item())
    assert seen == [16, 16, 8, 2, 1]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.SGD, torch.optim.SGD, {}),
        (optim.Adagrad, torch.optim.Adagrad, {"eps": 1e-6}),
        (optim.Adam, torch.optim.AdamW, {"weight_decay": 0.1}),
        (optim.RMSprop, torch.optim.RMSprop, {"alpha": 0.8, "weight_decay": 0.1}),
        (optim.Adadelta, torch.optim.Adadelta, {"rho": 0.8, "eps": 0.1, "weight_decay": 0.1}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_follows_torch_optim_under_a_scheduler(ours, theirs, options):
    weight = torch.randn(6, 19, dtype=torch.float64, requires_grad=True)
    optimizers = [ours(lr=0.1, **options), theirs([weight], lr=0.1, **options)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    module = TableBatchedEmbedding({"t": weight.float()}, optimizer=optimizers[0])
    for _ in range(5):
        weight.grad = torch.randn_like(weight)
        module(torch.arange(6), torch.arange(7)).backward(weight.grad.float())
        optimizers[1].step()
        for scheduler in schedulers:
            scheduler.step()
    assert_close(module.weights["t"], weight.float())


def test_the_rate_is_read_in_forward():
    optimizer = optim.SGD(torch.tensor(1.0))
    module = TableBatchedEmbedding({"t": torch.zeros(1, 1)}, optimizer=optimizer)
    out = module(*ONE_BAG)
    optimizer.param_groups[0]["lr"].fill_(100)
    out.sum().backward()
    assert module.weights["t"].item() == -1


def test_deferred_passes_make_one_step():
    tables = {"a": (9, 11), "b": (5, 3)}
    module = TableBatchedEmbedding(tables, "mean", optim.Adagrad(0.1, 1e-4), deferred=True, seed=1)
    dense = TableBatchedEmbedding(tables, "mean", seed=1)
    optimizers = [module.optimizer, torch.optim.Adagrad(dense.parameters(), 0.1, eps=1e-4)]
    for _ in range(3):
        before = copy.deepcopy(module.weights)
        for sizes, weighted in (([4, 4], False), ([2, 7], True), ([0, 0], False)):
            indices, offsets = random_bags([9, 5], sizes)
            scales = torch.rand(len(indices)) if weighted else None
            for each in (module, dense):
                out = each(indices, offsets, scales, batch_sizes=sizes if weighted else None)
                out.square().sum().backward()
            indices.fill_(99)  # A loader may reuse its buffers.
        assert_close(module.weights, before, rtol=0, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(module.weights, dense.weights)
    assert module.step == 3


def test_zero_grad_discards_deferred_passes():
    module = TableBatchedEmbedding({"t": torch.zeros(1, 1)}, "sum", optim.SGD(1), deferred=True)
    module(*ONE_BAG).sum().backward()
    module.optimizer.zero_grad()
    module.optimizer.step()
    assert module.weights["t"].item() == 0


@pytest.mark.parametrize(("stochastic", "mean"), [(True, 1.02), (False, 1.0)])
def test_stochastic_rounding_keeps_updates_below_half_a_unit(stochastic, mean):
    weight = torch.ones(1, 4096, dtype=torch.bfloat16)
    module = TableBatchedEmbedding(
        {"t": weight}, "sum", optim.SGD(1e-4), stochastic_rounding=stochastic
    )
    for _ in range(200):
        (-module(*ONE_BAG)).sum().backward()
    assert weight.float().mean().item() == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(-1),
        lambda: optim.Adagrad(eps=float("nan")),
        lambda: optim.Adam(betas=(0.9, 1.0)),
        lambda: optim.LARS(momentum=1.0),
        lambda: optim.FTRL(l1=-1),
        lambda: optim.RMSprop(alpha=2),
        lambda: optim.RowwiseAdagrad(weight_decay_mode="cosine"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
