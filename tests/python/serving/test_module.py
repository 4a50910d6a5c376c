import copy
import pickle

import pytest
import torch

import opsmith
from opsmith.nn import QuantizedTableBatchedEmbedding, TableBatchedEmbedding
from support.bags import plain_lookup, random_bags
from support.quantized import mixed_module, values_by_id


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_lookups_match_float64(pooling):
    module = mixed_module(pooling, width=11 if pooling == "none" else None)
    ids, offsets = random_bags([51] * 7, 300)
    ids -= 1
    values = [values_by_id(module.tables[name]) for name in module.features]
    expected = plain_lookup(values, ids, offsets, pooling)
    torch.testing.assert_close(module(ids, offsets), expected.float())
    for table in module.tables.values():
        assert torch.equal(table.dequantize(), values_by_id(table)[:-1].float())


@pytest.mark.parametrize(
    ("row_type", "error"), [("int8", 1 / 255), ("int4", 1 / 15), ("int2", 1 / 3)]
)
def test_a_value_is_within_half_a_step(row_type, error):
    trained = TableBatchedEmbedding({"a": (200, 37)}, init_range=1)
    table = QuantizedTableBatchedEmbedding.from_float(trained, row_type).tables["a"]
    assert (table.dequantize() - trained.weights["a"]).abs().max() <= error + 1e-3


def test_variable_batches_and_options_follow_the_trained_module():
    trained = TableBatchedEmbedding(
        {"a": (9, 4), "b": (9, 6)}, "mean", output_dtype=torch.half, bounds_check="ignore"
    )
    served = QuantizedTableBatchedEmbedding.from_float(trained, "float32")
    ids, offsets = random_bags([12, 12], [3, 5])
    batch = (ids, offsets, torch.rand(len(ids), requires_grad=True))
    out = served(*batch, batch_sizes=[3, 5])
    assert torch.equal(out, trained(*batch, batch_sizes=[3, 5]))
    with pytest.raises(RuntimeError, match="no gradient for per_sample_weights"):
        out.sum().backward()


def test_rows_are_quantized_with_their_pending_global_decay():
    optimizer = opsmith.optim.RowwiseAdagrad(
        0.5, weight_decay=0.5, weight_decay_mode="decoupled_global"
    )
    trained = TableBatchedEmbedding({"a": (3, 4)}, "none", optimizer)
    for row in (0, 1, 1, 1):
        trained(torch.tensor([row]), torch.tensor([0, 1])).sum().backward()
    batch = (torch.arange(3), torch.tensor([0, 3]))
    assert not torch.equal(trained(*batch), trained.weights["a"])
    served = QuantizedTableBatchedEmbedding.from_float(trained, "float32")
    assert torch.equal(served(*batch), trained(*batch))


def test_pruning_keeps_the_largest_rows_or_those_given():
    weights = {"a": torch.tensor([[1.0], [-4], [2], [3]]), "b": torch.ones(100, 1)}
    trained = TableBatchedEmbedding({**weights, "c": torch.ones(2, 1)})
    keep = {"a": 0.5, "b": 0.07, "c": torch.tensor([False, True])}
    tables = QuantizedTableBatchedEmbedding.from_float(trained, "float16", keep=keep).tables
    assert tables["a"].dequantize().flatten().tolist() == [0, -4, 0, 3]
    assert (len(tables["b"].weight), tables["c"].remapping.tolist()) == (7, [-1, 0])


def test_updates_skip_pruned_ids_and_the_last_wins():
    module = mixed_module()
    table = module.tables["float16"]
    kept, pruned = (table.remapping >= 0).nonzero()[0], (table.remapping < 0).nonzero()[0]
    expected = table.dequantize()
    values = torch.arange(3.0)[:, None].expand(3, table.width)
    assert module.update("float16", torch.cat([kept, pruned, kept]), values) == 2
    expected[kept] = 2
    assert torch.equal(table.dequantize(), expected)
    with pytest.raises(RuntimeError, match=r"ids\[1\] is 51, outside \[0, 51\)"):
        module.update("float16", torch.tensor([int(kept), 51]), values[:2])
    assert torch.equal(table.dequantize(), expected)


def test_copies_checkpoints_and_compiled_modules_give_the_same():
    module, other = mixed_module(), mixed_module()
    other.load_state_dict(module.state_dict())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    batch = random_bags([50] * 7, 9)
    for twin in (other, compiled, copy.deepcopy(module).half(), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(*batch), module(*batch))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"row_type": "int3"}, "table 'a': .*a row type must be .* got 'int3'"),
        ({"row_type": "fp8_e8b7"}, "fp8_exponent_bits must be from 1 to 7"),
        ({"row_type": {"b": "int8"}}, r"the tables are \['a'\], but row_type names \['b'\]"),
        ({"keep": 1.5}, "from 0 to 1, got 1.5"),
        ({"keep": torch.ones(3)}, "keep must be a boolean for each of the 3 rows"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        QuantizedTableBatchedEmbedding.from_float(TableBatchedEmbedding({"a": (3, 4)}), **arguments)


def test_a_bad_id_or_remapping_names_the_table():
    module = mixed_module()
    ids, offsets = torch.tensor([0, 54, 0, 0, 0, 0, 0]), torch.arange(8)
    with pytest.raises(RuntimeError, match=r"id 54 .* outside the 54 rows of table 'int4'"):
        module(ids, offsets)
    module.tables["int4"].remapping[0] = 33
    with pytest.raises(RuntimeError, match="remapping of table 'int4' sends id 0 to row 33"):
        module(ids * 0, offsets)


@pytest.mark.parametrize("pooling", ["sum", "none", "mean"])
def test_padding_is_served_as_it_was_trained_or_refused(pooling):
    trained = TableBatchedEmbedding({"a": torch.randn(3, 4)}, pooling, padding_idx=1)
    batch = torch.tensor([1, 0, 1, 2]), torch.tensor([0, 3, 4])
    if pooling == "mean":
        with pytest.raises(ValueError, match=r"table 'a'.* cannot leave out padding_idx"):
            QuantizedTableBatchedEmbedding.from_float(trained)
    else:
        served = QuantizedTableBatchedEmbedding.from_float(trained, "float32")
        assert torch.equal(served(*batch), trained(*batch))
