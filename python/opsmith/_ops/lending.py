"""Lends our CPU kernels to another library's operators, whose schemas are the same."""

import contextlib
from collections.abc import Sequence

import torch

from opsmith import _contract
from opsmith._ops.library import library, ops
from opsmith._torch_private import increment_versions, unregister

BOUNDS_CHECK = "_fbgemm_bounds_check"
"""It notes its own writes, which are rare. A kernel in Python would slow every small request."""

_loan = contextlib.ExitStack()


def _lend_kernels(borrower: str, theirs: Sequence[str], ours: Sequence[str]) -> None:
    """It first takes back whatever was lent before."""
    _loan.close()
    ops._lend_cpu_kernels(borrower, theirs, ours)
    kernels = torch.library.Library(borrower, "IMPL")
    _loan.callback(unregister, kernels)
    for their_name, our_name in zip(theirs, ours, strict=True):
        if our_name == BOUNDS_CHECK:
            continue
        their_operator = getattr(getattr(torch.ops, borrower), their_name).default
        _contract.enforce_on_borrower(kernels, their_operator, getattr(ops, our_name).default)


library.define("_lend_kernels(str borrower, str[] theirs, str[] ours) -> ()")
library.impl("_lend_kernels", _lend_kernels, "CompositeExplicitAutograd")
library.impl("_note_writes", increment_versions, "CompositeExplicitAutograd")
