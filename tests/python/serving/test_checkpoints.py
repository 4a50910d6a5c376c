"""A table's bytes are read as they were meant, or refused, wherever a checkpoint takes them."""

import copy
import itertools
import threading

import pytest
import safetensors
import safetensors.torch
import torch
from torch.testing import assert_close

from opsmith.nn import DiskEmbedding, QuantizedTable
from opsmith.nn import QuantizedTableBatchedEmbedding as Served
from support.bags import random_bags
from support.quantized import decode, mixed_module

ROWS = 6
EVERY_ROW = (torch.arange(ROWS), torch.tensor([0, ROWS]))
each_way_of_loading = pytest.mark.parametrize(
    "how", [{}, {"strict": False}, {"assign": True}], ids=str
)


def one_table(row_type, width=8, scale=1.0, keep=None):
    weight = scale * torch.randn(ROWS, width)
    return Served({"t": QuantizedTable.from_float(weight, row_type, keep)}, "none")


def without_formats(module):
    return {key: t for key, t in module.state_dict().items() if not key.endswith(".format")}


def assert_refused(module, state, message, **how):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, **how)
    assert_close(module.state_dict(), before, rtol=0, atol=0)


@each_way_of_loading
def test_rows_of_equal_size_and_another_meaning_are_refused(how):
    # Each of these has rows of eight bytes.
    types = {"float32": 2, "float16": 4, "int8": 4, "int2": 16, "fp8_e4b9": 8, "fp8_e4b7": 8}
    kinds = [*types.items(), ("int4", 8), ("int4", 7), ("fp8_e5b7", 8)]
    for ours, theirs in itertools.permutations(kinds, 2):
        state = safetensors.torch.load(safetensors.torch.save(one_table(*theirs).state_dict()))
        message = f"'t': its rows are {ours[1]} {ours[0]} .* are {theirs[1]} {theirs[0]} "
        assert_refused(one_table(*ours), state, message, **how)
    assert_refused(one_table("fp8"), one_table("fp8_e5b7").state_dict(), "8 fp8_e5b7", **how)
    assert_refused(one_table("fp8"), {"t.weight": torch.ones(ROWS, 8)}, "is torch.float32", **how)


@each_way_of_loading
def test_one_bad_table_keeps_all_from_loading(how):
    module, state = mixed_module(), mixed_module().state_dict()
    bad = {
        "only part of it": {k: t for k, t in state.items() if k != "int4.remapping"},
        "not pruned": {**state, "int2.remapping": torch.arange(55)},
        "size mismatch": {**state, "int2.weight": state["int2.weight"][1:]},
        "upgrade opsmith": {**state, "int2.format": torch.tensor([2, 50, 2, 0, 0])},
        "not the format": {**state, "int2.format": torch.tensor([1, 50, 3, 0, 0])},
    }
    for message, damaged in bad.items():
        assert_refused(module, damaged, message, **how)


@pytest.mark.parametrize("on_disk", [False, True])
def test_missing_and_unexpected_keys_are_reported(tmp_path, on_disk):
    (module := mixed_module()).save(tmp_path / "tables")
    model = torch.nn.Sequential(DiskEmbedding(tmp_path / "tables", 0) if on_disk else module)
    state = {k: t for k, t in model.state_dict().items() if not k.startswith("0.int4.")}
    keys = model.load_state_dict({**state, "0.int8.bias": torch.ones(1)}, strict=False)
    assert tuple(keys) == (["0.int4.weight", "0.int4.remapping"], ["0.int8.bias"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp8_keeps_the_precision_of_weights_of_any_size(dtype):
    for exponent in range(-4 if dtype == torch.float16 else -32, 5, 4):
        weight = (10.0**exponent * (2 * torch.rand(200, 16) - 1)).to(dtype)
        weight[::2] /= 300
        table = QuantizedTable.from_float(weight, "fp8")
        error = decode(table.weight, table.row_type, 16) - weight.double()
        assert (error.norm(dim=1) <= 0.07 * weight.double().norm(dim=1)).all(), exponent
        assert_close(table.dequantize().double(), error + weight.double(), rtol=1e-6, atol=0)


def test_what_decides_the_range_of_fp8():
    def type_of(values, *arguments):
        return QuantizedTable.from_float(torch.tensor(values)[:, None], *arguments).row_type

    assert type_of([0.0], "fp8") == type_of([0.5, 0, -100], "fp8") == "fp8_e4b7"
    assert type_of([1e-6, 1e9], "fp8", torch.tensor([True, False])) == "fp8_e4b24"
    assert type_of([1e-6, 1e9], "fp8_e4b7") == "fp8_e4b7"
    with pytest.raises(RuntimeError, match=r"reach 40000.* more exponent bits"):
        type_of([1.0, -4e4], "fp8")
    assert type_of([1e-9, 1e-9, 0, 0, 1, 1], "fp8") == "fp8_e4b14"
    with pytest.raises(RuntimeError, match=r"2 of 3 rows into zeros.* ask for fp8_e4b4"):
        type_of([1e-3, 1e-3, 0, 1e3], "fp8")
    with pytest.raises(RuntimeError, match=r"values\[1, 0\] is nan"):
        type_of([1.0, float("nan")], "fp8")


def test_an_update_is_clipped_only_to_a_range_that_was_named(tmp_path):
    weight, row = torch.full((ROWS, 2), 2.0**-12), torch.tensor([1])
    chosen = QuantizedTable.from_float(weight, "fp8")
    named = QuantizedTable.from_float(weight, chosen.row_type)
    (module := Served({"chosen": chosen, "named": named})).save(path := tmp_path / "tables")
    largest = decode(torch.tensor([[0x7F]]), chosen.row_type, 1).item()
    for each in (module, Served.open(path), DiskEmbedding(path, 0)):
        each.update("chosen", row, torch.full((1, 2), -1.03 * largest))
        each.update("named", row, torch.full((1, 2), 9 * largest))
        with pytest.raises(RuntimeError, match=f"range, {chosen.row_type}, ends below"):
            each.update("chosen", row, torch.full((1, 2), 1.04 * largest))
        assert each(row.repeat(2), torch.arange(3)).tolist() == [[-largest] * 2 + [largest] * 2]


@each_way_of_loading
def test_plain_fp8_takes_the_range_of_what_it_loads(tmp_path, how):
    small, unrecorded = one_table("fp8", scale=1e-5), one_table("fp8_e4b7")
    small.save(path := tmp_path / "small")
    one_table("fp8", scale=1e-3).save(tmp_path / "other")
    blank = QuantizedTable(torch.zeros(ROWS, 8, dtype=torch.uint8), 8, "fp8")
    targets = [one_table("fp8"), Served({"t": blank}, "none"), Served.open(tmp_path / "other")]
    sources = [
        (small, small.state_dict()),
        (unrecorded, without_formats(unrecorded)),
        (small, safetensors.torch.load_file(path)),
    ]
    for target, (source, state) in itertools.product(targets, sources):
        target.load_state_dict(copy.deepcopy(state), **how)
        assert torch.equal(target(*EVERY_ROW), source(*EVERY_ROW))
        assert target.tables["t"].format.tolist() == source.tables["t"].format.tolist()

    named, other = one_table("fp8_e4b12"), one_table("fp8_e4b12")
    named.load_state_dict(without_formats(other), **how)
    assert torch.equal(named(*EVERY_ROW), other(*EVERY_ROW))


def test_the_range_goes_wherever_the_buffers_go():
    source, target = one_table("fp8", scale=1e-5), one_table("fp8")
    expected = source(*EVERY_ROW)
    assert torch.equal(torch.func.functional_call(target, source.state_dict(), EVERY_ROW), expected)

    exported = torch.export.export(target, EVERY_ROW).module()
    exported.load_state_dict(source.state_dict())
    assert torch.equal(exported(*EVERY_ROW), expected)

    for assign in (False, True):
        built = one_table("fp8").to("meta")
        assert built(*(t.to("meta") for t in EVERY_ROW)).shape == expected.shape
        built = built if assign else built.to_empty(device="cpu")
        built.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(built(*EVERY_ROW), expected)


def test_a_file_whose_metadata_contradicts_its_tensors_is_refused(tmp_path):
    one_table("fp8").save(path := tmp_path / "tables")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(one_table("fp8", scale=1e-5).state_dict(), path, metadata)
    with pytest.raises(RuntimeError, match=r"rows of 8 fp8_e4b7 values, but 't.format' is"):
        Served.open(path)


def test_traced_tables_are_saved_whole(tmp_path):
    module, batch = mixed_module(), random_bags([50] * 7, 5)
    torch.jit.save(torch.jit.trace(module, random_bags([50] * 7, 2)), tmp_path / "traced")
    assert torch.equal(torch.jit.load(tmp_path / "traced")(*batch), module(*batch))


@pytest.mark.parametrize("row_type", ["float32", "fp8"])
@pytest.mark.parametrize("pruned", [False, True])
def test_lookups_during_a_load_see_whole_rows(row_type, pruned):
    count, batch = 2000, (torch.arange(2000), torch.tensor([0, 2000]))
    versions = []
    for version in (1, 2):
        weight = 1e-3**version * (1 + torch.rand(count, 64))
        keep = torch.arange(count) % 2 == version % 2 if pruned else None
        versions.append(Served({"t": QuantizedTable.from_float(weight, row_type, keep)}, "none"))
    module, expected = copy.deepcopy(versions[0]), [each(*batch) for each in versions]

    def load():
        for each in versions * 60:
            module.load_state_dict(each.state_dict())

    (loader := threading.Thread(target=load)).start()
    while loader.is_alive():
        rows = module(*batch)
        assert ((rows == expected[0]).all(1) | (rows == expected[1]).all(1)).all()
    assert torch.equal(module(*batch), expected[1])


def test_new_rows_may_be_the_tables_own():
    memory = torch.arange(8 * (ROWS + 1), dtype=torch.uint8).view(-1, 8)
    module, old = Served({"t": QuantizedTable(memory[1:], 8, "fp8")}), memory.clone()
    module.update("t", torch.arange(ROWS).flip(0), memory[1:])
    assert torch.equal(memory[1:], old[1:].flip(0))
    expected = memory[:-1].clone()
    module.load_state_dict({"t.weight": memory[:-1]})
    assert torch.equal(memory[1:], expected)


@pytest.mark.parametrize(
    "replace", [setattr, Served.add_module, lambda module, *new: module.tables.update([new])]
)
def test_a_table_can_be_replaced_by_one_of_another_type(replace):
    module, other = one_table("int4"), one_table("fp8", scale=1e-4)
    replace(module, "t", other.tables["t"])
    assert torch.equal(module(*EVERY_ROW), other(*EVERY_ROW))
    with pytest.raises(TypeError, match="must be a QuantizedTable"):
        replace(module, "t", torch.nn.Embedding(2, 2))


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_integer_rows_of_tiny_weights_keep_their_range(bits):
    weight = 10 ** torch.linspace(-8, -4, 300)[:, None] * (2 * torch.rand(300, 16) - 1)
    table = QuantizedTable.from_float(weight, f"int{bits}")
    error = (decode(table.weight, table.row_type, 16) - weight.double()).abs().amax(1)
    step = (weight.amax(1) - weight.amin(1)).double() / (2**bits - 1)
    assert (error <= 0.51 * step + 2.0**-24).all()
