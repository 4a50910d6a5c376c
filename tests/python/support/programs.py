"""What the tests of programs share."""

import re

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

REWRITES = (
    "simplify",
    "fold_constants",
    "fold_norms",
    "fuse_patterns",
    "fuse_epilogues",
    "join_products",
    "fuse_maps",
    "fuse_quantization",
    "channels_last",
    "reuse_memory",
    "slice_batches",
)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i=None):
        return self.function(x) if i is None else self.function(x, i)


def assert_same_results(found, expected, tolerance=1e-4):
    """The tolerance is relative to each tensor's largest finite value."""
    for number, (a, b) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        is_real = b.is_floating_point() and b.numel() > 0
        room = tolerance * float(b.detach().nan_to_num(0, 0, 0).abs().max()) if is_real else 0
        torch.testing.assert_close(
            a,
            b,
            rtol=0,
            atol=room,
            equal_nan=True,
            msg=lambda text, n=number: f"result {n}: {text}",
        )


def error(found, expected):
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def operators_of(program):
    """Those of its nodes that are not views, each with what has been fused into it."""
    found = re.findall(r"^  %\d+ = ([\w +]+)\(", program.describe(), re.MULTILINE)
    return [name for name in found if name not in ("reshape", "permute", "slice", "expand")]
