"""TorchRec on two ranks, of gloo and of opsmith's backend, and on one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torchrec")

TESTS = Path(__file__).parents[1]
FUSED = {"embedding_forward", "embedding_update", "bounds_check_indices"}
DENSE = {"embedding_forward", "embedding_dense_gradient"}
KERNELS = {
    "pooled table_wise": FUSED | {"permute_2D_sparse_data", "asynchronous_complete_cumsum"},
    "pooled one_rank_empty": FUSED,
    "pooled column_wise": FUSED | {"permute_pooled_embs"},
    "pooled row_wise": FUSED | {"block_bucketize_sparse_features"},
    "pooled data_parallel": DENSE,
    "sequence table_wise": FUSED | {"invert_permute"},
    "sequence one_rank_empty": FUSED,
    "sequence column_wise": FUSED,
    "sequence row_wise": FUSED | {"block_bucketize_sparse_features"},
    "sequence data_parallel": DENSE,
    "variable table_wise": FUSED | {"permute_1D_sparse_data"},
    "variable column_wise": FUSED,
    "variable row_wise": FUSED,
    "adam table_wise": FUSED,
    "adam column_wise": FUSED,
    "adam row_wise": FUSED,
    "positions table_wise": FUSED | {"offsets_range"},
    "positions row_wise": FUSED | {"block_bucketize_sparse_features"},
    "weighted mean row_wise": FUSED | {"segment_sum_csr"},
    "weighted mean table_row_wise": FUSED | {"segment_sum_csr"},
    "uneven bags": FUSED | {"expand_into_jagged_permute"},
    "uneven sequences": FUSED | {"expand_into_jagged_permute"},
    "a rank with no bags": FUSED,
    **{
        f"collisions in {kind}{mode}{world}": {"block_bucketize_sparse_features"}
        for kind in ("bags", "sequences")
        for mode in ("", ", evaluated")
        for world in ("", ", alone")
    },
    **{
        f"evictions by {remapper} in {kind}{world}": {"reset_weight_momentum", *kernels}
        for remapper, kernels in (("MCH", []), ("HashZch", ["zero_collision_hash"]))
        for kind in ("bags", "sequences")
        for world in ("", ", alone")
    },
    "deduplicated ids": {"jagged_unique_indices"},
    "deduplicated ids, alone": {"jagged_unique_indices"},
}


def on_two_ranks(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.fixture(scope="module", params=["gloo", "opsmith"])
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    on_two_ranks("-m", "support.sharded_scenarios", folder, request.param)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", KERNELS)
def test_losses_and_weights_match_on_opsmiths_kernels(outcomes, scenario):
    assert [rank[scenario]["mismatch"] for rank in outcomes] == [None, None]
    assert KERNELS[scenario] <= outcomes[0][scenario]["ran"].keys()


@pytest.mark.parametrize("rowwise_correction", [False, True])
@pytest.mark.parametrize("sharding", ["table_wise", "one_rank_empty", "row_wise", "column_wise"])
def test_adam_resumes_from_any_sharding_and_number_of_ranks(outcomes, sharding, rowwise_correction):
    name = f"resumed {sharding}, {rowwise_correction=}"
    found = [rank[name] for rank in outcomes] + [outcomes[rowwise_correction][f"{name}, alone"]]
    assert [outcome["mismatch"] for outcome in found] == [None] * 3


def test_the_dlrm_example_learns_with_adam():
    example = TESTS.parents[1] / "examples" / "torchrec_dlrm.py"
    output = on_two_ranks(
        example, "--optimizer=adam", "--steps=60", "--rows=20000", "--batch-size=256"
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < 0.9 * losses[0]
    assert "'embedding_update': 60" in output
