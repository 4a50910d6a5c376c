"""A paged cache of keys and values. Every index is checked before anything is written."""

from collections.abc import Sequence

from torch import Tensor

from opsmith._ops.library import direct, ops

_block_copy = direct(ops.block_copy.default)
_copy_blocks = direct(ops.copy_blocks.default)
_write_kv_cache = direct(ops.write_kv_cache.default)
_paged_attention = direct(ops.paged_attention.default)


def block_copy(
    key_cache: Tensor,
    value_cache: Tensor,
    src_block_indices: Tensor,
    dst_block_indices: Tensor,
    cum_sum: Tensor,
) -> None:
    """Copies source block `i` to the destinations `cum_sum[i - 1] : cum_sum[i]`, in both caches.

    A block is one index of the first axis, of any dtype and layout. A source may repeat. A
    destination may not, and may not be a source.
    """
    _block_copy(key_cache, value_cache, src_block_indices, dst_block_indices, cum_sum)


def copy_blocks(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: Tensor
) -> None:
    """Copies blocks in all layers' caches. `block_mapping` has rows of (source, destination)."""
    _copy_blocks(key_caches, value_caches, block_mapping)


def write_kv_cache(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """Writes `[tokens, heads, width]` into caches `[blocks, block_size, heads, width]`.

    A token's slot is `block * block_size + position`, or -1 to skip it. No slot may repeat.
    """
    _write_kv_cache(keys, values, key_cache, value_cache, slot_mapping)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Attention of one new token per sequence to its first `lengths[s]` cached ones.

    Args:
        query: `[sequences, query heads, width]`. Consecutive heads share a head of the cache.
        block_tables: Row `s` lists the blocks of sequence `s`. Entries past its length are ignored.
        scale: By default `1 / sqrt(width)`.
    """
    out: Tensor = _paged_attention(query, key_cache, value_cache, block_tables, lengths, scale)
    return out
