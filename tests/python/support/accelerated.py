"""Comparing an accelerated model with the one that it was."""

import contextlib
import copy

import pytest
import torch

import opsmith
from opsmith._accelerate import faster, layers


@pytest.fixture
def small_layers_too(monkeypatch):
    """Our kernels take every call that they can, however fast PyTorch is."""
    for name in ("_LEAST_DROPPED", "_LEAST_FLOAT32_WORK", "_LEAST_NARROW_PRODUCTS"):
        monkeypatch.setattr(layers, name, 0)
    monkeypatch.setattr(faster, "_has_instructions", lambda _: False)


@contextlib.contextmanager
def calls_of():
    """Gives a dictionary that afterwards counts the calls of each of our operators."""
    ran, before = {}, dict(zip(*torch.ops.opsmith._call_counts(), strict=True))
    yield ran
    for name, count in zip(*torch.ops.opsmith._call_counts(), strict=True):
        if count > before[name]:
            ran[name] = count - before[name]


def check_training(stock, *inputs, autocast=False, wrap=lambda model: model):
    """Compares results and gradients with float64's, and dtypes with the stock model's."""

    def step(model, exact=False):
        leaves = [
            x.to(torch.float64 if exact else x.dtype, copy=True) if torch.is_tensor(x) else x
            for x in inputs
        ]
        wanted = [x.requires_grad_() for x in leaves if torch.is_tensor(x)] + [*model.parameters()]
        with torch.autocast("cpu", enabled=autocast and not exact):
            out = model(*leaves)
        gradient = torch.arange(out.numel()).sin().bfloat16().view(out.shape).to(out.dtype)
        return out, *torch.autograd.grad(out, wanted, gradient)

    def error(found, exact):
        return (found.double() - exact).nan_to_num(0).norm()

    ours = wrap(opsmith.accelerate_(copy.deepcopy(stock)))
    with calls_of() as ran:
        found = step(ours)
    others = (step(stock), step(copy.deepcopy(stock).double(), exact=True))
    narrow = autocast or any(t.dtype != torch.float32 for t in found)
    for mine, theirs, exact in zip(found, *others, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(mine.isnan(), theirs.isnan())
        size = exact[exact.isfinite()].norm()
        assert error(mine, exact) <= 2 * error(theirs, exact) + (1e-2 if narrow else 1e-6) * size
    return ran
