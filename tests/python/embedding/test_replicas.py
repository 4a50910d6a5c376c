import pytest
from torch.testing import assert_close

from support import dynamic_scenarios
from support import replicated_scenarios as scenarios
from support.ranks import on_processes


@pytest.fixture(scope="module")
def results():
    return on_processes(scenarios.RANKS, scenarios.run_all)


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_every_rank_ends_with_the_same_bits(results, name):
    for other in results[1:]:
        assert_close(other[name], results[0][name], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["gloo", "opsmith"])
def test_dynamic_tables_as_replicas_and_as_shards(backend, tmp_path):
    ranks = dynamic_scenarios.RANKS
    assert (
        on_processes(ranks, dynamic_scenarios.run_all, tmp_path, backend=backend) == [True] * ranks
    )
