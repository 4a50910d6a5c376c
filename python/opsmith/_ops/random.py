"""Fake kernels of the random number generators."""

from opsmith._ops.library import returns_nothing

returns_nothing("draw_into", "sobol_into")
