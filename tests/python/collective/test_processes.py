"""Groups of real processes, and their faults. Labels make ranks act as if on other hosts."""

import concurrent.futures
import functools
import os
import secrets
import shutil
import subprocess

import pytest

from support import collective_scenarios as scenarios
from support.products import ROWS
from support.ranks import on_processes

LAYOUTS = ["aaa", "abc", "aba"]


@pytest.mark.parametrize(
    ("labels", "hosts", "rows"),
    [("aa", [[0, 1]], ROWS), ("ab", [[0], [1]], ROWS[::5]), ("abab", [[0, 2], [1, 3]], ROWS[::9])],
)
def test_every_collective(labels, hosts, rows):
    assert on_processes(len(labels), scenarios.everything, labels, rows) == [hosts] * len(labels)


@pytest.fixture
def namespaces():
    """Two, joined by a cable whose ends have their names."""
    a, b = names = [f"ops{secrets.token_hex(4)}" for _ in range(2)]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    lines = [
        f"netns add {a}",
        f"netns add {b}",
        f"link add {a} netns {a} type veth peer {b} netns {b}",
    ]
    for number, name in enumerate(names, 1):
        lines += [f"-n {name} address add 192.0.2.{number}/24 dev {name}"]
        lines += [f"-n {name} link set {device} up" for device in (name, "lo")]
    try:
        if not all(map(ip, lines)):
            pytest.skip("needs permission to make network namespaces")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_ranks_in_other_network_namespaces_are_other_hosts(namespaces):
    enter = functools.partial(scenarios.enter_namespace, [*namespaces, namespaces[0]])
    hosts = on_processes(3, scenarios.everything, [None] * 3, ROWS[::9], enter=enter)
    assert hosts == [[[0, 2], [1]]] * 3


def test_a_subgroup():
    first, outsider, last = on_processes(3, scenarios.in_a_subgroup)
    assert first == last == [4, 4]
    assert "one that this rank is in" in outsider


@pytest.mark.parametrize(
    ("labels", "missing", "how"),
    [
        *[(labels, 0, "dies") for labels in LAYOUTS],
        ("aaa", 2, "dies"),
        ("abc", 2, "dies"),
        ("aba", 2, "dies out of rank 1's sight"),
        *[(labels, 2, "is late") for labels in LAYOUTS],
        ("aa", 0, "never joins"),
    ],
)
def test_a_missing_rank_raises_on_the_others(labels, missing, how):
    results = on_processes(len(labels), scenarios.one_goes_missing, labels, missing, how)
    del results[missing]
    for error, seconds, later in results:
        assert "broken" in error
        # A rank that dies is noticed long before the timeout of a minute.
        assert seconds < (30 if how == "dies" else 4.4)
        assert later is True or "broken" in later


@pytest.mark.parametrize("labels", LAYOUTS)
def test_ranks_that_disagree_all_raise_and_can_go_on(labels):
    causes = {"bad dtype": "bool", "device": "meta", "bad K": "K = 8", "bad bias": "float64"}
    for errors in on_processes(3, scenarios.disagreements, labels):
        for name, error in errors.items():
            assert causes.get(name, "disagree") in error, name


def test_without_room_for_shared_memory_the_process_group_is_used():
    for hosts, warning in on_processes(2, scenarios.without_room_for_shared_memory):
        assert hosts == [[0], [1]]
        assert "bytes of shared memory" in warning


def test_the_segment_is_private_and_goes_with_killed_ranks():
    # Other jobs may be running, so only the names that these ranks held are looked for.
    names = set().union(*on_processes(2, scenarios.footprint))
    assert [name[:9] for name in names] == ["@opsmith-"]
    assert names.isdisjoint(scenarios.socket_names().values())


def test_two_jobs_with_more_ranks_than_cores_keep_apart_and_make_progress():
    size = min(len(os.sched_getaffinity(0)), 4) + 2
    with concurrent.futures.ThreadPoolExecutor(2) as jobs:
        results = jobs.map(
            lambda count: on_processes(size, scenarios.many_calls, count), (300, 500)
        )
        for count, totals in zip((300, 500), results, strict=True):
            assert totals == [count * sum(range(size)) + size * sum(range(count))] * size


def test_a_forked_child_is_refused():
    assert on_processes(2, scenarios.after_a_fork) == [(1, 2), (1, 2)]
