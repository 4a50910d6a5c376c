"""How each of ATen's operators becomes nodes of a graph."""

from opsmith._compile.lowering import images, indexing, layers, maps, movement, reductions
from opsmith._compile.lowering.table import LOWERINGS

__all__ = ["LOWERINGS", "images", "indexing", "layers", "maps", "movement", "reductions"]
