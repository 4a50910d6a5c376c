"""Compares what each of PyTorch's tools makes of a function with its finite differences."""

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def _dot(a, b):
    return (a.conj() * b).real.double().sum() if a.is_complex() else (a.double() * b).sum()


def refusing_tools(function, x, step=0.125):
    """The names of the tools that raise. Any that gives a wrong answer fails an assertion.

    `function` gives a list of float tensors. Differences of this step are exact for a function that
    is linear, and any other is wrong by far more if its derivative is dropped.
    """
    generator = torch.Generator().manual_seed(1)
    direction = torch.randn(x.shape, dtype=x.dtype, generator=generator)
    weights = [torch.randn(t.shape, dtype=t.dtype, generator=generator) for t in function(x)]
    if not weights:
        return set()

    def linear(x):
        # The small first term gives a dropped derivative somewhere to hide.
        return sum(map(_dot, weights, function(x)), 1e-6 * _dot(direction, x))

    def squared(x):
        return sum((_dot(t, t) for t in function(x)), 1e-6 * _dot(x, x))

    def along(gradient):
        return _dot(gradient, direction)

    def backward(run=linear):
        leaf = x.clone().requires_grad_()
        return along(torch.autograd.grad(run(leaf), leaf)[0])

    def dual():
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(linear(forward_ad.make_dual(x, direction))).tangent

    def jvp(f, direction=direction):
        return lambda x: func.jvp(f, (x,), (direction,))[1]

    def double_backward():
        leaf = x.clone().requires_grad_()
        first = along(torch.autograd.grad(squared(leaf), leaf, create_graph=True)[0])
        return along(torch.autograd.grad(first, leaf)[0])

    def batched(run):
        return lambda x: func.vmap(run)(torch.stack([x, x])).mean(0)

    def slope():
        return (linear(x + step * direction) - linear(x - step * direction)) / (2 * step)

    def curvature():
        ends = squared(x + step * direction) + squared(x - step * direction)
        return (ends - 2 * squared(x)) / step**2

    tools = {
        "backward": (backward, slope),
        "checkpoint": (
            lambda: backward(lambda x: checkpoint(linear, x, use_reentrant=False)),
            slope,
        ),
        "dual": (dual, slope),
        "grad": (lambda: along(func.grad(linear)(x)), slope),
        "jvp": (lambda: jvp(linear)(x), slope),
        "vmap": (lambda: batched(linear)(x), lambda: linear(x)),
        "backward of vmap": (lambda: backward(batched(linear)), slope),
        "vmap of grad": (lambda: along(batched(func.grad(linear))(x)), slope),
        "vmap of jvp": (lambda: batched(lambda d: jvp(linear, d)(x))(direction), slope),
        "double backward": (double_backward, curvature),
        "grad of grad": (
            lambda: along(func.grad(lambda x: along(func.grad(squared)(x)))(x)),
            curvature,
        ),
        "jvp of grad": (lambda: along(jvp(func.grad(squared))(x)), curvature),
        "jvp of jvp": (lambda: jvp(jvp(squared))(x), curvature),
    }
    refused = set()
    for tool, (run, measure) in tools.items():
        try:
            actual = run()
        except (RuntimeError, ValueError):
            refused.add(tool)
        else:
            torch.testing.assert_close(
                actual, measure(), rtol=2e-2, atol=2e-3, msg=f"{tool}: {{}}".format
            )
    return refused
