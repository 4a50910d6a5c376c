"""Quantized models under the compiler, and saved as programs that run at another level."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opsmith
from support.models import Everything, calls_of, everything_inputs

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


def calibrated():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)]
    images = torch.randn(2, 3, 5, 5)
    return opsmith.quantize_(nn.Sequential(*layers).eval(), "int8", calibration=[images]), (images,)


MODELS = {
    "int4": lambda: (opsmith.quantize_(Everything().eval(), "int4"), everything_inputs()),
    "fp8": lambda: (opsmith.quantize_(Everything().eval(), "fp8_e4m3"), everything_inputs()),
    "calibrated": calibrated,
}
LOAD = """
import sys, torch, opsmith
for name, (inputs, expected) in torch.load("cases").items():
    load = torch.jit.load if name.endswith(".pt") else lambda n: torch.export.load(n).module()
    program = load(name)
    torch.testing.assert_close(program(*inputs), expected, rtol=1e-4, atol=1e-4, msg=name)
    packs = lambda: dict(zip(*torch.ops.opsmith._call_counts()))["pack_weights"]
    before = packs()
    program(*inputs)
    assert packs() == before, name
"""


@torch.no_grad()
def test_saved_programs_hold_portable_codes(tmp_path):
    cases = {}
    for name, build in MODELS.items():
        model, inputs = build()
        exported = torch.export.export(model, inputs)
        torch.export.save(exported, tmp_path / f"{name}.pt2")
        torch.export.save(exported.run_decompositions(), tmp_path / f"{name} core.pt2")
        torch.jit.trace(model, inputs).save(tmp_path / f"{name}.pt")
        for file in (f"{name}.pt2", f"{name} core.pt2", f"{name}.pt"):
            cases[file] = inputs, model(*inputs)
            packed = [p.packed for p in model.parameters() if type(p) is opsmith.nn.QuantizedWeight]
            header = bytes(packed[0][:16].tolist())
            assert header not in (tmp_path / file).read_bytes(), file
    torch.save(cases, tmp_path / "cases")
    environment = {**os.environ, "OPSMITH_ISA": "scalar"}
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("way", ["export", "trace"])
def test_a_program_follows_a_state_dict_that_is_loaded_into_it(way):
    first, second = (opsmith.quantize_(nn.Sequential(nn.Linear(64, 8)), "int4") for _ in "ab")
    x = torch.randn(3, 64)
    save = {"trace": torch.jit.trace, "export": lambda *a: torch.export.export(*a).module()}[way]
    program = save(copy.deepcopy(first), (x,))
    assert torch.equal(program(x), first(x))
    program.load_state_dict(save(second, (x,)).state_dict())
    assert torch.equal(program(x), second(x))


@pytest.mark.parametrize(
    ("name", "strict"), [("int4", False), ("int4", True), ("calibrated", False)]
)
def test_export_with_a_dynamic_batch(name, strict):
    model, inputs = MODELS[name]()
    batches = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    exported = torch.export.export(model, inputs, dynamic_shapes=batches, strict=strict)
    more = [torch.cat([x] * 3) for x in inputs]
    assert_close(exported.module()(*more), model(*more))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_the_compiler_keeps_the_kernels_and_sees_new_weights(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    model, inputs = MODELS["int4"]()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with torch.no_grad(), torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
        assert calls_of(lambda: compiled(*inputs)) == calls_of(lambda: model(*inputs))
        model.load_state_dict(MODELS["int4"]()[0].state_dict())
        assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    assert model.to("cpu").bfloat16().head.weight.dtype == torch.bfloat16


def test_compiled_gradients():
    torch.compiler.reset()
    model, (tokens, images) = MODELS["int4"]()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    images.requires_grad_()
    assert_close(*(torch.autograd.grad(f(tokens, images).sum(), images) for f in (compiled, model)))
