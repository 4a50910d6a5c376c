"""Whole models as programs: tracing, lowering to the core's graph, and calling the result.

Only `tracing` and what follows it need `torch.export`, which is slow to import, so they are
imported where they are used.
"""
