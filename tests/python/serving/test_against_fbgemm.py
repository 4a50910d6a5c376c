"""The same `torch.ops.fbgemm` call, on FBGEMM's kernels and then on opsmith's."""

import copy
from importlib.metadata import version

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given

import opsmith
from support.bags import random_bags
from support.plugin import plugged_in
from support.quantized import TYPES, Packed

pytest.importorskip("fbgemm_gpu")
opsmith.fbgemm.operators()  # Loads the operators that FBGEMM ships but does not load.

fbgemm = torch.ops.fbgemm
INDEX_DTYPES = st.sampled_from([torch.int32, torch.int64])


def both(operator, *arguments):
    """Each side's result, or for an operator that works in place, its arguments afterwards."""

    def run():
        own = copy.deepcopy(arguments)
        result = operator(*own)
        return [a for a in own if isinstance(a, torch.Tensor)] if result is None else result

    with plugged_in() as ran:
        ours = run()
    assert len(ran) == 1
    return ours, run()


def assert_same(operator, *arguments):
    torch.testing.assert_close(*both(operator, *arguments), rtol=0, atol=0)


@given(st.sampled_from([2, 4, 8]), st.integers(1, 20), st.sampled_from([torch.float, torch.half]))
def test_quantization_is_byte_identical(bits, words, dtype):
    width = words * 16 // bits
    values = torch.randn(300, width) * 10 ** torch.empty(300, 1).uniform_(-9, 3)
    values[:40] += torch.randn(40, 1)
    values[40:60] = torch.randn(20, 1)
    values[60:80] = values[60:80].relu()
    values[80:120] = torch.randint(2 ** (bits + 1) - 1, (40, width)) / 2
    values[120], values[121] = 0.0, -0.0
    halves = values.half()
    if not version("fbgemm-gpu-cpu").startswith("1.8."):
        # Where a row's least value is both 0 and -0, later releases may pick the other as its bias.
        halves += 0.0
    given_values = halves if dtype == torch.half else values
    assert_same(fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf, given_values, bits)
    assert_same(fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf, values, bits)
    assert_same(fbgemm.HalfToFusedNBitRowwiseQuantizedSBHalf, halves, bits)
    rows = fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, bits)
    assert_same(fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat, rows, bits)
    assert_same(fbgemm.FusedNBitRowwiseQuantizedSBHalfToHalf, rows, bits)
    assert_same(fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf, rows, bits, 1)


def test_fp8_rows_are_byte_identical():
    values = torch.randn(200, 64) * 10 ** torch.empty(200, 1).uniform_(-4, 3)
    theirs = fbgemm.FloatToHFP8Quantized(values, 4, 7, 480.0)
    assert torch.equal(torch.ops.opsmith.quantize_rows(values, "fp8"), theirs)


@given(
    st.lists(st.tuples(st.sampled_from(TYPES), st.integers(1, 9)), min_size=1, max_size=6),
    st.integers(0, 2),
    st.sampled_from([0, 1, 5]),
    st.sampled_from([4, 16]),
    st.booleans(),
    INDEX_DTYPES,
)
def test_lookups(tables, pooling, output, alignment, weighted, dtype):
    types = [row_type for row_type, _ in tables]
    widths = [16 * (tables[0][1] if pooling == 2 else size) for _, size in tables]
    ids, offsets = random_bags([30] * len(types), 9)
    scales = torch.randn(len(ids)) if weighted and pooling != 2 else None
    arguments = Packed(types, widths, 30, alignment).lookup_arguments(
        ids.to(dtype), offsets.to(dtype), pooling, scales, output
    )
    ours, theirs = both(fbgemm.int_nbit_split_embedding_codegen_lookup_function, *arguments)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=torch.finfo(ours.dtype).eps)


@pytest.mark.parametrize(("row_type", "output"), [("int8", 2), ("int4", 3)])
def test_raw_rows(row_type, output):
    arguments = Packed([row_type] * 2, [24] * 2, 30).lookup_arguments(
        *random_bags([30] * 2, 9), 2, output=output
    )
    ours, theirs = both(fbgemm.int_nbit_split_embedding_codegen_lookup_function, *arguments)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.untyped_storage().tolist() == theirs.untyped_storage().tolist()


@given(INDEX_DTYPES, INDEX_DTYPES, st.lists(st.sampled_from([0, 40, 70]), min_size=1, max_size=4))
def test_pruning(dtype, map_dtype, sizes):
    ids, offsets = (t.to(dtype) for t in random_bags([40] * len(sizes), 6))
    starts = torch.tensor([0, *sizes]).cumsum(0)
    remappings = torch.randint(-1, 9, (sum(sizes),), dtype=map_dtype)
    assert_same(fbgemm.pruned_array_lookup, ids, offsets, remappings, starts)
    tables = torch.randint(len(sizes), ids.shape, dtype=torch.int32)
    assert_same(fbgemm.pruned_array_lookup_from_row_idx, ids, tables, remappings, starts)

    slots = torch.full((sum(sizes), 2), -1, dtype=map_dtype)
    inserted = (ids, torch.randint_like(ids, -1, 9), offsets, slots, starts)
    assert_same(fbgemm.pruned_hashmap_insert, *inserted)
    fbgemm.pruned_hashmap_insert(*inserted)
    assert_same(fbgemm.pruned_hashmap_lookup, ids.flip(0), offsets, slots, starts)


@pytest.mark.parametrize("placement", [1, 3])
def test_updates(placement):
    packed = Packed(TYPES, [16, 32, 16, 48, 16, 32], 7, alignment=16)
    tables = torch.randint(6, (60,), dtype=torch.int32)
    offsets = torch.tensor([0] + [packed.tables[t].size(1) for t in tables]).cumsum(0)
    new = torch.randint(256, (offsets[-1],), dtype=torch.uint8)
    update = (new, tables, torch.randint(7, (60,)), offsets, 16)
    assert_same(fbgemm.emb_inplace_update, *packed.layout(placement), *update)


def test_the_plug_in_defines_init_address_lookup():
    addresses = torch.empty(3, dtype=torch.int64)
    with plugged_in():
        fbgemm.init_address_lookup(addresses, torch.tensor([0, 3]), torch.tensor([2]))
    assert addresses.tolist() == [0, 1, 0]


def test_tables_of_fbgemms_module_load_as_they_are():
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    specs = [("", 40, 32, tbe.SparseType(t), tbe.EmbeddingLocation.HOST) for t in ("int8", "int4")]
    remappings = [torch.randint(-1, 40, (90,), dtype=torch.int32) for _ in specs]
    theirs = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        index_remapping=remappings,
        device="cpu",
        row_alignment=16,
        output_dtype=tbe.SparseType.FP32,
    )
    theirs.fill_random_weights()
    stored = [rows for rows, _ in theirs.split_embedding_weights(split_scale_shifts=False)]
    for rows in stored:
        rows[:, :4] = torch.rand(40, 2).half().view(torch.uint8)
    names = ("int8", "int4")
    ours = opsmith.nn.QuantizedTableBatchedEmbedding(
        {
            n: opsmith.nn.QuantizedTable(w, 32, n, r)
            for n, w, r in zip(names, stored, remappings, strict=True)
        }
    )
    batch = [t.int() for t in random_bags([90, 90], 20)]
    expected = theirs(*batch)
    torch.testing.assert_close(ours(*batch), expected)
    with plugged_in() as ran:
        assert torch.equal(theirs(*batch), ours(*batch))
    assert {"pruned_array_lookup", "int_nbit_split_embedding_codegen_lookup_function"} <= set(ran)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.quint2x4, torch.half])
@pytest.mark.parametrize("pooled", [True, False])
def test_torchrec_quantizes_and_serves_on_opsmith(dtype, pooled):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.inference.modules import quantize_embeddings
    from torchrec.quant import embedding_modules as quantized

    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    tables = [config(num_embeddings=50, embedding_dim=32, name=n, feature_names=[n]) for n in "ab"]
    model = torch.nn.Sequential(collection(tables))
    ids, offsets = random_bags([50, 50], 8)
    features = torchrec.KeyedJaggedTensor(["a", "b"], ids, offsets=offsets)

    def serve():
        served = quantize_embeddings(
            copy.deepcopy(model),
            dtype,
            True,
            [collection],
            {torchrec.EmbeddingCollection: quantized.EmbeddingCollection},
        )
        out = served(features)
        stored = [getattr(rows, "elem", rows) for rows in served.state_dict().values()]
        return stored, out.values() if pooled else [out[n].values() for n in "ab"]

    with plugged_in() as ran:
        ours = serve()
    torch.testing.assert_close(ours, serve())
    assert "int_nbit_split_embedding_codegen_lookup_function" in ran
    assert ("float_or_half_to_fused_nbit_rowwise" in ran) == (dtype != torch.half)
