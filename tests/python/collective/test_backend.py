"""`init_process_group("opsmith")`. Labels make ranks act as if they were on other hosts."""

import functools
import os
import subprocess
import sys

import pytest

from support import backend_scenarios as scenarios
from support.ranks import on_processes


def on_ranks(labels, body, *arguments):
    enter = functools.partial(scenarios.enter, labels)
    return on_processes(len(labels), body, *arguments, enter=enter, backend="opsmith")


@pytest.mark.parametrize(
    ("labels", "hosts"),
    [("a", [[0]]), ("aaa", [[0, 1, 2]]), ("ab", [[0], [1]]), ("abaa", [[0, 2, 3], [1]])],
)
def test_every_collective(labels, hosts):
    assert on_ranks(labels, scenarios.every_collective) == [("opsmith", hosts)] * len(labels)


def test_any_other_call_goes_to_gloo():
    assert on_ranks("aa", scenarios.the_rest_goes_to_gloo) == [[1, 3, 2, 5, 7, 2]] * 2


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_autograd_hears_nothing_as_with_gloo(labels):
    assert on_ranks(labels, scenarios.autograd_hears_nothing) == [([6] * 3, [2] * 2)] * 2


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_asynchronous_calls_do_not_block(labels):
    assert on_ranks(labels, scenarios.asynchronous_calls_do_not_block) == [([12] * 3, [6] * 3)] * 2


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_ddp_trains_as_on_gloo(labels):
    first, second = on_ranks(labels, scenarios.train_replicas)
    assert first == second


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_ddp_joins_ranks_with_uneven_inputs(labels):
    assert on_ranks(labels, scenarios.uneven_inputs) == [True, True]


def test_ddp_says_why_its_all_reduce_failed():
    assert "rank 1 has died" in on_ranks("aa", scenarios.a_replica_dies)[0]


def test_ranks_may_spell_a_collective_differently():
    assert on_ranks("aa", scenarios.spelled_differently) == [[7], [7]]


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_a_calls_own_timeout_holds(labels):
    first, late = on_ranks(labels, scenarios.later_than_the_calls_timeout)
    assert "did not arrive within 0.2 seconds" in first
    assert "broken" in late


@pytest.mark.parametrize("labels", ["aaa", "aab", "aba"])
def test_ranks_that_disagree_all_raise_and_can_go_on(labels):
    for errors in on_ranks(labels, scenarios.disagreements):
        for name, error in errors.items():
            assert name.split()[0] in error, (name, error)


@pytest.mark.parametrize("labels", ["aaa", "aba"])
@pytest.mark.parametrize(("how", "is_async"), [("dies", False), ("dies", True), ("is late", False)])
def test_a_missing_rank_raises_on_the_others(labels, how, is_async):
    for error, seconds, later in on_ranks(labels, scenarios.one_goes_missing, how, is_async)[::2]:
        assert "broken" in error
        assert "broken" in later
        assert seconds < (30 if how == "dies" else 3.4)


@pytest.mark.parametrize("labels", ["aa", "ab"])
def test_ctrl_c_ends_a_wait(labels):
    assert on_ranks(labels, scenarios.interrupted)[0] < 1.4


def test_a_part_of_a_reduce_scatter_crosses_the_network_once():
    assert on_ranks("aabb", scenarios.bytes_of_reduce_scatter) == [4000] * 4


def test_destroyed_groups_leave_nothing_behind():
    assert on_ranks("aa", scenarios.groups_leave_nothing_behind) == [True, True]


def test_importing_opsmith_changes_no_other_group():
    program = """
import sys, opsmith, torch.distributed as dist
assert not {"torch._dynamo", "triton"} & sys.modules.keys()
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo"
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
