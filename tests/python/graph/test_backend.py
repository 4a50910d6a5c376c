"""`torch.compile(model, backend="opsmith")`."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import opsmith
from support.programs import assert_same_results
from support.random_graphs import RandomGraph


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def native_call(function, *args):
    function(*args)
    with profile() as seen:
        result = function(*args)
    names = {event.name for event in seen.events()}
    assert "opsmith::_run_program" in names
    assert not names & {
        "aten::linear",
        "aten::convolution",
        "aten::addmm",
        "opsmith::_compile_program",
    }
    return result


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).eval()


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_it_is_native_at_every_shape(dynamic):
    model = RandomGraph(3, 12)
    compiled = torch.compile(model, backend="opsmith", dynamic=dynamic, fullgraph=True)
    for shape in ((2, 8, 5, 6), (3, 8, 7, 4), (1, 8, 9, 9)):
        x = torch.randn(shape)
        assert_same_results(native_call(compiled, x), model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(block().state_dict()),
        lambda model: model.load_state_dict(block().state_dict(), assign=True),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[1].running_mean.add_(-1),
    ],
)
def test_it_sees_new_weights(change, mode):
    with mode():
        model, x = block(), torch.randn(3, 8)
        compiled = torch.compile(model, backend="opsmith")
        compiled(x)
        change(model)
        assert_same_results(native_call(compiled, x), model(x))


@torch.no_grad()
def test_modules_that_share_a_graph_have_their_own_weights():
    models, x = [block() for _ in range(3)], torch.randn(3, 8)
    compiled = [torch.compile(model, backend="opsmith") for model in models]
    for number in (0, 1, 2, 0):
        assert_same_results(native_call(compiled[number], x), models[number](x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, count):
        y = self.layer(x)
        self.total += y.sum(0)
        y = y.sin() if y.sum() > 0 else y.cos()
        return y[:count] + self.total


@torch.no_grad()
def test_state_graph_breaks_and_numbers():
    model, twin = Counting(), Counting()
    twin.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="opsmith")
    for count in (2, 3, 4, 5):
        x = torch.randn(6, 8)
        assert_same_results(compiled(x, count), twin(x, count))
        assert_same_results(model.total, twin.total)


@torch.no_grad()
def test_a_quantized_model_keeps_its_codes():
    model, x = opsmith.quantize_(block(), "int4", activations="int8"), torch.randn(3, 8)
    assert_same_results(native_call(torch.compile(model, backend="opsmith"), x), model(x))


def test_a_backward_pass_raises_instead_of_leaving_the_weights_out():
    model, x = block(), torch.randn(3, 8)
    result = torch.compile(model, backend="opsmith")(x)
    assert_same_results(result, model(x))
    with pytest.raises(RuntimeError, match="has no gradient for"):
        result.sum().backward()


@torch.no_grad()
def test_under_autocast():
    model, x = block(), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_results(torch.compile(model, backend="opsmith")(x), model(x), 2e-2)
