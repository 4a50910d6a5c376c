"""How each of PyTorch's operators becomes nodes of a graph."""

from opsmith._compile.lowering import (
    composites,
    images,
    indexing,
    language,
    layers,
    maps,
    movement,
    recommenders,
    reductions,
)
from opsmith._compile.lowering.table import lowering_of

__all__ = [
    "composites",
    "images",
    "indexing",
    "language",
    "layers",
    "lowering_of",
    "maps",
    "movement",
    "recommenders",
    "reductions",
]
