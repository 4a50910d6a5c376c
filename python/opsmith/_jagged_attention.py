"""Attention within sequences of different lengths that lie end to end."""

from torch import Tensor

from opsmith._ops.library import direct, ops
from opsmith._seeds import fresh_seed

_softmax = direct(ops.jagged_attention.default)
_hstu = direct(ops.hstu_attention.default)


def _refuse_learned(call: str, name: str, factor: object) -> None:
    if isinstance(factor, Tensor) and factor.requires_grad:
        raise TypeError(
            f"{call}: {name} is a number, and gets no gradient; multiply q by it instead"
        )


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`scaled_dot_product_attention` within each sequence, with no padding.

    Args:
        q: With `k`, it is `[tokens, heads, width]`. The result has its dtype.
        v: `[tokens, heads, value width]`, as the result is.
        offsets: `[sequences + 1]`, which ascend from 0 to the number of tokens.
        scale: By default `1 / sqrt(width)`.
        dropout_p: It always applies, so pass 0 in evaluation. `torch.manual_seed` fixes its mask.
    """
    _refuse_learned("jagged_attention", "scale", scale)
    seed = fresh_seed() if dropout_p > 0 else None
    out: Tensor = _softmax(q, k, v, offsets, causal, scale, dropout_p, seed)[0]
    return out


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    max_seq_len: int,
    alpha: float,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
) -> Tensor:
    """Each query's sum, over the keys that it sees, of `silu(alpha * q . k) / max_seq_len * v`.

    The arrays are as in `jagged_attention`. To rank candidates against a cached history, `q` may
    hold only the last few tokens of each sequence, the same number for each.

    Args:
        max_seq_len: No sequence may be longer.
        num_targets: `[sequences]`: how many of each one's last tokens are candidates, which see the
            history and themselves, but not each other.
        max_attn_len: If it is not 0, a token sees only so many positions away.
        contextual_seq_len: So many first tokens share one position, and see the whole history.
        min_full_attn_seq_len: `max_attn_len` applies neither to so many of the history's last
            tokens, nor then to the candidates.
    """
    _refuse_learned("hstu_attention", "alpha", alpha)
    limits = (max_attn_len, contextual_seq_len, min_full_attn_seq_len)
    out: Tensor = _hstu(q, k, v, offsets, num_targets, max_seq_len, alpha, causal, *limits)
    return out
