"""These tests need only PyTorch and pytest."""

import pytest
import torch

from support import gpu


@pytest.fixture(autouse=True)
def gpu_or_emulator(monkeypatch):
    torch.manual_seed(0)
    if not gpu.REAL:
        for name, value in gpu.EMULATION.items():
            monkeypatch.setenv(name, value)
