"""Runs the hooks that a program has given a fused table with `register_hook`."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from opsmith._training.gradient import Part, RowGradients, sum_rows
from opsmith._training.weight import hooks_of


def after_hooks(
    parts: list[Part],
    weights: Sequence[Tensor],
    shapes: Sequence[Tensor],
    left_out: Collection[int],
) -> list[Part]:
    """Each hook sees its table's whole gradient once, in the dense form that PyTorch gives it. That
    of a dynamic table has only the rows of this pass."""
    hooked = {t for t, w in enumerate(weights) if hooks_of(w) and w.requires_grad} - set(left_out)
    if not parts or not hooked:
        return parts
    found = sum_rows(parts, shapes)
    sizes = [count * weight.size(1) for count, weight in zip(found.counts, weights, strict=True)]
    rows, values = list(found.rows.split(list(found.counts))), list(found.values.split(sizes))
    for table in sorted(hooked):
        weight = weights[table]
        if shapes[table] is weight:
            rows[table], values[table] = _through_hooks(weight, rows[table], values[table])
        else:
            values[table] = (
                _hooked(weight, values[table].view(-1, weight.size(1))).float().flatten()
            )
    return [RowGradients(torch.cat(rows), torch.cat(values), [len(each) for each in rows]).part()]


def _hooked(weight: Tensor, gradient: Tensor) -> Tensor:
    shape = gradient.shape
    for hook in list(hooks_of(weight).values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    if gradient.shape != shape:
        raise RuntimeError(
            f"embedding tables: a hook turned the gradient of a {list(shape)} table "
            f"into one of shape {list(gradient.shape)}"
        )
    return gradient.detach().to_dense()


def _through_hooks(weight: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    gradient = torch.zeros_like(weight)
    gradient[rows] = values.view(len(rows), weight.size(1)).to(weight.dtype)
    gradient = _hooked(weight, gradient)
    # Other rows stay out of the step, so a hook that only looks does not change what Adam does.
    rows = gradient.any(1).index_fill_(0, rows, True).nonzero().squeeze(1)
    return rows, gradient[rows].float().flatten()
