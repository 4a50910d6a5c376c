"""Fake kernels of the operators for quantized tables. None of them has a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from opsmith import _torch_private as private
from opsmith._ops.embedding import output_shape
from opsmith._ops.library import fake, gives_integers, library, returns_nothing, without_gradient

_FLOAT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}
_INT8, _INT4 = 2, 3
_UNPOOLED = 2
_HEADER_BYTES = 4

returns_nothing(
    "_check_mapped_file",
    "emb_inplace_update",
    "pruned_hashmap_insert",
    "init_address_lookup",
    "lru_cache_populate_byte",
    "lfu_cache_populate_byte",
    "direct_mapped_lru_cache_populate_byte",
)
gives_integers("_save_embeddings")
# A kernel in Python would decode its path, which need not be UTF-8.
gives_integers("_disk_save")


library.impl("_empty_int4", private.empty_int4, "CompositeExplicitAutograd")


def unweighted(lookup: private.Operator) -> Callable[..., Any]:
    """Calls a lookup that has no per-sample weights. All its tensors are then integers, so it is
    spared the search for one that needs a gradient."""
    natively, below_autograd = private.native_call(lookup), private.below_autograd

    def call(*arguments: Any) -> Any:
        if is_compiling() or has_torch_function(arguments):
            return lookup(*arguments)
        with below_autograd():
            return natively(*arguments)

    return call


def bytes_per_row(row_type: str, width: int) -> int:
    if row_type.startswith("int"):
        return _HEADER_BYTES + (width * int(row_type.removeprefix("int")) + 7) // 8
    return width * {"float32": 4, "float16": 2}.get(row_type, 1)


@without_gradient("quantize_rows")
def _quantize(values: Tensor, type: str) -> Tensor:
    shape = (values.size(0), bytes_per_row(type, values.size(1)))
    return values.new_empty(shape, dtype=torch.uint8)


@fake("_choose_fp8_type")
def _any_fp8_type(values: Tensor, remapping: Tensor | None) -> str:
    return "fp8"


@without_gradient("dequantize_rows")
def _dequantize(rows: Tensor, type: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return rows.new_empty((rows.size(0), width), dtype=dtype or torch.float32)


@without_gradient("float_or_half_to_fused_nbit_rowwise")
def _to_fused(input: Tensor, bit_rate: int) -> Tensor:
    return _quantize(input, f"int{bit_rate}")


@without_gradient("fused_nbit_rowwise_to_float_or_half", "fused_nbit_rowwise_to_float")
def _from_fused(input: Tensor, bit_rate: int, output_dtype: int = 0, *_: Any) -> Tensor:
    width = (input.size(1) - _HEADER_BYTES) * 8 // bit_rate
    return _dequantize(input, f"int{bit_rate}", width, _FLOAT_DTYPES[output_dtype])


@without_gradient("fused_nbit_rowwise_to_half")
def _from_fused_to_half(input: Tensor, bit_rate: int) -> Tensor:
    return _from_fused(input, bit_rate, 1)


@without_gradient("float_or_half_to_fused_8bit_rowwise")
def _to_fused_8bit(input: Tensor) -> Tensor:
    return input.new_empty((*input.shape[:-1], input.size(-1) + 8), dtype=torch.uint8)


@without_gradient("fused_8bit_rowwise_to_float_or_half", "fused_8bit_rowwise_to_float")
def _from_fused_8bit(
    input: Tensor, output_dtype: int = 0, header_last: bool = True, float_header: bool = True
) -> Tensor:
    shape = (*input.shape[:-1], input.size(-1) - (8 if float_header else _HEADER_BYTES))
    return input.new_empty(shape, dtype=_FLOAT_DTYPES[output_dtype])


def _converting_to(dtype: torch.dtype) -> Callable[..., Tensor]:
    return lambda input, *_: input.new_empty(input.shape, dtype=dtype)


without_gradient("fused_8bit_rowwise_to_half")(lambda input: _from_fused_8bit(input, 1))
without_gradient("fused_8bit_rowwise_to_bfloat16")(lambda input: _from_fused_8bit(input, 5))
without_gradient("float_to_bfloat16_quantized")(_converting_to(torch.bfloat16))
without_gradient("float_to_hfp8_quantized")(_converting_to(torch.uint8))
without_gradient("bfloat16_quantized_to_float", "hfp8_quantized_to_float")(
    _converting_to(torch.float32)
)


@without_gradient("quantized_embedding_forward")
def _forward(
    weights: Sequence[Tensor],
    remappings: Sequence[Tensor],
    formats: Sequence[Tensor],
    widths: Sequence[int],
    pruned: Sequence[int],
    types: str,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    batch_sizes: Sequence[int] = (),
    pooling: str = "sum",
    feature_tables: Sequence[int] = (),
    bounds_check: str = "fatal",
    names: str = "",
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    by_feature = [widths[table] for table in feature_tables] or widths
    shape = output_shape(by_feature, indices, offsets, batch_sizes, pooling)
    return indices.new_empty(shape, dtype=output_dtype or torch.float32)


def refuse_saving_a_handle() -> NoReturn:
    raise RuntimeError(
        "a DiskEmbedding cannot be exported, traced or scripted, because its open file belongs to "
        "this process. Use QuantizedTableBatchedEmbedding.open(path) in its place, or pass its "
        "output to the program as an input"
    )


@without_gradient("disk_embedding_forward")
def _disk_forward(
    handle: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    bounds_check: str,
    output_dtype: torch.dtype,
    pooling: str,
    feature_widths: Sequence[int],
) -> Tensor:
    if private.is_exporting():
        refuse_saving_a_handle()
    shape = output_shape(feature_widths, indices, offsets, batch_sizes, pooling)
    return indices.new_empty(shape, dtype=output_dtype)


@without_gradient("int_nbit_split_embedding_codegen_lookup_function")
def _packed_forward(*arguments: Any) -> Tensor:
    starts, total_width, widest = arguments[3], arguments[6], arguments[7:12]
    indices, offsets, pooling_mode = arguments[12:15]
    output_dtype = arguments[16] if len(arguments) > 16 else 1
    if pooling_mode == _UNPOOLED:
        rows, width = indices.size(0), max(*widest, *(w or 0 for w in arguments[20:21]))
        extra_bytes = _HEADER_BYTES
    else:
        rows, width = (offsets.size(0) - 1) // starts.size(0), total_width
        extra_bytes = 8 * starts.size(0)
    if output_dtype == _INT4:
        raise NotImplementedError("a quint4x2 output cannot be traced")
    if output_dtype == _INT8:
        width += extra_bytes
    out: Tensor = indices.new_empty(
        (rows, width), dtype=_FLOAT_DTYPES.get(output_dtype, torch.uint8)
    )
    return out


@fake("pruned_array_lookup", "pruned_array_lookup_from_row_idx", "pruned_hashmap_lookup")
def _rows_of_ids(ids: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(ids.shape)


@fake("linearize_cache_indices")
def _linearize(first_rows: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


@fake("linearize_cache_indices_from_row_idx")
def _linearize_rows(first_rows: Tensor, features: Tensor, ids: Tensor) -> Tensor:
    return ids.new_empty(ids.shape)


@fake("lxu_cache_lookup", "direct_mapped_lxu_cache_lookup")
def _locations(linear_indices: Tensor, *_: Any) -> Tensor:
    return linear_indices.new_empty(linear_indices.shape, dtype=torch.int32)
