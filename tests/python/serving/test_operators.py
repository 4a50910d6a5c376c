import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given

import opsmith  # noqa: F401
from support.bags import plain_lookup, random_bags
from support.quantized import TYPES, Packed, decode, fp8_values

ops = torch.ops.opsmith
lookup = ops.int_nbit_split_embedding_codegen_lookup_function
POOLINGS = ["sum", "mean", "none"]


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def test_the_known_answer_of_four_bit_quantization():
    row = torch.tensor([[-1, 0, 0.5, 2, 0.1, 0.3, 1.1, 1.9]])
    assert bytes(ops.float_or_half_to_fused_nbit_rowwise(row, 4)[0]).hex() == "50f876fb663200bc"
    assert bytes(ops.quantize_rows(row, "int4")[0]).hex() == "663200bc50f876fb"


@pytest.mark.parametrize(("exponent_bits", "bias"), [(4, 7), (5, 15), (1, 1), (6, 31), (2, 126)])
def test_fp8_decodes_every_code_and_encodes_to_the_nearest_even(exponent_bits, bias):
    row_type, values = f"fp8_e{exponent_bits}b{bias}", fp8_values(exponent_bits, bias)
    codes = torch.arange(256, dtype=torch.uint8)[None]
    assert torch.equal(ops.dequantize_rows(codes, row_type, 256)[0].double(), values)
    assert torch.equal(ops.quantize_rows(values[None].float(), row_type), codes)
    ties = ((values[:127] + values[1:128]) / 2).float()
    near = torch.stack([ties.nextafter(ties * 0), ties, ties.nextafter(ties * 4)])
    lower = torch.arange(127)
    expected = torch.stack([lower, lower + lower % 2, lower + 1])
    assert torch.equal(ops.quantize_rows(near, row_type).long(), expected)
    assert ops.quantize_rows(torch.tensor([[3e38, -3e38]]), row_type).tolist() == [[127, 255]]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -70000.0])
def test_values_that_a_row_cannot_hold_are_refused(value):
    values = torch.zeros(3, 20)
    values[2, 17] = value
    with pytest.raises(RuntimeError, match=r"values\[2, 17\] is .*, which int8 rows cannot hold"):
        ops.quantize_rows(values, "int8")


@given(
    st.lists(st.tuples(st.sampled_from(TYPES), st.integers(1, 140)), min_size=1, max_size=5),
    st.sampled_from(POOLINGS),
    st.sampled_from([1, 4, 16]),
    st.booleans(),
)
def test_mixed_lookups_with_pruned_ids_match_float64(tables, pooling, alignment, weighted):
    types, widths = map(list, zip(*tables, strict=True))
    packed = Packed(types, widths[:1] * len(types) if pooling == "none" else widths, 9, alignment)
    ids, offsets = random_bags([10] * len(types), 6)
    ids -= 1
    scales = torch.randn(len(ids)) if weighted and pooling != "none" else None
    values = [decode(*table) for table in zip(packed.tables, types, packed.widths, strict=True)]
    values = [torch.nn.functional.pad(table, (0, 0, 0, 1)) for table in values]
    out = lookup(*packed.lookup_arguments(ids.int(), offsets, POOLINGS.index(pooling), scales))
    expected = plain_lookup(values, ids, offsets, pooling, scales)
    torch.testing.assert_close(out.double(), expected, rtol=1e-6, atol=4e-6)


def test_raw_rows_are_copied_and_a_pruned_one_is_zero():
    packed = Packed(["int8"] * 2, [12] * 2, 5, alignment=32)
    out = lookup(*packed.lookup_arguments(ints(4, -1, 0), ints(0, 2, 3), 2, output=2))
    assert out.tolist() == [
        packed.tables[0][4, :16].tolist(),
        [0] * 16,
        packed.tables[1][0, :16].tolist(),
    ]


def test_pooled_int8_output_has_a_scale_and_bias_after_each_feature():
    packed = Packed(["int4", "float32"], [16, 8], 20)
    batch = random_bags([20, 20], 7)
    sums = lookup(*packed.lookup_arguments(*batch)).split([16, 8], 1)
    parts = lookup(*packed.lookup_arguments(*batch, output=2)).split([16, 8, 8, 8], 1)
    for expected, codes, trailer in zip(sums, parts[::2], parts[1::2], strict=True):
        scale, bias = trailer.contiguous().view(torch.float32).split(1, 1)
        assert torch.equal(bias, expected.amin(1, keepdim=True))
        assert ((codes * scale + bias - expected).abs() <= 0.501 * scale).all()


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (2, ints(0, dtype=torch.int32), r"weights_placements\[0\] is 0"),
        (3, ints(999), r"weights_offsets\[0\] is 999"),
        (4, ints(5, dtype=torch.uint8), r"weights_tys\[0\] is 5"),
        (6, 9, "total_D is 9"),
        (12, ints(5), r"id 5 at indices\[0\] .* outside the 5 rows"),
        (12, ints(-2), "id -2"),
        (13, ints(0, 2), "the last offset is 2"),
        (16, 6, "output_dtype must be"),
        (19, 0, "row_alignment must be positive"),
        (21, -1, r"FP8 requires fp8_exponent_bits > 0 \(got -1\)"),
        (21, 8, "fp8_exponent_bits must be from 1 to 7, got 8"),
    ],
)
def test_a_bad_lookup_names_the_cause(position, value, message):
    arguments = list(Packed(["fp8"], [8], 5).lookup_arguments(ints(4), ints(0, 1)))
    arguments[position] = value
    with pytest.raises(RuntimeError, match=message):
        lookup(*arguments)


def test_a_bad_update_changes_nothing():
    packed = Packed(["int8"], [4], 5)
    before = packed.buffer.clone()
    new, tables = torch.ones(16, dtype=torch.uint8), ints(0, 0, dtype=torch.int32)
    for rows, offsets, message in [
        ((0, 5), (0, 8), "outside the 5 rows"),
        ((0, 1), (0, 9), "is 9"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.emb_inplace_update(*packed.layout(), new, tables, ints(*rows), ints(*offsets))
    ops.emb_inplace_update(*packed.layout(), new, tables, ints(-1, -1), ints(0, 8))
    assert torch.equal(packed.buffer, before)


def test_a_full_hash_table_misses_after_one_lap_and_refuses_more():
    slots, starts = torch.full((3, 2), -1), ints(0, 3)
    ops.pruned_hashmap_insert(ints(7, 8), ints(0, 1), ints(0, 2), slots, starts)
    before = slots.clone()
    with pytest.raises(RuntimeError, match=r"the 3 slots of feature 0 are full at indices\[2\]"):
        ops.pruned_hashmap_insert(ints(7, 9, 10), ints(5, 2, 3), ints(0, 3), slots, starts)
    assert torch.equal(slots, before)
    ops.pruned_hashmap_insert(ints(9), ints(2), ints(0, 1), slots, starts)
    found = ops.pruned_hashmap_lookup(ints(9, 10, -1, 7), ints(0, 4), slots, starts)
    assert found.tolist() == [2, -1, -1, 0]


def test_array_lookups_check_their_ids_and_keep_pruned_ones():
    remapping = (ints(1, -1, 0), ints(0, 3))
    assert ops.pruned_array_lookup(ints(-1, 2, 1), ints(0, 3), *remapping).tolist() == [-1, 0, -1]
    with pytest.raises(RuntimeError, match=r"indices\[1\] is 3, outside the 3 ids of feature 0"):
        ops.pruned_array_lookup(ints(0, 3), ints(0, 2), *remapping)
    with pytest.raises(RuntimeError, match=r"update_row_indices\[0\] is 3"):
        ops.pruned_array_lookup_from_row_idx(ints(3), ints(0), *remapping)


def test_address_lookups():
    addresses = torch.full((9,), 9)
    ops.init_address_lookup(addresses, ints(0), ints())
    ops.init_address_lookup(addresses, ints(0, 5, 8), ints(3, 2))
    assert addresses.tolist() == [0, 1, 2, 0, 0, 0, 1, 0, 9]


@pytest.mark.parametrize("pooling", [0, 2])
@pytest.mark.parametrize("output", [0, 1, 2, 5])
def test_each_kind_of_lookup_passes_opcheck(pooling, output):
    packed, batch = Packed(["int8", "int8"], [8, 8], 5), (ints(4, -1, 0), ints(0, 2, 3))
    torch.library.opcheck(lookup, packed.lookup_arguments(*batch, pooling, output=output))
