"""Jagged attention written out in float64, a sequence at a time, with a whole mask."""

import itertools

import torch
from torch.nn import functional


def hstu_mask(length, causal=True, targets=None, window=0, contextual=0, full=0):
    position, end = torch.arange(length), length
    if contextual:
        position, end = (position - contextual + 1).clamp(min=0), length - contextual + 1
    if targets is not None:
        end -= targets
        position = position.clamp(max=end)
    i, j = position[:, None], position[None, :]
    distance = i - j if causal else (i - j).abs()
    sees = torch.eye(length, dtype=torch.bool) | (distance > 0)
    if window:
        sees &= (distance <= window) | (i >= end - full if full else False)
    if contextual:
        sees |= (i == 0) & (j < end)
    return sees


def hstu(q, k, v, offsets, *, max_seq_len, alpha, causal=True, num_targets=None, **limits):
    names = ("max_attn_len", "contextual_seq_len", "min_full_attn_seq_len")
    limits = [limits.get(name, 0) for name in names]
    each = None if len(q) == len(k) else len(q) // (len(offsets) - 1)
    parts = []
    for s, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own = q[first:end] if each is None else q[s * each : (s + 1) * each]
        targets = None if num_targets is None else int(num_targets[s])
        sees = hstu_mask(end - first, causal, targets, *limits)[end - first - len(own) :]
        scores = alpha * torch.einsum("ihd,jhd->hij", own.double(), k[first:end].double())
        weights = functional.silu(scores) / max_seq_len * sees
        parts.append(torch.einsum("hij,jhd->ihd", weights, v[first:end].double()))
    return torch.cat(parts)


def softmax(q, k, v, offsets, *, causal=False, scale=None, kept=None):
    """`kept` has, for each sequence, what dropout multiplies its [heads, length, length] by."""
    scale = q.size(2) ** -0.5 if scale is None else scale
    parts = []
    for s, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        scores = scale * torch.einsum("ihd,jhd->hij", q[first:end].double(), k[first:end].double())
        weights = scores.masked_fill(~hstu_mask(end - first, causal), -torch.inf).softmax(2)
        weights = weights if kept is None else weights * kept[s]
        parts.append(torch.einsum("hij,jhd->ihd", weights, v[first:end].double()))
    return torch.cat(parts)
