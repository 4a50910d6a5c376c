"""Makes a backward pass that is given `inputs` treat the fused tables among them as PyTorch's own.

Lookups have an edge to their module's anchor and none to its tables, so autograd alone would skip
them when it is asked for a table, and train every table when it is asked for the anchor.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsmith._training.trainer import Trainer


@contextlib.contextmanager
def restricted_to(
    trainers: Iterable["Trainer"], inputs: Sequence[Any], accumulates: bool
) -> Iterator[tuple[Any, ...]]:
    """Gives the inputs with the anchors that they lack. Meanwhile only their tables are trained."""
    # An input may also be an edge to the node that accumulates a leaf's gradient.
    chosen = {id(getattr(getattr(each, "node", None), "variable", each)) for each in inputs}
    anchors, restricted, gradients = [], [], set()
    for trainer in trainers:
        anchor = None if trainer.module is None else trainer.module._anchor
        if anchor is not None and not chosen.isdisjoint(map(id, (anchor, *trainer.weights))):
            restricted.append(trainer)
            gradients.add(id(trainer.module._gradient))
            if id(anchor) not in chosen and anchor.requires_grad:
                anchors.append(anchor)
    if restricted and not accumulates:
        raise RuntimeError(
            "embedding tables: autograd.grad cannot return the gradient of fused tables. "
            "Leave their parameters out of its inputs, or build them without an optimizer."
        )
    try:
        for trainer in restricted:
            trainer.left_out = {t for t, w in enumerate(trainer.weights) if id(w) not in chosen}
        # `parameters()` also lists the stand-in for a deferred gradient, which is not in the graph.
        yield (*(each for each in inputs if id(each) not in gradients), *anchors)
    finally:
        for trainer in restricted:
            trainer.left_out = set()
