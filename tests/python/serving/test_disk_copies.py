"""Whatever is made from a `DiskEmbedding` has its rows, or is refused."""

import copy
import os
import pickle
import shutil
import signal
import threading

import pytest
import torch

from opsmith.nn import DiskEmbedding
from opsmith.nn import QuantizedTableBatchedEmbedding as Served
from support.bags import random_bags
from support.quantized import column_of, mixed_module, one_column


@pytest.fixture
def path(tmp_path):
    one_column([1, 2, 3]).save(path := tmp_path / "tables")
    os.utime(path, (0, 0))
    return path


def rewrite(source, path):
    shutil.copy2(source, path)


def recreate(source, path):
    path.unlink()
    shutil.copy2(source, path)


@pytest.mark.parametrize("put", [os.rename, rewrite, recreate])
def test_a_pickle_knows_its_tables_by_their_contents(path, put):
    disk = DiskEmbedding(path, 999)
    disk.update("t", torch.tensor([0]), torch.tensor([[7.0]]))
    pickled, other = pickle.dumps(disk), path.with_name("other")
    del disk

    one_column([1, 2, 4]).save(other)
    os.utime(other, (0, 0))
    put(other, path)
    with pytest.raises(RuntimeError, match="no longer the file"):
        pickle.loads(pickled)

    one_column([1, 2, 3]).save(other)
    put(other, path)
    assert column_of(pickle.loads(pickled), 3) == [7, 2, 3]


def test_a_pickle_of_version_0_1_0_opens(path):
    disk = DiskEmbedding(path, 999)
    disk.update("t", torch.tensor([1]), torch.tensor([[7.0]]))
    state = {k: v for k, v in disk.__getstate__().items() if k not in ("_digest", "_numbers")}
    state.update(_names=["t"], _file_version=(path.stat().st_size, 0))
    (loaded := object.__new__(DiskEmbedding)).__setstate__(state)
    assert (column_of(loaded, 3), loaded.path) == ([1, 7, 3], str(path))


def test_copies_and_state_dicts_outlive_the_path(path):
    disk = DiskEmbedding(path, 999)
    one_column([4, 5, 6]).save(path)
    for duplicate in (copy.copy, copy.deepcopy):
        (twin := duplicate(disk)).update("t", torch.tensor([2]), torch.zeros(1, 1))
        assert (column_of(twin, 3), column_of(disk, 3)) == ([1, 2, 0], [1, 2, 3])
    assert disk.state_dict()["t.weight"].view(torch.float32).flatten().tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="no longer the file"):
        pickle.dumps(disk)


@pytest.mark.parametrize(
    "capture",
    [
        torch.export.export,
        lambda module, batch: torch.export.export(module, batch, strict=True),
        torch.jit.trace,
        lambda module, _: torch.jit.script(module),
    ],
    ids=["export", "strict", "trace", "script"],
)
def test_no_program_gets_the_handle(path, capture):
    with pytest.raises(RuntimeError, match="cannot be exported, traced or scripted"):
        capture(DiskEmbedding(path, 0), (torch.tensor([0]), torch.tensor([0, 1])))


def test_it_loads_a_checkpoint_as_the_updates_that_differ(path):
    (module := mixed_module()).save(path)
    disk, batch = DiskEmbedding(path, 9999), random_bags([50] * 7, 200)
    first, expected = disk.state_dict(), disk(*batch)
    disk.load_state_dict(first)
    assert disk.statistics().updated_rows == 0

    changed = sum(
        module.update(name, torch.arange(9), torch.randn(9, table.width))
        for name, table in module.tables.items()
    )
    disk.load_state_dict(module.state_dict())
    assert disk.statistics().updated_rows == changed
    assert torch.equal(disk(*batch), module(*batch))

    with pytest.raises(RuntimeError, match="prunes other rows"):
        disk.load_state_dict(mixed_module().state_dict())
    assert torch.equal(disk(*batch), module(*batch))
    disk.save(path)
    disk.load_state_dict(first)
    assert torch.equal(disk(*batch), expected)


def test_snapshots_and_forked_children_have_every_update_that_returned(path):
    disk, returned, done = DiskEmbedding(path, 999), [0], threading.Event()

    def write():
        while not done.is_set():
            disk.update("t", torch.arange(3), torch.full((3, 1), returned[0] + 1.0))
            returned[0] += 1
            disk.save(path)
            column_of(disk, 3)

    def check_child(floor):
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                disk.update("t", torch.tensor([0]), torch.tensor([[1e6]]))
                disk.save(path.with_name("child"))
                os._exit(min(column_of(Served.open(disk.path), 3)) < floor)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    (writer := threading.Thread(target=write)).start()
    try:
        for turn in range(200):
            floor = returned[0]
            assert disk.state_dict()["t.weight"].view(torch.float32).min() >= floor
            assert min(column_of(copy.deepcopy(disk), 3)) >= floor
            if turn % 25 == 0:
                check_child(floor)
    finally:
        done.set()
        writer.join()
