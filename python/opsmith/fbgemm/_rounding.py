"""Chooses the draws of stochastic rounding for the optimizers whose steps FBGEMM does not count.

A count of our own would start again on a resume, since FBGEMM's and TorchRec's checkpoints have no
place for it. So a step is known by its contents: some of its ids, and the weights that they name.
"""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_SAMPLED_IDS = 16
_SAMPLED_COLUMNS = 8
_REMEMBERED_STEPS = 1 << 14

_histories = WeakIdKeyDictionary()


def step_number(
    weights: Tensor, starts: Sequence[int], widths: Sequence[int], indices: Tensor, offsets: Tensor
) -> int:
    """A positive number to draw by. `starts` and `widths` locate the features' tables."""
    stride = max(indices.numel() // _SAMPLED_IDS, 1)
    ids = indices[::stride].tolist()
    first_ids = offsets[:: max((offsets.numel() - 1) // len(widths), 1)].tolist()[1 : len(widths)]
    features = [bisect.bisect_right(first_ids, i * stride) for i in range(len(ids))]
    windows = (
        weights.detach().view(torch.int16).view(-1).unfold(0, min(_SAMPLED_COLUMNS, *widths), 1)
    )
    # The ids have not been checked yet, and a wrong place only makes a poorer sample.
    size = windows.size(0)
    places = [(starts[f] + int(i) * widths[f]) % size for f, i in zip(features, ids, strict=True)]
    sample = windows.index_select(0, indices.new_tensor(places, dtype=torch.int64))
    contents = hash((*ids, *sample.view(-1).tolist()))

    # If a step's updates all round to nothing, the same draws would lose them again for ever.
    history: dict[int, int] = _histories.setdefault(weights, {})
    if len(history) == _REMEMBERED_STEPS:
        history.clear()
    history[contents] = history.get(contents, 0) + 1
    return 1 + hash((contents, history[contents])) % 2**48
