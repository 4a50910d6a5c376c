"""Unusual calls that stock FBGEMM answers, and the words and types of what it refuses."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from support.plugin import plugged_in
from support.quantized import Packed

pytest.importorskip("fbgemm_gpu")


def int32(*values):
    return tensor(values, dtype=torch.int32)


def lookup(pooling, type_name="int8"):
    names = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default._schema
    packed = Packed([type_name] * 2, [8, 8], 5)
    scales = torch.arange(4.0) if pooling == 0 else None
    values = packed.lookup_arguments(int32(4, 0, 2, 2), int32(0, 3, 4), pooling, scales)
    return dict(zip((argument.name for argument in names.arguments), values, strict=False))


IDS, OFFSETS, WEIGHTS = tensor([2, 0, 1, 2]), tensor([0, 3, 4]), tensor([0.5, 1, 2, 4])
SEGMENTS = {"permute": int32(1, 1, 0), "values": IDS, "weights": WEIGHTS}
BUCKETS = {
    "lengths": tensor([2, 1, 0, 3]),
    "indices": tensor([11, 3, -7, 2**62, 5, 0]),
    "bucketize_pos": True,
    "sequence": True,
    "block_sizes": tensor([2, 3]),
    "my_size": 3,
    "weights": torch.arange(6.0),
}
PER_FEATURE = {
    "total_num_blocks": tensor([6, 3]),
    "keep_orig_idx_per_feature": tensor([True, False]),
    "batch_size_per_feature": tensor([1, 3]),
}
# For each short name, an operator and a plain call of it.
PLAIN = {
    "sums": ("segment_sum_csr", {"batch_size": 1, "csr_seg": OFFSETS, "values": WEIGHTS}),
    "inverse": ("invert_permute", {"permute": int32(2, 0, 3, 1)}),
    "expand": (
        "expand_into_jagged_permute",
        {
            "permute": tensor([1, 0]),
            "input_offset": OFFSETS,
            "output_offset": tensor([0, 1, 4]),
            "output_size": 4,
        },
    ),
    "1D": ("permute_1D_sparse_data", {**SEGMENTS, "lengths": tensor([1, 3])}),
    "2D": ("permute_2D_sparse_data", {**SEGMENTS, "lengths": tensor([[1, 0], [1, 2]])}),
    "input1D": (
        "permute_2D_sparse_data_input1D",
        {**SEGMENTS, "lengths": tensor([1, 0, 1, 2]), "stride": 2},
    ),
    "blocks": (
        "permute_pooled_embs",
        {
            "pooled_embs": WEIGHTS[None],
            "offset_dim_list": OFFSETS,
            "permute_list": tensor([1, 0]),
            "inv_offset_dim_list": tensor([0, 1, 4]),
            "inv_permute_list": tensor([1, 0]),
        },
    ),
    "buckets": ("block_bucketize_sparse_features", BUCKETS),
    "buckets by feature": (
        "block_bucketize_sparse_features_inference",
        {**BUCKETS, **PER_FEATURE, "return_bucket_mapping": True},
    ),
    "pad": (
        "jagged_to_padded_dense",
        {"values": WEIGHTS.half(), "offsets": [OFFSETS], "max_lengths": [2]},
    ),
    "unpad": ("dense_to_jagged", {"dense": torch.ones(2, 3, 1), "x_offsets": [OFFSETS]}),
    "select": ("group_index_select_dim0", {"input_group": [WEIGHTS], "indices_group": [IDS]}),
    "unique": (
        "get_unique_indices",
        {"linear_indices": IDS, "max_indices": 3, "compute_count": True},
    ),
    "quantize": (
        "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
        {"input": torch.eye(8), "bit_rate": 4},
    ),
    "dequantize": ("FusedNBitRowwiseQuantizedSBHalfToFloat", {"bit_rate": 2}),
    "pooled": ("int_nbit_split_embedding_codegen_lookup_function", lookup(0)),
    "unpooled": ("int_nbit_split_embedding_codegen_lookup_function", lookup(2)),
    "fp8": ("int_nbit_split_embedding_codegen_lookup_function", lookup(2, "fp8")),
    "pruned": (
        "pruned_array_lookup",
        {
            "indices": IDS,
            "offsets": OFFSETS,
            "index_remappings": tensor([1, -1, 0, 2, 1, 0]),
            "index_remappings_offsets": tensor([0, 3, 6]),
        },
    ),
    "bounds": (
        "bounds_check_indices",
        {
            "rows_per_table": tensor([3, 2]),
            "indices": IDS,
            "offsets": OFFSETS,
            "bounds_check_mode": 2,
            "warning": tensor([0]),
        },
    ),
}


def call(name, changes):
    """The result, and the arguments as the call leaves them."""
    operator, arguments = PLAIN[name]
    arguments = tree_map_only(torch.Tensor, torch.clone, {**arguments, **changes})
    return getattr(torch.ops.fbgemm, operator)(**arguments), arguments


def each(change, lists):
    return [
        (name, {argument: change(PLAIN[name][1][argument])})
        for name, arguments in lists.items()
        for argument in arguments
    ]


TABLES = ("weights_placements", "weights_offsets", "weights_tys")
AS_A_ROW = {
    "sums": ["csr_seg"],
    "inverse": ["permute"],
    "expand": ["permute", "input_offset", "output_offset"],
    "1D": SEGMENTS,
    "2D": SEGMENTS,
    "input1D": [*SEGMENTS, "lengths"],
    "blocks": ["permute_list"],
    "buckets by feature": ["indices", "block_sizes", "weights", *PER_FEATURE],
    "pooled": [*TABLES, "D_offsets", "indices", "indice_weights"],
    "pruned": ["indices", "index_remappings"],
    "bounds": ["warning"],
}
AS_A_COLUMN = {"blocks": ["offset_dim_list"], "pooled": ["offsets"], "pruned": ["offsets"]}
WITH_A_SURPLUS = {
    "1D": ["values", "weights"],
    "2D": ["values", "weights"],
    "buckets by feature": PER_FEATURE,
    "pooled": [*TABLES, "indices", "indice_weights"],
    "unpooled": ["indices"],
    "bounds": ["warning"],
}
ACCEPTED = [
    *each(lambda t: t[None], AS_A_ROW),
    *each(lambda t: t[:, None], AS_A_COLUMN),
    *each(lambda t: torch.cat([t, t[:1]]), WITH_A_SURPLUS),
    *each(torch.Tensor.float, {"pooled": ["offsets"], "bounds": ["offsets"]}),
    ("buckets", {"block_sizes": tensor([2**63 - 1, 0]), "my_size": 1}),
    ("buckets", {"block_bucketize_pos": [tensor([[0, 4, 6, 9]])] * 3, "indices": torch.arange(6)}),
    # The block sizes of a space of 2^63 - 1 ids, as TorchRec casts them for int32 ids.
    *(
        (
            "buckets",
            {
                "indices": int32(11, 3, -7, 2**31 - 1, 5, 0),
                "block_sizes": tensor([-((1 - 2**63) // ranks)] * 2).int(),
                "my_size": ranks,
            },
        )
        for ranks in (1, 3)
    ),
    ("pad", {"padding_value": -1e9}),
    ("pad", {"values": IDS, "padding_value": -torch.inf}),
    ("select", {"indices_group": [tensor(2)]}),
    *(("quantize", {"input": torch.empty(shape)}) for shape in ((0, 0), (0, 8))),
    ("dequantize", {"input": torch.zeros(3, 4, dtype=torch.uint8)}),
    ("bounds", {"warning": IDS[:0]}),
]
REFUSED = [
    ("buckets by feature", {"total_num_blocks": tensor([6, 4])}, r"multiple of my_size \(3\)"),
    ("buckets", {"total_num_blocks": tensor([[-1, 3]])}, "must be a multiple of my_size"),
    ("buckets by feature", {"my_size": 0}, "my_size must be > 0"),
    ("buckets", {"lengths": tensor([1, 1])}, r"!= indices.numel\(\) \(6\)"),
    ("unpad", {"total_L": -2}, "must be >= 0, but got -2"),
    ("unpad", {"x_offsets": [tensor([-9, -9, -9])]}, "total_L must be >= 0, but got -9"),
    ("blocks", {"pooled_embs": WEIGHTS}, "must be at least a 2-D tensor"),
    ("unique", {"linear_indices": IDS[None]}, "linear_indices must be 1D"),
    ("select", {"indices_group": [tensor([4])]}, "index out of range"),
    ("select", {"indices_group": [IDS[None]]}, None),
    ("fp8", {"fp8_exponent_bias": 0}, "FP8 requires fp8_exponent_bits > 0"),
    ("fp8", {"output_dtype": 2}, "int8 output are only supported for int8 weights"),
    ("bounds", {"offsets": tensor([0, 1, 2, 4])}, r"size 4 is not equal to B \(1\) \* T \(2\)"),
    ("bounds", {"weights": WEIGHTS[:3]}, "weights size 3 is not equal to indices size 4"),
]


def labels(cases):
    return [f"{name}: {', '.join(changes)}" for name, changes, *_ in cases]


@pytest.mark.parametrize(("name", "changes"), ACCEPTED, ids=labels(ACCEPTED))
def test_an_unusual_call_has_stocks_result(name, changes):
    expected = call(name, changes)
    with plugged_in() as ran:
        assert_close(call(name, changes), expected)
    assert ran


def test_rows_of_no_values_get_the_header_that_fbgemm_1_8_writes():
    # Later releases leave these bytes uninitialised, so they cannot be the oracle.
    with plugged_in():
        rows, _ = call("quantize", {"input": torch.empty(3, 0)})
    assert rows.view(torch.float16).tolist() == [[-torch.inf, torch.inf]] * 3


@pytest.mark.parametrize(("name", "changes", "phrase"), REFUSED, ids=labels(REFUSED))
def test_a_refusal_has_stocks_type_and_key_phrase(name, changes, phrase):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=phrase) as stock:
        call(name, changes)
    with plugged_in(), pytest.raises(stock.type, match=phrase):
        call(name, changes)
