"""`accelerate_` on PyTorch's own layers."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opsmith
from opsmith._accelerate import faster
from support.accelerated import calls_of, check_training, small_layers_too

pytestmark = pytest.mark.usefixtures(small_layers_too.__name__)


def perceptron():
    layers = [nn.Linear(20, 33), nn.ReLU(inplace=True), nn.Linear(33, 17, bias=False), nn.Tanh()]
    layers += [nn.Linear(17, 9), nn.GELU(), nn.Linear(9, 5), nn.Sigmoid(), nn.Linear(5, 3)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("shape", [(70, 20), (3, 5, 20), (20,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_perceptron_trains_as_before(shape, dtype, autocast):
    ran = check_training(perceptron().to(dtype), torch.randn(shape).to(dtype), autocast=autocast)
    assert ran == {"dense_layer": 5, "dense_layer_backward": 5}


def test_an_activation_is_part_of_its_layer_unless_a_hook_would_notice():
    model, seen = opsmith.accelerate_(perceptron()), []
    x = torch.randn(4, 20)
    assert "dense_layer" in model[:2](x).grad_fn.name()
    hook = model[0].register_forward_hook(lambda *call: seen.append(call[2].min().item()))
    model(x), hook.remove()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    assert seen[0] < 0
    assert seen[1:] == [*model, model]


def test_the_model_keeps_its_parameters_and_checkpoint():
    model = perceptron()
    parameters, before, text = list(model.parameters()), model.state_dict(), repr(model)
    assert opsmith.accelerate_(opsmith.accelerate_(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_close(model.state_dict(), before)
    assert repr(model) == text
    torch.save(model, saved := io.BytesIO())
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        with calls_of() as ran:
            twin(torch.randn(2, 20))
        assert ran == {"dense_layer": 5}
    opsmith.accelerate_(model, False)
    assert [type(m) for m in model.modules()] == [type(m) for m in perceptron().modules()]


def test_what_a_frozen_layer_does_not_read_may_change():
    layer = opsmith.accelerate_(nn.Linear(8, 8).requires_grad_(False))
    x = torch.randn(3, 8, requires_grad=True)
    hidden = x * 1
    hidden += layer(hidden).relu_()
    hidden.sum().backward()
    assert_close(x.grad, 1 + (layer(x) > 0).float() @ layer.weight)


def test_a_nan_and_an_infinity_go_where_they_did():
    x = torch.randn(5, 20)
    x[1, 3], x[2, 4] = torch.nan, torch.inf
    check_training(perceptron()[:2], x)


def test_a_gradient_penalty_and_transforms_work():
    stock = perceptron()
    model, x = opsmith.accelerate_(copy.deepcopy(stock)), torch.randn(6, 20, requires_grad=True)

    def results(m):
        (slope,) = torch.autograd.grad(m(x).square().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), list(m.parameters()))
        batched = torch.autograd.functional.jacobian(m, x, vectorize=True)
        return (
            penalty,
            batched,
            torch.func.jvp(m, (x,), (x,)),
            torch.func.vmap(torch.func.jacrev(m))(x),
        )

    assert_close(results(model), results(stock))


@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: (m.double(), x.double()),
        lambda m, x: (m.to("meta"), x.to("meta")),
        lambda m, x: (m, x[:0]),
        lambda m, x: (m[0], torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)),
    ],
)
def test_other_tensors_are_left_to_pytorch(change):
    model, x = change(opsmith.accelerate_(perceptron()), torch.randn(4, 20))
    with calls_of() as ran:
        assert model(x).dtype == x.dtype
    assert not ran


def test_mistakes_raise_as_before():
    model = opsmith.accelerate_(perceptron())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(4, 21))
    with pytest.raises(RuntimeError, match="same dtype"):
        model(torch.randn(4, 20).bfloat16())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "save",
    [
        lambda m, x: torch.export.export(m, (x,)).module(),
        lambda m, x: torch.jit.trace(m, x),
        lambda m, x: torch.jit.script(m),
        lambda m, x: torch.jit.script(torch.fx.symbolic_trace(m[0])),
        lambda m, x: opsmith.compile(m, (x,)),
    ],
)
def test_a_saved_program_has_pytorchs_operators(save):
    model, x = nn.Sequential(perceptron(), nn.Dropout()).eval(), torch.randn(4, 20)
    expected = model(x)
    program = save(opsmith.accelerate_(model), x)
    with calls_of() as ran:
        assert_close(program(x), expected)
    assert "dense_layer" not in ran
    assert not getattr(program, "fallbacks", None)


def test_a_traced_dropout_still_follows_the_mode():
    model = opsmith.accelerate_(nn.Sequential(nn.Linear(9, 99), nn.ReLU(), nn.Dropout()))
    traced, x = torch.fx.symbolic_trace(model), torch.randn(4, 9)
    assert not torch.equal(traced(x), traced(x))
    assert_close(traced.eval()(x), model.eval()(x))


def test_it_compiles_for_training():
    def compiled(model):
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    assert check_training(perceptron(), torch.randn(9, 20), wrap=compiled)["dense_layer"] == 5


def test_quantizing_gives_what_it_would_have():
    stock = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    model, x = opsmith.accelerate_(copy.deepcopy(stock)), torch.randn(3, 64)
    assert torch.equal(*(opsmith.compile(m, (x,), weights="int8")(x) for m in (model, stock)))
    assert type(model[0]) is not nn.Linear
    assert repr(opsmith.quantize_(model, "int8")) == repr(opsmith.quantize_(stock, "int8"))
    assert torch.equal(model(x), stock(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_keeps_the_mean_the_layout_and_one_mask(dtype, layout):
    layer = opsmith.accelerate_(nn.Dropout(0.75))
    x = (1 + torch.rand(20, 30, 10, 10)).to(dtype, memory_format=layout).requires_grad_()
    with calls_of() as ran:
        out = layer(x)
        out.backward(torch.ones_like(out, memory_format=torch.contiguous_format))
    assert ran == {"dropout": 2}
    assert out.stride() == x.stride()
    assert (out == 0).float().mean() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(out, x * 4 * (out != 0))
    assert torch.equal(x.grad, (4 * (out != 0)).to(dtype))
    assert not torch.equal(out, layer(x))
    assert layer.eval()(x) is x


def test_dropout_in_place_changes_its_input():
    x = torch.ones(999)
    assert opsmith.accelerate_(nn.Dropout(inplace=True))(x) is x
    assert set(x.tolist()) == {0, 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant):
    model = opsmith.accelerate_(nn.Sequential(nn.Dropout(), perceptron(), nn.Dropout()))
    x, gradients = torch.randn(50, 20, requires_grad=True), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        (call(x) * call(x)).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_a_small_call_is_left_to_pytorch(monkeypatch):
    monkeypatch.undo()
    model = opsmith.accelerate_(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Dropout()))
    for rows, expected in [(8, {}), (1024, {"dense_layer": 1, "dropout": 1})]:
        with calls_of() as ran:
            model(torch.randn(rows, 256))
        assert ran == expected


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("levels", [["avx512"], ["avx512", "avx512bf16"]])
def test_bfloat16_is_left_to_pytorch_only_where_it_has_instructions(monkeypatch, onednn, levels):
    monkeypatch.undo()
    monkeypatch.setattr(faster, "_has_instructions", faster._has_instructions.__wrapped__)
    monkeypatch.setattr(faster.private, "onednn_takes", lambda _: onednn)
    monkeypatch.setattr(faster.platform, "machine", lambda: "x86_64")
    facts = {**opsmith.info(), "available_isas": levels}
    monkeypatch.setattr(faster, "info", lambda: facts)
    with calls_of() as ran, torch.autocast("cpu"):
        opsmith.accelerate_(nn.Linear(64, 64))(torch.randn(64, 64))
    assert bool(ran) != (onednn and "avx512bf16" in levels)


@pytest.mark.parametrize("shape", [(5, 20), (2, 3, 20)])
def test_a_hook_may_come_or_go_between_a_checkpoints_two_runs(shape):
    stock, x = perceptron(), torch.randn(shape, requires_grad=True)
    model = opsmith.accelerate_(copy.deepcopy(stock))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        out = checkpoint(model, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, stock(x))))


def test_flops_are_counted_as_before():
    stock, counts = perceptron(), []
    for model in (opsmith.accelerate_(copy.deepcopy(stock)), stock):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 7, 20)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_layer_that_was_parametrized_since_gets_its_class_back():
    layer = nn.utils.parametrizations.weight_norm(opsmith.accelerate_(nn.Linear(3, 3)))
    nn.utils.parametrize.remove_parametrizations(opsmith.accelerate_(layer, False), "weight")
    assert type(layer) is nn.Linear
