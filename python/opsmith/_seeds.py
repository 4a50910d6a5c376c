"""Seeds for dropout."""

import torch


def fresh_seed() -> torch.Tensor:
    """One number from PyTorch's generator, from which ours draws a whole mask.

    So `torch.manual_seed` fixes the mask, and activation checkpointing, which rewinds only
    PyTorch's generators, gets the same one again.
    """
    return torch.randint(-(2**63), 2**63 - 1, (), device="cpu")
