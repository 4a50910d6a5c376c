"""Fast, checked CPU operators for recommendation and language models."""

from importlib.metadata import version

from opsmith import _ops, nn, optim
from opsmith._info import Info, info

__version__ = version("opsmith")
__all__ = ["Info", "__version__", "_ops", "info", "nn", "optim"]
