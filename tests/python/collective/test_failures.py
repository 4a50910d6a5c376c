"""Whatever happens to one rank, the others neither hang nor mix up their calls."""

import concurrent.futures
import threading

import pytest
import torch

import opsmith
from opsmith.nn import ColumnParallelLinear, QuantizedLinear, RowParallelLinear
from support import failing_ranks
from support.ranks import error_of, on_processes, on_threads

ALONE = opsmith.Communicator()


@pytest.mark.parametrize("labels", ["aaa", "aba"])
def test_a_failure_on_one_rank_is_one_on_all(labels):
    for outcomes in on_processes(len(labels), failing_ranks.one_rank_fails, labels):
        assert not {name: text for name, text in outcomes.items() if text == "returned"}
        assert "disagree" in outcomes["dtypes of one size"]


@pytest.mark.parametrize(("labels", "joining"), [("aaa", False), ("aba", False), ("aa", True)])
def test_ctrl_c_interrupts_a_waiting_rank_and_the_others_fail(labels, joining):
    results = on_processes(len(labels), failing_ranks.interrupted, labels, joining)
    (outcome, seconds, _), *others = results
    assert outcome.startswith("KeyboardInterrupt")
    assert seconds < 1.3
    for outcome, seconds, _ in others:
        assert outcome.startswith("RuntimeError")
        assert seconds < 10
    if not joining:
        assert all(("returned" if labels == "aaa" else "broken") in later for *_, later in results)


def test_ctrl_c_interrupts_a_rank_that_waits_for_its_group():
    for outcome, seconds in on_processes(2, failing_ranks.interrupted_on_host):
        assert outcome.startswith("KeyboardInterrupt")
        assert seconds < 5


@pytest.mark.parametrize("labels", ["aaa", "ab"])
def test_a_forked_child_does_not_hide_a_death(labels):
    *others, _ = on_processes(len(labels), failing_ranks.dies_after_forking, labels)
    for outcome, seconds in others:
        assert f"rank {len(labels) - 1} has died" in outcome
        assert seconds < 2


def test_two_threads_at_once_break_the_group_after_the_running_call():
    refused = threading.Event()

    def body(group):
        def call():
            return error_of(lambda: group.all_reduce(torch.ones(1)))

        if group.rank == 1:
            refused.wait(30)
            return call(), call()
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            calls = concurrent.futures.as_completed([threads.submit(call) for _ in range(2)])
            assert "another thread" in next(calls).result()
            refused.set()
            return next(calls).result(), call()

    for running, later in on_threads(2, body):
        assert running == "nothing was raised"
        assert "two threads" in later


def test_a_compiled_function_tells_the_others_of_a_refusal():
    def body(group):
        def scatter(x):
            return group.reduce_scatter(x * 2)

        compiled = torch.compile(scatter, backend="eager") if group.rank == 0 else scatter
        error = error_of(lambda: compiled(torch.ones(3 if group.rank == 0 else 2)))
        return error, compiled(torch.ones(2)).tolist()

    for error, later in on_threads(2, body):
        assert "do not divide" in error
        assert later == [4]


@pytest.mark.parametrize(
    "collective",
    [
        lambda c, x: c.all_reduce(x),
        lambda c, x: (c.all_reduce(x[0]), x)[1],
        lambda c, x: c.reduce_scatter(x),
        lambda c, x: c.all_gather(x),
        lambda c, x: RowParallelLinear.from_float(torch.nn.Linear(16, 4), c)(x),
        lambda c, x: ColumnParallelLinear.from_float(torch.nn.Linear(8, 4), c, gather_output=True)(
            x
        ),
    ],
)
def test_a_forward_pass_works_and_a_backward_pass_raises(collective):
    def body(group):
        leaf = torch.ones(2, 8, requires_grad=True)
        loss = collective(group, leaf * 2).relu_().sum() + leaf.sum()
        return error_of(loss.backward)

    assert all("no gradient" in error for error in on_threads(2, body))


def test_a_parameter_is_summed_in_place_without_grad_mode():
    def body(group):
        weight = torch.nn.Parameter(torch.ones(2))
        loss = (weight * weight).sum()
        with torch.no_grad():
            group.all_reduce(weight)
        return weight.tolist(), error_of(loss.backward)

    for values, error in on_threads(2, body):
        assert values == [2, 2]
        assert "modified by an inplace operation" in error


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(
    "foreign",
    [
        {"antiquant_group_size": 32},
        {"antiquant_scale": torch.ones(4)},
        {"antiquant_offset": torch.ones(4)},
        {"x2_dtype": "int4"},
        {"dequant_scale_dtype": "float8_e8m0"},
        {"pertoken_scale_dtype": "float8_e8m0"},
        {"group_sizes": [1, 1, 32]},
        {"comm_quant_mode": 1},
        {"comm_turn": 1},
    ],
    ids=lambda foreign: next(iter(foreign)),
)
def test_a_packed_layer_takes_no_foreign_argument(foreign, integers):
    layer = QuantizedLinear.from_float(torch.nn.Linear(32, 4), "int8")
    x = torch.ones(2, 32, dtype=torch.int8 if integers else torch.float32)
    with pytest.raises((RuntimeError, ValueError), match=next(iter(foreign))):
        opsmith.matmul_all_reduce(x, layer, ALONE, y_dtype=torch.float32, **foreign)
