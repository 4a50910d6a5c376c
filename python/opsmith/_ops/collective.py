"""The collectives all write into tensors that the caller gives."""

from opsmith._ops.library import returns_nothing

returns_nothing(
    "_refuse",
    "_all_reduce",
    "_reduce_scatter",
    "_all_gather",
    "_broadcast",
    "_linear_all_reduce",
    "_compress_partial",
    "_sum_compressed",
    "_expand_sum",
)
