"""How a lookup divides its work: tiles, shares of short bags, crews for long ones, and slices."""

import pytest
import torch
from torch.nn import functional

import opsmith
from opsmith.nn import QuantizedTable, QuantizedTableBatchedEmbedding
from support import gpu
from support.bags import offsets_of

ROW_TYPES = ["float32", "float16", "int8", "int4", "int2", "fp8"]


def module_of(row_type, widths, pooling="sum", **options):
    tables = {
        str(t): QuantizedTable.from_float(torch.randn(40, width), row_type)
        for t, width in enumerate(widths)
    }
    return QuantizedTableBatchedEmbedding(tables, pooling, **options)


def look_up(module, *batch):
    return gpu.on_gpu(lambda m, *b: m(*b), module, *batch)


@pytest.mark.parametrize("row_type", ROW_TYPES)
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("longest", [2, 12, 400])
def test_bags_of_any_length_in_rows_of_any_width_match_float64(row_type, pooling, longest):
    widths, samples = (16, 64, 48, 128, 528, 8), 600 if longest == 2 else 21
    module = module_of(row_type, widths, pooling)
    lengths = (torch.rand(len(widths), samples) ** 2 * (longest + 1)).long()
    ids = torch.randint(40, (int(lengths.sum()),))
    weights = torch.randn(len(ids))
    parts = (each.split(lengths.sum(1).tolist()) for each in (ids, weights.double()))
    expected = []
    for table, own, own_ids, scales in zip(module.tables.values(), lengths, *parts, strict=True):
        rows, starts = table.dequantize().double(), offsets_of(own)[:-1]
        sums = functional.embedding_bag(own_ids, rows, starts, None, 2, False, "sum", False, scales)
        expected.append(sums / own.clamp(min=1)[:, None] if pooling == "mean" else sums)
    out = look_up(module, ids.int(), offsets_of(lengths.flatten()).int(), weights)
    torch.testing.assert_close(out.double(), torch.cat(expected, 1), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("row_type", ["float32", "int8"])
def test_a_bags_bits_do_not_depend_on_the_rest_of_its_batch(row_type):
    module = module_of(row_type, [32])
    lengths = torch.tensor([1] * 300 + [5, 96, 97, 700, 0, 30])
    ids, offsets = torch.randint(40, (int(lengths.sum()),)), offsets_of(lengths)
    together = look_up(module, ids, offsets)
    for bag in range(299, len(lengths)):
        own = ids[offsets[bag] : offsets[bag + 1]].clone()
        assert torch.equal(look_up(module, own, torch.tensor([0, len(own)]))[0], together[bag])


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_more_features_than_one_launch_carries(pooling):
    module = module_of("int8", [8] * 70, pooling)
    offsets = offsets_of(torch.randint(4, (70 * 5,)))
    ids = torch.randint(40, (int(offsets[-1]),))
    torch.testing.assert_close(look_up(module, ids, offsets), module(ids, offsets))


@pytest.mark.parametrize("length", [3, 200])
def test_one_bad_id_is_counted_once_however_wide_its_row(length, capfd):
    module = module_of("float32", [520], bounds_check="warning")
    ids = torch.arange(length) % 40
    ids[2] = 40
    look_up(module, ids, torch.tensor([0, length]))
    assert "Violations repaired in this call: 1." in capfd.readouterr().err


@pytest.mark.parametrize("period", [1, 8, 64])
def test_offsets_that_go_up_and_down_read_no_id_twice(period):
    module = gpu.placed(module_of("float32", [128]))
    offsets = torch.arange(1025) // period % 2 * 1000
    offsets[-1] = 1000
    batch = gpu.placed([torch.zeros(1000, dtype=torch.int64), offsets])
    outputs = []
    with pytest.raises(RuntimeError, match="offsets must ascend"):  # noqa: SIM117
        with gpu.running(), opsmith.gpu.deferred_checks():
            outputs.append(module(*batch))
    assert outputs[0].isfinite().all()
    assert outputs[0].any(1).sum() <= 1
