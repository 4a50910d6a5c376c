import pytest

from support.ranks import on_processes

pytest.importorskip("torchrec")

from support import publishing_scenarios


def test_two_ranks_publish_a_model_however_it_is_sharded(tmp_path):
    finished = on_processes(2, publishing_scenarios.run_all, str(tmp_path))
    assert finished == [list(publishing_scenarios.SCENARIOS)] * 2
