"""Stock FBGEMM as the oracle, where its CPU build is right."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.bags import random_bags

tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize(
    ("ours", "options", "their_options"),
    [
        (optim.SGD, {}, {"optimizer": "EXACT_SGD"}),
        (optim.Adagrad, {"eps": 1e-4}, {"optimizer": "EXACT_ADAGRAD"}),
        (optim.RowwiseAdagrad, {"eps": 1e-4}, {}),
        (optim.RowwiseAdagrad, {"weight_decay": 0.2}, {"mode": "L2"}),
        (
            optim.RowwiseAdagrad,
            {"weight_decay": 0.2, "weight_decay_mode": "decoupled"},
            {"mode": "DECOUPLE"},
        ),
    ],
)
def test_training_matches(pooling, ours, options, their_options):
    # Every table is shared: on the others, FBGEMM drops weight decay.
    tables = {"a": (40, 36), "b": (9, 36 if pooling == "none" else 8)}
    module = TableBatchedEmbedding(tables, pooling, ours(0.1, **options), features="aabb")
    peer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for shape in tables.values()],
        feature_table_map=[0, 0, 1, 1],
        pooling_mode=tbe.PoolingMode[pooling.upper()],
        learning_rate=0.1,
        optimizer=tbe.OptimType[their_options.get("optimizer", "EXACT_ROWWISE_ADAGRAD")],
        weight_decay_mode=tbe.WeightDecayMode[their_options.get("mode", "NONE")],
        **{key: value for key, value in options.items() if key != "weight_decay_mode"},
    )
    for target, source in zip(peer.split_embedding_weights(), module.weights.values(), strict=True):
        target.copy_(source)
    for _ in range(3):
        batch = random_bags([40, 40, 9, 9], 7)
        scales = torch.rand(len(batch[0])) if pooling == "sum" else None
        out, expected = module(*batch, scales), peer(*batch, scales)
        assert_close(out, expected)
        gradient = torch.randn_like(out)
        out.backward(gradient)
        expected.backward(gradient)
    assert_close(list(module.weights.values()), peer.split_embedding_weights())


@pytest.mark.filterwarnings("ignore:bounds_check_indices")
@given(
    ids=st.lists(st.integers(-3, 9), min_size=1, max_size=12),
    offsets=st.lists(st.integers(-2, 14), min_size=7, max_size=7),
    mode=st.sampled_from([("warning", 1), ("ignore", 2)]),
)
def test_bounds_check_repairs_alike(ids, offsets, mode):
    rows = torch.tensor([4, 7])
    ours, theirs = ([torch.tensor(v) for v in (ids, offsets, [5])] for _ in range(2))
    torch.ops.opsmith.bounds_check_indices(rows, *ours[:2], mode[0], ours[2])
    torch.ops.fbgemm.bounds_check_indices(rows, *theirs[:2], mode[1], theirs[2])
    assert_close(ours, theirs)
