"""`from_float` of raw ids and of TorchRec's collections."""

import copy
import functools

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import opsmith
from opsmith.nn import DiskEmbedding, QuantizedTable, QuantizedTableBatchedEmbedding
from support.recommenders import (
    Ranker,
    assert_agree,
    fixed_tables,
    raw_tables,
    request,
    spread,
    train,
)

from_float = QuantizedTableBatchedEmbedding.from_float


def raw_bags(*sizes):
    return request(*sizes, raw=True, ids_below=80)[1:]


def trained(pooling="sum"):
    return train(Ranker(raw_tables(pooling)), 5, raw=True).tables


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_raw_ids_go_into_the_file(pooling, tmp_path):
    tables = trained(pooling)
    served = from_float(tables, "float32")
    served.save(path := tmp_path / "tables")
    for each in (served, QuantizedTableBatchedEmbedding.open(path), DiskEmbedding(path, 1024)):
        assert_agree(each, tables, raw_bags)
    assert_agree(opsmith.compile(served, raw_bags()), tables, raw_bags)
    assert (
        served.tables["item"].ids.sort().values.equal(tables.state_dict()["item.ids"].sort().values)
    )


def test_only_a_file_with_raw_ids_has_the_later_version(tmp_path):
    for tables, version in ((fixed_tables(), "1"), (trained(), "2")):
        from_float(tables).save(tmp_path / version)
        with safetensors.safe_open(tmp_path / version, "pt") as file:
            assert file.metadata()["opsmith.embeddings.version"] == version


@given(st.lists(st.integers(-(2**63), 2**63 - 1), unique=True, max_size=60), st.integers(0, 60))
def test_any_int64_finds_its_own_row_or_none(ids, held):
    ids = tensor([*ids, *({0, -1, -(2**63)} - set(ids))])
    rows = torch.arange(1.0, len(ids[:held]) + 1)[:, None].view(torch.uint8)
    table = QuantizedTable(rows, 1, "float32", QuantizedTable.hash_ids(ids[:held]))
    found = QuantizedTableBatchedEmbedding({"a": table})(ids, torch.arange(len(ids) + 1))
    assert found[:, 0].tolist() == [n + 1 if n < held else 0 for n in range(len(ids))]


@pytest.mark.parametrize("step", [1, 1 << 20, 1 << 44])
def test_patterned_ids_are_hashed_in_the_same_room(step):
    assert QuantizedTable.hash_ids(torch.arange(100_000) * step).nbytes < 24 * 100_000


def test_a_repeated_id_is_refused():
    with pytest.raises(RuntimeError, match="7"):
        QuantizedTable.hash_ids(tensor([7, 3, 7]))


def test_raw_tables_are_updated_saved_and_loaded(tmp_path):
    served = from_float(trained(), "float16")
    served.save(tmp_path / "tables")
    known = served.tables["user"].ids[:1]
    for each in (copy.deepcopy(served), DiskEmbedding(tmp_path / "tables", 1024)):
        assert each.update("user", torch.cat([known, spread(tensor([999]))]), torch.ones(2, 8)) == 1
        served.load_state_dict(each.state_dict())
        assert served(known, tensor([0, 1, 1, 1]))[0, :8].tolist() == [1] * 8


def test_a_fraction_of_raw_ids_is_kept():
    tables = trained()
    state = tables.state_dict()
    kept = from_float(tables, keep=0.5).tables["item"].ids
    largest = state["item.ids"][state["item.weight"].norm(dim=1).topk(len(kept)).indices]
    assert abs(len(kept) - len(state["item.ids"]) / 2) <= 1
    assert set(kept.tolist()) == set(largest.tolist())


@pytest.mark.parametrize("kind", ["plain", "fused", "opsmith", "quantized"])
def test_torchrec_collections(kind):
    pytest.importorskip("torchrec")
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    from support import torchrec_models as models

    collection = {
        "plain": models.bags,
        "fused": lambda: FusedEmbeddingBagCollection(
            models.bag_configs(), torch.optim.SGD, {"lr": 1}
        ),
        "opsmith": lambda: opsmith.torchrec.fuse(models.bags(), opsmith.optim.SGD()),
        "quantized": lambda: models.quantized(models.Pooled(models.bags())).sparse,
    }[kind]()
    served = from_float(collection, None if kind == "quantized" else "float32")
    _, features = functools.partial(models.request, keys=list("abcd"))(9)
    assert list(served.features) == ["t0", "t0", "t1", "t2"]
    assert_close(served(features.values(), features.offsets()), collection(features).values())
    if kind == "quantized":
        with pytest.raises(ValueError, match="int8 already"):
            from_float(collection, "int4")


def test_another_module_is_refused():
    with pytest.raises(TypeError, match="got Linear"):
        from_float(torch.nn.Linear(2, 2))
