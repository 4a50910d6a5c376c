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
    with plugged_in() as ran:
        for seed, arguments, result in zip(SEEDS, cases, expected, strict=True):
            if seed % 3 == 0:
                arguments = tree_map_only(torch.Tensor, strided, arguments)
            assert_close(
                operator(*arguments), result, rtol=0, atol=0, msg=lambda m, s=seed: f"seed {s}: {m}"
            )
    assert sum(ran.values()) >= len(cases)


@pytest.mark.parametrize(
    "name",
    [name for name in NAMES if name.startswith(("jagged", "dense", "group", "permute_pooled"))],
)
def test_gradients_match(name):
    def gradients(seed):
        first, *rest = arguments_for(name, seed)
        first = tree_map_only(torch.Tensor, lambda t: t.float().requires_grad_(), first)
        outputs = tree_leaves(getattr(torch.ops.fbgemm, name)(first, *rest))
        if any(tensor.numel() == 0 for tensor in tree_leaves(first)):
            return None
        loss = sum(
            (out * torch.randn_like(out)).sum() for out in outputs if out.is_floating_point()
        )
        return torch.autograd.grad(loss, tree_leaves(first))

    expected = [gradients(seed) for seed in range(20)]
    with plugged_in() as ran:
        assert_close([gradients(seed) for seed in range(20)], expected)
    assert sum(ran.values()) > 30  # Both directions.
