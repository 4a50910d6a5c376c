"""Each operator through the plug-in, against stock FBGEMM on the same random input."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from support.plugin import plugged_in
from support.sparse_cases import CASES, arguments_for

pytest.importorskip("fbgemm_gpu")
# Of FBGEMM's own kernels.
pytestmark = pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")

# FBGEMM has no CPU kernel for this one.
NAMES = [name for name in CASES if name != "keyed_jagged_index_select_dim1"]
SEEDS = range(60)


def strided(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


@pytest.mark.parametrize("name", NAMES)
def test_results_match_at_any_size_and_stride(name):
    operator = getattr(torch.ops.fbgemm, name)
    # The last few are large enough for threads.
    cases = [arguments_for(name, seed, 6 if seed < 54 else 2500) for seed in SEEDS]
    if name.startswith(("group", "get_unique")):
        cases[54:] = [arguments_for(name, seed, 400) for seed in SEEDS[54:]]
    expected = [operator(*arguments) for arguments in cases]
    tolerance = 1e-6 if name == "jagged_softmax" else 0
    with plugged_in() as ran:
        for seed, arguments, result in zip(SEEDS, cases, expected, strict=True):
            if seed % 3 == 0:
                arguments = tree_map_only(torch.Tensor, strided, arguments)
            assert_close(
                operator(*arguments),
                result,
                rtol=0,
                atol=tolerance,
                msg=lambda m, s=seed: f"seed {s}: {m}",
            )
    assert sum(ran.values()) >= len(cases)


WITH_GRADIENTS = ("jagged", "dense", "group", "permute_pooled", "batch", "regroup")


@pytest.mark.parametrize(
    "name",
    [*(name for name in NAMES if name.startswith(WITH_GRADIENTS)), "permute_multi_embedding"],
)
def test_gradients_match(name):
    def gradients(seed):
        first, *rest = arguments_for(name, seed)
        first = tree_map_only(torch.Tensor, torch.Tensor.float, first)
        arguments = tree_map_only(
            torch.Tensor,
            lambda t: t.float().requires_grad_() if t.is_floating_point() else t,
            [first, *rest],
        )
        leaves = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
        outputs = tree_leaves(getattr(torch.ops.fbgemm, name)(*arguments))
        if any(tensor.numel() == 0 for tensor in leaves):
            return None
        loss = sum(
            (out * torch.randn_like(out)).sum() for out in outputs if out.is_floating_point()
        )
        return torch.autograd.grad(loss, leaves)

    expected = [gradients(seed) for seed in range(20)]
    with plugged_in() as ran:
        assert_close([gradients(seed) for seed in range(20)], expected)
    assert sum(ran.values()) > 30  # Both directions.


@pytest.mark.parametrize("name", NAMES)
def test_inference_mode_runs_our_kernel_too(name):
    operator, arguments = getattr(torch.ops.fbgemm, name), arguments_for(name, 3)
    expected = operator(*arguments)
    with plugged_in() as ran, torch.inference_mode():
        assert_close(operator(*arguments), expected)
    assert ran


@pytest.mark.parametrize("name", [name for name in NAMES if "elementwise" in name])
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.half, torch.Tensor.long, lambda dense: dense[..., :1]],
    ids=["mixed floats", "integers", "broadcast"],
)
def test_elementwise_operands_that_differ(name, change):
    operator, offsets = getattr(torch.ops.fbgemm, name), [torch.tensor([0, 3, 4])]
    dense = [change(torch.arange(12.0).view(2, 2, 3) - n) for n in range(name.count("dense"))]
    values = torch.arange(12, dtype=torch.float32 if dense[0].is_floating_point() else torch.int64)
    expected = operator(values.view(4, 3), offsets, *dense)
    with plugged_in() as ran:
        assert_close(operator(values.view(4, 3), offsets, *dense), expected)
    assert ran


ROWS, TWO = torch.arange(6.0).view(3, 2), torch.tensor([0, 1, 3]).int()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("jagged_dense_bmm", (ROWS, TWO, torch.arange(12.0).view(3, 2, 2), 2)),
        ("jagged_jagged_bmm", (ROWS, ROWS.repeat(2, 1), TWO, 2)),
        ("regroup_keyed_tensor", ([ROWS, ROWS.half()], [["a"], ["b"]], [[2], [2]], [["a"]])),
        ("jagged_index_select", (ROWS, TWO.diff().short(), torch.tensor([1, 1]))),
        (
            "reorder_batched_ad_indices",
            (TWO, torch.arange(3), torch.tensor([0, 1, 3, 3]).int(), torch.tensor([0, 2]).int(), 2),
        ),
    ],
)
def test_spare_entries_and_odd_types_that_fbgemm_accepts(name, arguments):
    expected = getattr(torch.ops.fbgemm, name)(*arguments)
    with plugged_in() as ran:
        assert_close(getattr(torch.ops.fbgemm, name)(*arguments), expected)
    assert ran
