"""Chooses the draws of stochastic rounding for the optimizers whose steps FBGEMM does not count.

A count of our own would start again on a resume, since FBGEMM's and TorchRec's checkpoints have no
place for it. So a step is known by its contents: some of its ids, and the weights that they name.
"""

import bisect
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_SAMPLED_IDS = 32
_SAMPLED_COLUMNS = 4
_REMEMBERED_STEPS = 1 << 14

_histories = WeakIdKeyDictionary()


def step_number(
    weights: Tensor, starts: Sequence[int], widths: Sequence[int], indices: Tensor, offsets: Tensor
) -> int:
    """A positive number to draw by. `starts` and `widths` locate the features' tables."""
    stride = max(len(indices) // _SAMPLED_IDS, 1)
    ids = indices[::stride].tolist()
    first_ids = offsets[:: max((len(offsets) - 1) // len(widths), 1)].tolist()[1 : len(widths)]
    features = (bisect.bisect_right(first_ids, i) for i in range(0, len(indices), stride))
    # The ids have not been checked yet, and a wrong place only makes a poorer sample.
    size = weights.numel()
    places = [(starts[f] + int(i) * widths[f]) % size for f, i in zip(features, ids, strict=True)]
    columns = torch.tensor(places, dtype=torch.int64, device="cpu").unsqueeze(1)
    columns = columns + torch.arange(_SAMPLED_COLUMNS, device="cpu")
    bits = weights.detach().view(torch.int16).take(columns % size)
    contents = hash((*ids, *bits.flatten().tolist()))

    # If a step's updates all round to nothing, the same draws would lose them again for ever.
    history: Counter[int] = _histories.setdefault(weights, Counter())
    if len(history) == _REMEMBERED_STEPS:
        history.clear()
    history[contents] += 1
    return 1 + hash((contents, history[contents])) % 2**48
