import subprocess
import sys
import warnings

import pytest
import torch

import opsmith
from opsmith.fbgemm import _packing, _routes
from support.plugin import plugged_in

pytest.importorskip("fbgemm_gpu")


def kernels():
    return {n: torch._C._dispatch_dump_table(f"fbgemm::{n}") for n in opsmith.fbgemm.operators()}


def test_enable_replaces_every_listed_operator_and_disable_restores_it():
    stock = kernels()
    assert len(stock) == len(_routes.ROUTES)
    for _ in range(2):
        opsmith.fbgemm.enable()
    assert opsmith.fbgemm.is_enabled()
    assert all(kernels()[name] != stock[name] for name in stock)
    for _ in range(2):
        opsmith.fbgemm.disable()
    assert kernels() == stock


def test_switching_prints_nothing():
    program = (
        "import opsmith, fbgemm_gpu, sys, warnings; warnings.simplefilter('error');"
        "print('ready', file=sys.stderr); opsmith.fbgemm.enable(); opsmith.fbgemm.disable();"
        "opsmith.fbgemm.enable()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.partition("ready\n")[2]) == (0, "", "")


def test_an_operator_with_another_schema_is_left_alone_with_one_warning(monkeypatch):
    name = "batch_index_select_dim0_tensor"
    monkeypatch.setitem(_packing.SCHEMAS, name, "(Tensor indices) -> ()")
    monkeypatch.setattr(_routes, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert name not in opsmith.fbgemm.operators()
        with plugged_in() as ran:
            ids, one = torch.tensor([0]), torch.tensor([1])
            torch.ops.fbgemm.batch_index_select_dim0_tensor(torch.ones(1), ids, one, one, one)
            torch.ops.fbgemm.invert_permute(ids)
    assert ran == {"invert_permute": 1}
    assert [f"torch.ops.fbgemm.{name}" in str(w.message) for w in caught] == [True]
