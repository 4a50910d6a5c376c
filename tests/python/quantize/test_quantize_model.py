import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as stock

import opsmith
from opsmith.nn import Conv2d
from support.programs import operators_of


def unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU6):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Network(nn.Module):
    """Residuals, a gate, a branch, a resize, and activations that are shared or in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 16, 3, 2, activation=nn.Hardswish), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            unit(16, 48), unit(48, 48, 3, groups=48), unit(48, 16, activation=nn.Identity)
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.branch, self.relu = unit(16, 8, 3, 2), nn.ReLU(inplace=True)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(24, 32), self.relu, nn.Linear(32, 10))

    def forward(self, x, temperature=None):
        x = self.stem(x)
        x = self.relu(x + self.block(x))
        x = x * self.gate(x)
        x = torch.cat([x, stock.interpolate(self.branch(x), x.shape[2:], mode="bilinear")], 1)
        out = self.head(stock.avg_pool2d(x, 2).mean((2, 3), keepdim=True).view(x.size(0), -1))
        return out if temperature is None else out / temperature


def trained(model, seed=0):
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
            module.bias.data.normal_(0, 0.3)
    model(images())
    return model.eval().requires_grad_(False)


def images():
    return torch.randn(4, 3, 32, 32) + torch.randn(4, 3, 1, 1)


def error(out, expected):
    return float((out - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("weights", "options", "bound"),
    [
        ("float32", {}, 1e-5),
        ("int8", {}, 0.01),
        ("int8", {"activations": "int8"}, 0.02),
        ("int4", {"group_size": 8}, 0.15),
    ],
)
def test_convolutions_are_replaced_and_norms_folded(weights, options, bound):
    model, x = trained(Network()), images()
    expected = model(x)
    opsmith.quantize_(model, weights, **options)
    assert not any(type(m) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear) for m in model.modules())
    assert error(model(x), expected) < bound


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.read_twice, self.called_twice, self.plain = (unit(3, 3) for _ in range(3))

    def forward(self, x):
        x = self.read_twice[0](self.plain(x))
        x = self.read_twice[1](x) + x
        return self.called_twice(x) + self.called_twice[0](x)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Tangled()

    def forward(self, x):
        self.last_input = x
        return self.inner(x) if x.sum() > -1e9 else x


@pytest.mark.parametrize("kind", [Tangled, Untraceable])
def test_a_norm_is_folded_only_where_that_changes_nothing(kind):
    model, x = trained(kind()), images()
    expected = model(x)
    opsmith.quantize_(model, "float32")
    assert getattr(model, "last_input", x) is x
    assert sum(isinstance(m, nn.BatchNorm2d) for m in model.modules()) == 2
    assert error(model(x), expected) < 1e-5


def test_a_norm_that_is_training_stays():
    model = opsmith.quantize_(unit(3, 4), "float32")
    assert [type(m) for m in model[:2]] == [Conv2d, nn.BatchNorm2d]


def test_a_calibrated_model_stays_int8():
    model, x = trained(Network()), images()
    expected = model(x)
    opsmith.quantize_(model, "int8", calibration=(images() for _ in range(8)))
    assert error(model(x), expected) < 0.03
    operators = operators_of(opsmith.compile(model, x))
    assert [name for name in operators if not name.endswith(("codes", "max_pool"))] == ["linear"]
    assert model(x=torch.randn(1, 3, 48, 40)).shape == (1, 10)
    with pytest.raises(TypeError, match="only the arguments it was calibrated with"):
        model(x, 2)


def test_channels_that_training_has_switched_off():
    model, x = trained(Network()), images()
    model.block[0][1].weight[:3] = torch.tensor([0, 1e-15, 1e-8])
    expected = model(x)
    opsmith.quantize_(model, "int8", calibration=[x])
    assert error(model(x), expected) < 0.03


class Mixed(nn.Module):
    """Steps with no int8 form between those with one, and results that are changed in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.kept, self.last = (
            unit(3, 8),
            nn.Conv2d(8, 8, 3),
            unit(8, 8),
            nn.Linear(32, 4),
        )

    def forward(self, x):
        x = self.second(stock.gelu(self.first(x)))
        stock.relu(x, inplace=True)
        x.mul_(2)
        x = stock.adaptive_avg_pool2d(self.kept(torch.add(x, x, alpha=2)), 2)
        return {"features": x, "logits": self.last(x.view(-1, 32))}


def test_other_steps_run_in_floats():
    model, x = trained(Mixed()), images()
    expected = model(x)
    opsmith.quantize_(model, "int8", calibration=[images() for _ in range(8)], skip="kept.0")
    assert all(error(value, expected[key]) < 0.03 for key, value in model(x).items())


class Aliased(nn.Module):
    """One tensor is changed in place while another shares its memory."""

    def __init__(self, way):
        super().__init__()
        self.first, self.second, self.way = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), way

    def forward(self, x):
        base = self.first(x)
        view = base.flatten(2).view(-1, 8, 32, 32)
        if self.way == "base":
            stock.relu(base, inplace=True)
        elif self.way == "view":
            view.relu_()
        elif self.way == "slice":
            base[:, :4].mul_(-3)
        else:
            torch.mul(view, -3, out=view)
        return self.second(view if self.way == "base" else base)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["base", "view", "slice", "out"])
def test_a_write_reaches_every_view_in_a_calibrated_model(way, mode):
    model, x = Aliased(way).eval(), images()
    with mode():
        expected = model(x)
        assert error(opsmith.quantize_(model, "int8", calibration=[x])(x), expected) < 0.03


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = unit(3, 8), nn.Parameter(torch.randn(8, 1, 1))
        self.last = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.last(self.body(x) * self.gain)


def test_a_calibrated_model_follows_its_parameters_and_their_dtype():
    x = images()
    model, fresh = (opsmith.quantize_(Gained().eval(), "int8", calibration=[x]) for _ in "ab")
    fresh.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(fresh(x), model(x))
    narrow = fresh.half()(x.half())
    assert narrow.dtype == torch.half
    assert error(narrow.float(), model(x)) < 0.03


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "way", "slice"),
        lambda model: setattr(model, "second", nn.Identity()),
        lambda model: model.first.register_forward_hook(lambda *_: None),
    ],
)
def test_a_change_that_the_trace_would_ignore_is_refused(change):
    model = opsmith.quantize_(Aliased("base").eval(), "int8", calibration=[images()])
    change(twin := copy.deepcopy(model))
    with pytest.raises(RuntimeError, match="than when it was calibrated"):
        twin(images())
    assert model(images()).isfinite().all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: torch.export.export(model, (images(),)).module(),
        lambda model: torch.jit.trace(model, images()),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_calibrated_model_does_not_hide_a_nan(wrap):
    model = wrap(opsmith.quantize_(trained(Network()), "int8", calibration=[images()]))
    x = images()
    assert model(x).isfinite().all()
    x[-1, 1, 2, 3] = torch.nan
    with pytest.raises(RuntimeError, match="met a NaN"):
        model(x)
    assert torch.is_grad_enabled()


def test_a_calibrated_model_that_gives_an_image_compiles():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval(), images()
    opsmith.quantize_(model, "int8", calibration=[x])
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_calibrated_model_is_saved_and_copied():
    model, x = opsmith.quantize_(trained(Network()), "int8", calibration=[images()]), images()
    fresh = opsmith.quantize_(trained(Network(), seed=1), "int8", calibration=[9 * x])
    twins = [fresh, copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))]
    before = fresh(x)
    for twin in reversed(twins):
        assert torch.equal(twin(x), before)
        twin.load_state_dict(model.state_dict())
        assert torch.equal(twin(x), model(x))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("model", "weights", "samples", "message"),
    [
        (Tangled().eval(), "int4", [images()], "needs 'int8' or 'int7' weights"),
        (Tangled(), "int8", [images()], "eval mode"),
        (Tangled().eval(), "int8", [], "no samples"),
        (Tangled().eval(), "int8", [images(), images() * torch.nan], "sample 1 holds a NaN"),
        (
            Untraceable().eval(),
            "int8",
            [images()],
            r"torch.export can trace.*test_quantize_model.py:\d+",
        ),
    ],
)
def test_a_refused_calibration_changes_nothing(model, weights, samples, message):
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        opsmith.quantize_(model, weights, calibration=samples)
    assert list(model.modules()) == before
    assert "forward" not in vars(model)


def test_a_hook_sees_every_call_while_the_rest_stays_int8():
    model, x, seen = trained(Network()), images(), []
    expected = model(x)
    model.block.register_forward_hook(lambda _, __, out: seen.append(out))
    opsmith.quantize_(model, "int8", calibration=[images() for _ in range(8)])
    seen.clear()
    assert error(model(x), expected) < 0.03
    model(x[:1])
    assert [(type(out), len(out)) for out in seen] == [(torch.Tensor, 4), (torch.Tensor, 1)]


def test_a_calibrated_model_is_traced_again_only_for_a_shape_that_needs_it():
    model = opsmith.quantize_(trained(Network()), "int8", calibration=[images()[:1]])
    floats, counts = trained(Network()), []
    for shape in ((5, 32, 32), (1, 40, 32), (2, 48, 56), (3, 64, 40), (1, 32, 32)):
        x = torch.randn(shape[0], 3, *shape[1:])
        assert error(model(x), floats(x)) < 0.06
        counts.append(len(model.forward._traces.all))
    assert counts == [1, 2, 3, 3, 3]


def test_a_calibrated_model_sees_a_write_that_pytorch_does_not_count():
    x = images()
    model = opsmith.quantize_(Gained().eval(), "int8", calibration=[x])
    before = model(x)
    model.last.bias.data += 1
    torch.testing.assert_close(model(x), before + 1)


@pytest.mark.parametrize("weights", ["int8", "int7"])
def test_the_errors_of_a_filter_cancel_and_its_pairs_fit_in_int16(weights):
    conv = nn.Conv2d(24, 16, 3)
    conv.weight.data.normal_()[:, 5] = 0
    matrix = Conv2d.from_float(conv, weights, activations="int8").weight.scaled_matrix()
    exact = conv.weight.detach().permute(0, 2, 3, 1).flatten(1) / matrix.scales
    misses = exact - matrix.codes
    assert misses.abs().max() < 1
    assert misses.sum(1).abs().max() <= 0.501
    assert misses.view(16, 9, 24).sum(1).abs().mean() < 0.3
    assert (matrix.codes[exact == 0] == 0).all()
    assert matrix.codes.int().view(16, -1, 2).sum(2).abs().max() <= 128
    assert (matrix.codes.abs().amax(1) > (63 if weights == "int8" else 61)).all()
