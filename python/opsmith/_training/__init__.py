"""How tables with a fused optimizer are trained under PyTorch's autograd and tools.

A lookup's backward does not change its tables. It leaves its ids and its gradient with the running
`BackwardPass`, which hands them to each module's `Trainer` once the whole pass has finished. The
trainer averages them over the ranks, if there are `Replicas`, and then either updates the rows or
keeps a `PendingGradient` for `optimizer.step()`.
"""
