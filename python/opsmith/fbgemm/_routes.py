"""Which of FBGEMM's operators are taken over, and by what."""

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opsmith._ops.library import direct, ops
from opsmith._ops.sparse.regroup import regroup_by_keys
from opsmith._torch_private import replace_when_traced, schema_of
from opsmith.fbgemm import _kernels, _packing, _sparse

Kernel = Callable[..., Any]

ADAM_LOOKUP = _packing.fused_lookup_name("adam")

_warned: set[str] = set()


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"opsmith leaves torch.ops.fbgemm.{name} to FBGEMM: {reason}", stacklevel=2)


def _calling_convention(schema: object) -> str:
    """A schema without its name, and without marks of aliasing, which releases add and drop."""
    return re.sub(r"\([a-z]!?\)", "", "(" + str(schema).partition("(")[2])


@dataclass(frozen=True)
class Route:
    name: str
    lent: str | None = None
    """The operator of ours, with the same schema, whose kernel serves this one directly."""
    cpu: Kernel | None = None
    """Otherwise, a kernel that unpacks FBGEMM's arguments."""
    autograd: Kernel | None = None
    traced: Kernel | None = None
    """For an operator whose schema hides its writes, or whose fake kernel lacks the result's size.
    Compilers then see ours in its place."""

    @property
    def theirs(self) -> Any:
        return getattr(torch.ops.fbgemm, self.name).default

    def matches_installed(self) -> bool:
        if not hasattr(torch.ops.fbgemm, self.name):
            _warn_once(self.name, "this release does not define it")
            return False
        expected = (
            schema_of(getattr(ops, self.lent).default) if self.lent else _packing.SCHEMAS[self.name]
        )
        installed = schema_of(self.theirs)
        if _calling_convention(installed) != _calling_convention(expected):
            _warn_once(self.name, f"this release's schema is not the known one: {installed}")
            return False
        return True

    def register(self, library: torch.library.Library) -> None:
        for key, kernel in (("AutogradCPU", self.autograd), ("CPU", self.cpu)):
            if kernel is not None:
                guarded = self._with_fallback(kernel, key)
                library.impl(self.name, guarded, key, with_keyset=True, allow_override=True)
        if self.traced is not None:
            replace_when_traced(library, self.theirs, self.traced)

    def _with_fallback(self, kernel: Kernel, key: str) -> Kernel:
        try:
            stock: Any = torch.library.get_kernel(self.theirs, key)
        except RuntimeError:  # FBGEMM has no kernel under this key.
            stock = None

        def guarded(keyset: Any, *arguments: Any) -> Any:
            try:
                return kernel(*arguments)
            except _packing.UnsupportedError as reason:
                if stock is None:
                    raise NotImplementedError(f"{self.name}: {reason}") from None
                _warn_once(self.name, str(reason))
            return stock.call_boxed(keyset, *arguments)

        return guarded


_WITH_OUR_GRADIENT = (
    "segment_sum_csr",
    # FBGEMM has a gradient for only one of these four, which is wrong if segments repeat or drop.
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_sparse_data",
    # FBGEMM's kernels for these two are differentiable by being made of PyTorch operations.
    "permute_pooled_embs",
    "permute_pooled_embs_split",
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
    "keyed_jagged_index_select_dim1",
    "batch_index_select_dim0",
    "jagged_index_select",
)
_TRACED_AS_OURS = ("jagged_unique_indices", "reset_weight_momentum")


def _lent(name: str, ours: str) -> Route:
    operator = getattr(ops, ours).default
    return Route(
        name,
        ours,
        autograd=direct(operator) if name in _WITH_OUR_GRADIENT else None,
        traced=operator if name in _TRACED_AS_OURS else None,
    )


def _unpacked(name: str, kernel: Kernel) -> Route:
    return Route(name, cpu=kernel, autograd=kernel)


def _lookup(name: str, kernel: Kernel) -> Route:
    return _unpacked(name, functools.partial(_packing.allowing_padding, kernel))


def _fused(optimizer: str) -> Route:
    kernel = functools.partial(_kernels.fused_lookup, optimizer)
    return _lookup(_packing.fused_lookup_name(optimizer), kernel)


ROUTES = (
    # bindings/torch/plugin.cpp lists these.
    *map(_lent, *ops._fbgemm_loans()),
    _unpacked("jagged_dense_elementwise_add_jagged_output", _sparse.add_dense),
    Route("regroup_keyed_tensor", cpu=regroup_by_keys),
    _unpacked("batch_index_select_dim0_tensor", _sparse.batch_index_select),
    Route("zero_collision_hash", cpu=_sparse.hash_into_slots, traced=_sparse.hash_into_slots),
    Route("group_index_select_dim0_gpu_impl", cpu=_sparse.group_index_select),
    Route("group_index_select_dim0_gpu_backward", cpu=_sparse.group_index_select_backward),
    _lookup("dense_embedding_codegen_lookup_function", _kernels.dense_lookup),
    *map(_fused, _packing.OPTIMIZERS),
)
