"""Fake kernels of the random number generators."""

from opsmith._ops.library import ops, returns_nothing
from opsmith._torch_private import keep_out_of_cuda_graphs

returns_nothing("draw_into", "sobol_into")
keep_out_of_cuda_graphs(ops.draw_into.default)
