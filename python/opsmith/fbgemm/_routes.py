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


def _lent(name: str, ours: str | None = None, *, gradient: bool = False) -> Route:
    ours = ours or name
    return Route(name, ours, autograd=direct(getattr(ops, ours).default) if gradient else None)


def _unpacked(name: str, kernel: Kernel) -> Route:
    return Route(name, cpu=kernel, autograd=kernel)


def _lookup(name: str, kernel: Kernel) -> Route:
    return _unpacked(name, functools.partial(_packing.allowing_padding, kernel))


def _fused(optimizer: str) -> Route:
    kernel = functools.partial(_kernels.fused_lookup, optimizer)
    return _lookup(_packing.fused_lookup_name(optimizer), kernel)


_JAGGED_ARITHMETIC = (
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "batched_dense_vec_jagged_2d_mul",
    "jagged_dense_bmm",
    "jagged_jagged_bmm",
    "jagged_softmax",
)

ROUTES = (
    _lent("asynchronous_complete_cumsum"),
    _lent("asynchronous_inclusive_cumsum"),
    _lent("asynchronous_exclusive_cumsum"),
    _lent("offsets_range"),
    _lent("segment_sum_csr", gradient=True),
    _lent("invert_permute"),
    _lent("expand_into_jagged_permute"),
    # FBGEMM has a gradient for only one of these four, which is wrong if segments repeat or drop.
    _lent("permute_1D_sparse_data", gradient=True),
    _lent("permute_2D_sparse_data", gradient=True),
    _lent("permute_2D_sparse_data_input1D", gradient=True),
    _lent("permute_sparse_data", "permute_2D_sparse_data", gradient=True),
    # FBGEMM's kernels for these two are differentiable by being made of PyTorch operations.
    _lent("permute_pooled_embs", gradient=True),
    _lent("permute_pooled_embs_split", "permute_pooled_embs", gradient=True),
    _lent("permute_pooled_embs_auto_grad", "permute_pooled_embs"),
    _lent("permute_pooled_embs_auto_grad_split", "permute_pooled_embs"),
    _lent("block_bucketize_sparse_features", gradient=True),
    _lent("block_bucketize_sparse_features_inference", gradient=True),
    _lent("jagged_to_padded_dense_forward", "jagged_to_padded_dense"),
    _lent("jagged_to_padded_dense_backward"),
    _lent("dense_to_jagged_forward", "dense_to_jagged"),
    _lent("keyed_jagged_index_select_dim1", gradient=True),
    # FBGEMM's own autograd functions call these inner operators.
    *(_lent(f"{name}_forward", name) for name in _JAGGED_ARITHMETIC),
    _lent("jagged_dense_elementwise_mul_backward"),
    _lent("batched_dense_vec_jagged_2d_mul_backward"),
    _lent("jagged_softmax_backward"),
    _unpacked("jagged_dense_elementwise_add_jagged_output", _sparse.add_dense),
    _lent("permute_multi_embedding"),
    _lent("permute_multi_embedding_function"),
    Route("regroup_keyed_tensor", cpu=regroup_by_keys),
    _lent("batch_index_select_dim0", gradient=True),
    _unpacked("batch_index_select_dim0_tensor", _sparse.batch_index_select),
    _lent("jagged_index_select", gradient=True),
    _lent("reorder_batched_ad_lengths"),
    _lent("reorder_batched_ad_indices"),
    *(
        Route(name, name, traced=getattr(ops, name).default)
        for name in ("jagged_unique_indices", "reset_weight_momentum")
    ),
    Route("zero_collision_hash", cpu=_sparse.hash_into_slots, traced=_sparse.hash_into_slots),
    _lent("get_unique_indices"),
    _lent("get_unique_indices_with_inverse"),
    _lent("int_nbit_split_embedding_codegen_lookup_function"),
    *(
        _lent(f"{source}ToFusedNBitRowwiseQuantizedSBHalf", "float_or_half_to_fused_nbit_rowwise")
        for source in ("Float", "Half", "FloatOrHalf")
    ),
    _lent("FusedNBitRowwiseQuantizedSBHalfToFloat", "fused_nbit_rowwise_to_float"),
    _lent("FusedNBitRowwiseQuantizedSBHalfToHalf", "fused_nbit_rowwise_to_half"),
    _lent("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", "fused_nbit_rowwise_to_float_or_half"),
    *(
        _lent(f"{source}ToFused8BitRowwiseQuantized", "float_or_half_to_fused_8bit_rowwise")
        for source in ("Float", "Half", "FloatOrHalf")
    ),
    _lent("Fused8BitRowwiseQuantizedToFloat", "fused_8bit_rowwise_to_float"),
    _lent("Fused8BitRowwiseQuantizedToHalf", "fused_8bit_rowwise_to_half"),
    _lent("Fused8BitRowwiseQuantizedToBfloat16", "fused_8bit_rowwise_to_bfloat16"),
    _lent("Fused8BitRowwiseQuantizedToFloatOrHalf", "fused_8bit_rowwise_to_float_or_half"),
    _lent("FloatToBfloat16Quantized", "float_to_bfloat16_quantized"),
    _lent("Bfloat16QuantizedToFloat", "bfloat16_quantized_to_float"),
    _lent("FloatToHFP8Quantized", "float_to_hfp8_quantized"),
    _lent("HFP8QuantizedToFloat", "hfp8_quantized_to_float"),
    _lent("pruned_array_lookup"),
    _lent("pruned_array_lookup_from_row_idx"),
    _lent("pruned_hashmap_lookup"),
    _lent("pruned_hashmap_insert"),
    _lent("emb_inplace_update"),
    _lent("init_address_lookup"),
    _lent("linearize_cache_indices"),
    _lent("linearize_cache_indices_from_row_idx"),
    _lent("lru_cache_populate_byte"),
    _lent("lfu_cache_populate_byte"),
    _lent("direct_mapped_lru_cache_populate_byte"),
    _lent("lxu_cache_lookup"),
    _lent("direct_mapped_lxu_cache_lookup"),
    Route("group_index_select_dim0_gpu_impl", cpu=_sparse.group_index_select),
    Route("group_index_select_dim0_gpu_backward", cpu=_sparse.group_index_select_backward),
    Route("bounds_check_indices", cpu=_packing.bounds_check),
    _lookup("dense_embedding_codegen_lookup_function", _kernels.dense_lookup),
    *map(_fused, _packing.OPTIMIZERS),
)
