"""The parts of `opsmith.nn.DynamicEmbedding`.

The core maps ids to rows. From there a lookup trains as `opsmith._training` describes, with row
numbers for its ids. Those numbers stay right because the tensor that holds them keeps its rows
from being evicted, and a `Ledger` keeps that tensor for as long as its gradient may be applied.
"""
