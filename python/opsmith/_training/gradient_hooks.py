"""Runs the hooks that a program has given a fused table with `register_hook`."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from opsmith._training.gradient import Part, RowGradients, sum_rows
from opsmith._training.weight import hooks_of


def after_hooks(
    parts: list[Part], weights: Sequence[Tensor], left_out: Collection[int]
) -> list[Part]:
    """Each hook sees its table's whole gradient once, in the dense form that PyTorch gives it."""
    hooked = {t for t, w in enumerate(weights) if hooks_of(w) and w.requires_grad} - set(left_out)
    if not parts or not hooked:
        return parts
    found = sum_rows(parts, weights)
    sizes = [count * weight.size(1) for count, weight in zip(found.counts, weights, strict=True)]
    rows, values = list(found.rows.split(list(found.counts))), list(found.values.split(sizes))
    for table in sorted(hooked):
        rows[table], values[table] = _through_hooks(weights[table], rows[table], values[table])
    return [RowGradients(torch.cat(rows), torch.cat(values), [len(each) for each in rows]).part()]


def _through_hooks(weight: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    gradient = torch.zeros_like(weight)
    gradient[rows] = values.view(len(rows), weight.size(1)).to(weight.dtype)
    for hook in list(hooks_of(weight).values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    if gradient.shape != weight.shape:
        raise RuntimeError(
            f"TableBatchedEmbedding: a hook turned the gradient of a {list(weight.shape)} table "
            f"into one of shape {list(gradient.shape)}"
        )
    # Other rows stay out of the step, so a hook that only looks does not change what Adam does.
    gradient = gradient.detach().to_dense()
    rows = gradient.any(1).index_fill_(0, rows, True).nonzero().squeeze(1)
    return rows, gradient[rows].float().flatten()
