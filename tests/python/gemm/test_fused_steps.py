"""Activations and gates, and the plans that layers keep."""

import copy
import io
import itertools
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import opsmith
from opsmith.nn import Conv2d, QuantizedLinear

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def expected(sums, residual, name, gated):
    if not gated:
        return ACTIVATIONS[name](sums + residual).clamp(max=0.8)
    gate, up = sums.chunk(2, -1)
    return (ACTIVATIONS[name](gate) * up + residual).clamp(max=0.8)


def sums_of(layer, x):
    return functional.linear(x.double(), layer.weight.dequantize().double(), layer.bias.double())


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_linear_layers_and_their_gradients(name, gated):
    layer = QuantizedLinear.from_float(nn.Linear(48, 70), "int4", group_size=16)
    x, residual = 3 * torch.randn(2, 9, 48), torch.randn(2, 9, 35 if gated else 70)
    options = {"residual": residual, "clamp": (None, 0.8), "activation": name, "gated": gated}
    x.requires_grad_()
    wanted = expected(sums_of(layer, x), residual, name, gated).float()
    weight = layer.weight.dequantize()
    for call in (layer, lambda x, **rest: opsmith.linear(x, weight, layer.bias, **rest)):
        torch.testing.assert_close(call(x.detach(), **options), wanted)
        gradients = (
            torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (call(x, **options), wanted)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_convolutions(name, groups):
    source = nn.Conv2d(64, 64, 3, padding=1, groups=groups).requires_grad_(False)
    x, residual = torch.randn(2, 1, 64, 16, 16)
    y = Conv2d.from_float(source)(x, residual=residual, clamp=(None, 0.8), activation=name)
    torch.testing.assert_close(y, expected(source(x), residual, name, False), atol=3e-5, rtol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Conv2d.from_float(nn.Conv2d(3, 8, 3), "int7")
        self.up = QuantizedLinear.from_float(nn.Linear(6, 20), "int7", activations="int8")

    def forward(self, x):
        return self.up(self.conv(x, activation="gelu"), activation="silu", gated=True)


def exported(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def pickled(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "record",
    [
        exported,
        pickled,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: make_fx(model)(x),
    ],
)
def test_a_recorded_program_keeps_the_steps_and_outlives_the_plans(record):
    model, x = Block(), torch.randn(2, 3, 8, 8)
    wanted, program = model(x), record(model, x)
    del model
    torch.testing.assert_close(program(x), wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "clamp"),
        ({"gated": True}, "even number of outputs"),
        ({"clamp": (1, 0)}, "min"),
        ({"residual": torch.ones(3), "activation": "silu"}, "residual must have shape"),
    ],
)
@pytest.mark.parametrize("tracked", [False, True])
def test_bad_steps_name_the_cause(options, message, tracked):
    layer = QuantizedLinear.from_float(nn.Linear(4, 3), "int8")
    with pytest.raises((RuntimeError, ValueError), match=message):
        layer(torch.ones(1, 4, requires_grad=tracked), **options)


def test_an_unpacked_layer_that_trains_exports_for_any_batch():
    class Layer(nn.Linear):
        def forward(self, x):
            return opsmith.linear(x, self.weight, self.bias, activation="tanh")

    layer, x = Layer(8, 4), torch.randn(5, 3, 8)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(layer, (x[:2],), dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(x), functional.linear(x, layer.weight, layer.bias).tanh())


def test_a_kept_plan_never_goes_stale():
    layer, other = (QuantizedLinear.from_float(nn.Linear(40, 24), "int8") for _ in range(2))
    x = torch.randn(5, 40)

    def check():
        torch.testing.assert_close(layer(x), sums_of(layer, x).float())

    check()
    layer.bias.data.add_(1)  # This does not even advance its version.
    check()
    layer.load_state_dict(other.state_dict())
    check()
    x = torch.randn(40, 5).T
    check()
    # There are more shapes and settings here than a layer keeps.
    for rows, high in [*itertools.product(range(20), range(6))] * 2:
        x = torch.randn(rows, 40)
        wanted = sums_of(layer, x).clamp(max=high / 4).float()
        torch.testing.assert_close(layer(x, clamp=(None, high / 4)), wanted)


def test_a_kept_plan_follows_a_convolutions_settings():
    source = nn.Conv2d(4, 6, 3).requires_grad_(False)
    conv, x = Conv2d.from_float(source), torch.randn(1, 4, 9, 9)
    for settings in ({}, {"stride": (2, 2)}, {"padding": (1, 1)}, {"dilation": (2, 2)}):
        for layer, (name, value) in itertools.product((source, conv), settings.items()):
            setattr(layer, name, value)
        torch.testing.assert_close(conv(x), source(x))


def test_threads_share_a_layer_while_its_plans_change():
    layer = QuantizedLinear.from_float(nn.Linear(64, 64), "int8", activations="int8")
    inputs = [torch.randn(rows, 64) for rows in range(1, 40)]
    wanted, wrong = [layer(x) for x in inputs], []

    def call_all(start):
        for i in range(start, start + 600):
            if not torch.equal(layer(inputs[i % 39]), wanted[i % 39]):
                wrong.append(i)

    threads = [threading.Thread(target=call_all, args=(7 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_model_in_int7_is_close_and_is_stored(calibrated):
    def build():
        layers = (nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.Flatten())
        return nn.Sequential(*layers, nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 64)).eval()

    model, fresh, x = build(), build(), torch.randn(4, 3, 8, 8)
    wanted = model(x).detach()
    for each in (model, fresh):
        options = {"calibration": [x]} if calibrated else {"activations": "int8"}
        opsmith.quantize_(each, "int7", **options)
    for layer in (model[2], model[4]):
        assert layer.weight.scaled_matrix().codes.abs().max() == 63
    assert (model(x) - wanted).norm() < 0.05 * wanted.norm()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))
