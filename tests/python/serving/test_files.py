import copy
import json
import os
import pickle
import resource
import signal
import struct

import pytest
import safetensors
import safetensors.torch
import torch

from opsmith.nn import DiskEmbedding, QuantizedTable, QuantizedTableBatchedEmbedding
from support.bags import random_bags
from support.quantized import mixed_module

OPENERS = [QuantizedTableBatchedEmbedding.open, lambda path: DiskEmbedding(path, 20_000)]
each_opener = pytest.mark.parametrize("opener", OPENERS, ids=["mapped", "disk"])
VERSION, MODEL = "opsmith.embeddings.version", "opsmith.embeddings.model"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tablés.safetensors"


def write_sparse_file(path, rows, width=124):
    """Format version 1, spelled out: one int8 table of zeros, which takes no room on disk."""
    table = {"name": "a", "width": width, "type": "int8", "pruned": False}
    model = {"pooling": "sum", "features": ["a"], "tables": [table]}
    size = rows * (width + 4)
    header = json.dumps(
        {
            "__metadata__": {VERSION: "1", MODEL: json.dumps(model)},
            "a.weight": {"dtype": "U8", "shape": [rows, width + 4], "data_offsets": [0, size]},
        }
    ).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(path, 8 + len(header) + size)


@each_opener
@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_an_opened_file_gives_the_same_bits(path, opener, pooling):
    module = mixed_module(pooling, width=11 if pooling == "none" else None, rows=3000)
    module.save(path)
    opened = opener(path)
    assert (opened.features, opened.pooling) == (module.features, pooling)
    for samples in (0, 1, 40, 2000, 40):
        ids, offsets = random_bags([3001] * 7, samples)
        assert torch.equal(opened(ids - 1, offsets), module(ids - 1, offsets))


def test_the_safetensors_package_reads_and_writes_the_format(path):
    module = mixed_module()
    module.save(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata[VERSION] == "1"
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(module.state_dict()))
    safetensors.torch.save_file(module.state_dict(), path, metadata)
    for opener in OPENERS:
        torch.testing.assert_close(opener(path).state_dict(), module.state_dict())


@each_opener
def test_a_file_far_larger_than_memory_opens(path, opener):
    write_sparse_file(path, rows=2**32)
    opened, last = opener(path), torch.tensor([2**32 - 1])
    if isinstance(opened, DiskEmbedding):
        opened = pickle.loads(pickle.dumps(opened))
    opened.update("a", last, torch.full((1, 124), 3.0))
    assert opened(torch.cat([last, last - 1]), torch.arange(3))[:, 0].tolist() == [3, 0]


@each_opener
def test_updates_reach_the_next_save_and_never_the_opened_file(path, opener):
    module = mixed_module()
    module.save(path)
    saved = path.read_bytes()
    os.link(path, path.with_name("opened"))
    opened, batch = opener(path), random_bags([50] * 7, 200)
    for _ in range(2):
        opened(*batch)
        for name, table in module.tables.items():
            update = (name, torch.randint(-1, 50, (30,)), torch.randn(30, table.width))
            assert opened.update(*update) == module.update(*update)
        for twin in (opened, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
            assert torch.equal(twin(*batch), module(*batch))
        torch.testing.assert_close(opened.state_dict(), module.state_dict())
        opened.save(path)
        assert torch.equal(opened(*batch), module(*batch))
        assert torch.equal(opener(path)(*batch), module(*batch))
    assert path.with_name("opened").read_bytes() == saved


@each_opener
def test_a_failed_save_loses_nothing(path, opener):
    mixed_module(rows=500).save(path)
    path.chmod(0o640)
    saved, opened = path.read_bytes(), opener(path)
    opened.update("int8", torch.tensor([0]), torch.ones(1, 32))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="cannot write it: File too large"):
            opened.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], saved)
    with pytest.raises(RuntimeError, match="not a regular file"):
        opened.save(path.parent)
    opened.save(path)
    assert path.stat().st_mode & 0o777 == 0o640
    assert OPENERS[0](path).tables["int8"].dequantize()[0].tolist() == [1] * 32


@each_opener
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: data[:100], "truncated: its header needs"),
        (lambda data: data[:-1], "truncated: 'a.weight' ends at byte"),
        (lambda data: b"PK\3\4" + data, "not a safetensors file"),
        (lambda data: struct.pack("<Q", 2**30) + data[8:], "past the limit"),
        (lambda data: safetensors.torch.save({"w": torch.ones(2)}), "not of opsmith's embeddings"),
        (lambda data: data.replace(b'"1"', b'"3"'), "format version 3.*upgrade opsmith"),
        (lambda data: data.replace(b'"1"', b'"x"'), "not a version"),
        (lambda data: data.replace(b"shape", b"sh\xffpe"), "header is damaged"),
        (lambda data: data.replace(b"U8", b"I8"), "must be a matrix of U8"),
        (lambda data: data.replace(b"[3, ", b"[4, "), "does not match its 384 bytes"),
        (lambda data: data.replace(b"[3, ", b"[-3,"), "is not a count"),
        (lambda data: data.replace(b"124", b"125"), "cannot hold 125 int8 values"),
        (lambda data: data.replace(b"int8", b"int9"), "table 'a'.*got 'int9'"),
        (lambda data: data.replace(b"false", b"true "), "no tensor 'a.remapping'"),
    ],
)
def test_a_bad_file_names_the_cause(path, opener, damage, message):
    write_sparse_file(path, rows=3)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RuntimeError, match=f"{path.name}: .*{message}"):
        opener(path)


@each_opener
def test_a_missing_file_or_a_folder(path, opener):
    with pytest.raises(RuntimeError, match="No such file"):
        opener(path)
    with pytest.raises(RuntimeError, match="not a regular file"):
        opener(path.parent)


@each_opener
def test_tables_without_rows(path, opener):
    tables = {
        "empty": QuantizedTable.from_float(torch.ones(0, 2), "int8"),
        "gone": QuantizedTable.from_float(torch.ones(4, 2), "int8", keep=0),
    }
    QuantizedTableBatchedEmbedding(tables).save(path)
    assert opener(path)(torch.tensor([-1, 3]), torch.arange(3)).tolist() == [[0] * 4]


def test_the_cache_keeps_hot_rows_through_a_scan(path):
    write_sparse_file(path, rows=10**6)
    tables = DiskEmbedding(path, cache_bytes=2**20)
    hot = torch.randperm(10**6)[:1000]

    def hits(ids):
        before = tables.statistics().hits
        tables(ids, torch.tensor([0, len(ids)]))
        return tables.statistics().hits - before

    assert (hits(hot), hits(hot)) == (0, 1000)
    assert tables.statistics().hit_rate == 0.5
    reads = tables.statistics().reads
    hits(torch.arange(100_000))
    assert tables.statistics().reads - reads < 300
    assert hits(hot) == 1000
    assert 0.99 * 2**20 < tables.statistics().cache_bytes <= 2**20


def test_a_disk_lookup_compiles_needs_no_cache_and_notices_truncation(path):
    module, batch = mixed_module(), random_bags([50] * 7, 9)
    module.save(path)
    tables = DiskEmbedding(path, cache_bytes=0)
    compiled = torch.compile(tables, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*batch), module(*batch))
    os.truncate(path, 2000)
    with pytest.raises(RuntimeError, match="truncated while open"):
        tables(*batch)
    with pytest.raises(RuntimeError, match="no longer the file"):
        copy.deepcopy(tables)


@each_opener
def test_closing_releases_the_file(path, opener):
    mixed_module().save(path)

    def held():
        links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
        with open("/proc/self/maps") as maps:
            return str(path) in links or str(path) in maps.read()

    opened = opener(path)
    assert held()
    del opened
    assert not held()
