"""Models on opsmith's own modules of tables, as programs."""

import functools
import time

import pytest
import torch
from torch import nn, tensor

import opsmith
from opsmith.nn import DiskEmbedding, QuantizedTableBatchedEmbedding
from support.programs import Function
from support.recommenders import (
    PLACES,
    Ranker,
    assert_agree,
    fixed_tables,
    raw_tables,
    request,
    rounded,
    train,
)

raw_request = functools.partial(request, raw=True, ids_below=80)


def compiled(model, arguments=None, **options):
    program = opsmith.compile(model.eval(), arguments or request(), **options)
    assert program.fallbacks == []
    return program


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "mean", "padding_idx": {"item": 3}},
        {"dtype": torch.float16, "output_dtype": torch.float32},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_trained_tables(options):
    model = train(Ranker(fixed_tables(**options)))
    assert_agree(compiled(model), model)


@pytest.mark.parametrize("row_type", ["int8", "int4", "int2", "float16", "fp8_e4b7"])
def test_each_row_type_and_per_sample_weights(row_type):
    def weighted(*sizes):
        arguments = request(*sizes)
        return *arguments, torch.randn(len(arguments[1]))

    model = Ranker(fixed_tables())
    program = compiled(model, weighted(), tables=row_type)
    for weight in model.tables.weights.values():
        weight.data.copy_(rounded(weight, row_type))
    assert_agree(program, model, weighted)


def test_rows_have_the_decay_that_a_lookup_would_give_them():
    optimizer = opsmith.optim.RowwiseAdagrad(
        0.1, weight_decay=0.5, weight_decay_mode="decoupled_global"
    )
    model = train(Ranker(fixed_tables(optimizer=optimizer)), 9, samples=1)
    assert_agree(compiled(model), model)


def test_tables_without_pooling():
    tables = opsmith.nn.TableBatchedEmbedding({"a": (50, 8), "b": (60, 8), "c": (70, 8)}, "none")
    assert_agree(compiled(tables, request()[1:]), tables, lambda *sizes: request(*sizes)[1:])


@pytest.mark.parametrize("on_disk", [False, True])
def test_quantized_and_pruned_tables_keep_their_rows(on_disk, tmp_path):
    types = {"user": "fp8", "item": "int4"}
    tables = QuantizedTableBatchedEmbedding.from_float(
        fixed_tables("mean"), types, keep={"item": 0.5}
    )
    if on_disk:
        tables.save(tmp_path / "tables")
        tables = DiskEmbedding(tmp_path / "tables", 1024)
        tables.update("user", torch.arange(20), torch.ones(20, 8))

    def with_pruned_ids(*sizes):
        dense, ids, offsets = request(*sizes)
        return dense, ids - 1, offsets

    model = Ranker(tables)
    assert_agree(compiled(model, tables="int8"), model, with_pruned_ids)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_raw_ids_in_every_place(pooling, tmp_path):
    model = train(Ranker(raw_tables(pooling)), 5, raw=True)
    program = compiled(model, raw_request())
    assert_agree(program, model, raw_request)
    program.save(tmp_path / "model")
    for place in PLACES:
        assert_agree(opsmith.load(tmp_path / "model", tables=place), model, raw_request)


def test_raw_tables_that_have_no_rows_yet(tmp_path):
    model = Ranker(raw_tables())
    compiled(model, raw_request(), tables="int8").save(tmp_path / "model")
    for place in PLACES:
        assert_agree(opsmith.load(tmp_path / "model", tables=place), model, raw_request)


def test_bad_ids_are_refused_or_repaired_as_by_the_module():
    bad = torch.zeros(1, 3), tensor([1, 300, 2]), tensor([0, 1, 2, 3])
    with pytest.raises(RuntimeError, match=r"300.*item|item.*300"):
        compiled(Ranker(fixed_tables()))(*bad)
    model = Ranker(fixed_tables(bounds_check="ignore"))
    torch.testing.assert_close(compiled(model)(*bad), model(*bad))


@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [0, 1, 2, 4], [-1, 1, 2, 3], [0, 1, 3]])
def test_bad_offsets_are_refused(offsets):
    program = compiled(Ranker(fixed_tables()))
    with pytest.raises((RuntimeError, ValueError), match="offsets"):
        program(torch.zeros(1, 3), tensor([1, 3, 2]), tensor(offsets))


def test_pytorchs_bags_become_tables_when_they_are_asked_to():
    bag = nn.EmbeddingBag(50, 8, mode="mean", padding_idx=2)
    model = Function(bag)

    def bags(*sizes):
        _, ids, offsets = request(*sizes)
        return ids, offsets[:-1]

    program = compiled(model, bags(), tables="int8")
    assert program.tables == {"function": "int8"}
    bag.weight.data = rounded(bag.weight, "int8")
    assert_agree(program, model, bags)


@pytest.mark.parametrize(
    ("tables", "message"),
    [("int3", "int3"), ({"users": "int8"}, r"\['users'\], but the model's tables are \['user'")],
)
def test_wrong_formats_are_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        opsmith.compile(Ranker(fixed_tables()), request(), tables=tables)


def test_a_dynamic_size_that_the_model_fixes_is_refused():
    model = Ranker(fixed_tables())
    model.register_forward_hook(lambda _, __, scores: scores / int(scores.size(0)))
    with pytest.raises(ValueError, match="fixes axis 0 of dense at 4, which is to be dynamic"):
        opsmith.compile(model, request(), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * 3)


def test_a_row_that_cannot_be_encoded_is_refused_with_its_table():
    model = Ranker(fixed_tables())
    model.tables.weights["item"].data[7, 1] = torch.nan
    with pytest.raises((RuntimeError, ValueError), match="item"):
        opsmith.compile(model, request(), tables="int8")


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * 4096


@pytest.mark.parametrize("place", ["mapped", "disk"])
def test_opening_reads_none_of_the_tables(place, tmp_path):
    tables = opsmith.nn.TableBatchedEmbedding({"a": (500_000, 32)})
    opsmith.Publisher(tables, (tensor([1, 2]), tensor([0, 1, 2]))).save(tmp_path / "model")
    before = bytes_read(), resident_bytes()
    program = opsmith.load(tmp_path / "model", tables=place, cache_bytes=1 << 20)
    assert bytes_read() - before[0] < 1 << 20
    assert resident_bytes() - before[1] < 16 << 20
    assert torch.equal(program(tensor([499_999]), tensor([0, 1]))[0], tables.weights["a"][-1])


@pytest.mark.parametrize("place", ["mapped", "disk"])
def test_a_file_that_is_written_into_is_noticed(place, tmp_path):
    compiled(Ranker(fixed_tables())).save(path := tmp_path / "model")
    program = opsmith.load(path, tables=place, cache_bytes=0)
    time.sleep(0.02)  # The time of modification moves in steps.
    path.write_bytes(path.read_bytes())
    with pytest.raises(RuntimeError, match=r"changed|written"):
        program(*request(4, 9))


def test_an_edited_row_is_refused_in_memory(tmp_path):
    model = Ranker(fixed_tables())
    compiled(model).save(path := tmp_path / "model")
    row = model.tables.weights["item"][5].detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(row, row[::-1]))
    with pytest.raises(RuntimeError, match="changed or damaged"):
        opsmith.load(path)


def test_an_unknown_place_is_refused(tmp_path):
    compiled(Ranker(fixed_tables())).save(tmp_path / "model")
    with pytest.raises((RuntimeError, ValueError), match="mapped"):
        opsmith.load(tmp_path / "model", tables="mmap")
