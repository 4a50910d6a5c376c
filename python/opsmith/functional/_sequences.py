"""Attention, rotary embedding and 1-D convolution."""

from collections.abc import Sequence

from torch import Tensor

from opsmith._epilogue import Activation, Clamp
from opsmith._ops.library import direct, ops
from opsmith._weights.products import window_of
from opsmith.functional._operands import floats

_ATTENTION = direct(ops.attention.default)
_ROTARY = direct(ops.rotary_embedding.default)
_PACK, _CONVOLVE = direct(ops.pack_weights.default), direct(ops.convolve.default)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For [batch, heads, length, width], or the last two or three of those axes. It never holds the
    matrix of scores. A mask and `is_causal` may be given together, and a query that may see no key
    gives zeros."""
    if dropout_p != 0:
        raise ValueError(
            f"this attention is for inference, so dropout_p must be 0, got {dropout_p}"
        )
    if not (2 <= query.dim() == key.dim() == value.dim() <= 4):
        raise ValueError(
            "query, key and value must all have 2, 3 or 4 axes, got shapes "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    lacking = 4 - query.dim()
    if lacking:
        query, key, value = (x[(None,) * lacking] for x in (query, key, value))
    if not enable_gqa and key.size(1) not in (1, query.size(1)):
        raise ValueError(f"{query.size(1)} query heads and {key.size(1)} key heads need enable_gqa")
    out: Tensor = _ATTENTION(query, key, value, attn_mask, is_causal, scale)
    return out[(0,) * lacking] if lacking else out


def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, columns: int | None = None
) -> Tensor:
    """Turns each pair (a, b) of the last axis into (a cos - b sin, b cos + a sin).

    Args:
        cos: With `sin`, it broadcasts along the other axes. It has an entry for each pair, or for
            each column that turns.
        interleaved: Pairs neighbouring columns, as GPT-J does, instead of the two halves, as Llama.
        columns: How many of the first columns turn, by default all.
    """
    out: Tensor = _ROTARY(floats(x), cos, sin, interleaved, columns)
    return out


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    clamp: Clamp = (None, None),
) -> Tensor:
    """For [batch, channels, length], or no batch. It packs the weights in every call, which a
    compiled program does only once."""
    if x.dim() == 2:
        settings = (stride, padding, dilation, groups)
        return conv1d(x[None], weight, bias, *settings, activation=activation, clamp=clamp)[0]
    if x.dim() != 3 or weight.dim() != 3:
        raise ValueError(
            f"x and weight must have 3 axes, got shapes {list(x.shape)} and {list(weight.shape)}"
        )

    def pair(name: str, height: int, given: int | Sequence[int]) -> tuple[int, int]:
        if not isinstance(given, int) and len(given) != 1:
            raise ValueError(f"{name} must be one integer, got {given}")
        return height, given if isinstance(given, int) else given[0]

    window = window_of(
        (1, weight.size(2)),
        pair("stride", 1, stride),
        pair("dilation", 1, dilation),
        padding if isinstance(padding, str) else pair("padding", 0, padding),
    )
    rows = floats(weight).transpose(1, 2).flatten(1)
    name = str(weight.dtype).removeprefix("torch.")
    packed = _PACK(rows, None, None, name, [rows.size(1), 1, 0, 0])
    layer = (packed, bias, weight.size(0), window, groups, None, False)
    out: Tensor = _CONVOLVE(floats(x)[:, :, None], *layer, None, *clamp, activation, None)
    return out[:, :, 0]
