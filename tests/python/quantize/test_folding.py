"""A batch norm is folded only if no way of calling the model could tell."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import opsmith
from support.architectures import tiny_model


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x, *_):
        return self.norm(self.conv(x))


class Stepwise(Pair):
    def forward(self, x, scale=None):
        h = self.conv(x.float())
        h = self.norm(h)
        return h if scale is None else h * self.conv.out_channels


class Optional(Pair):
    def forward(self, x, features=None):
        h = self.conv(x)
        out = self.norm(h)
        return out if features is None else h


class Flagged(Pair):
    normalise = True

    def forward(self, x, other=False):
        self.normalise = not other
        x = self.conv(x)
        if self.normalise:
            x = self.norm(x)
        return x


class OtherMethod(Pair):
    def forward(self, x, other=False):
        return self.features(x) if other else super().forward(x)

    def features(self, x):
        return self.conv(x)


class OtherInput(Pair):
    def forward(self, x, other=False):
        return self.norm(x) if other else self.norm(self.conv(x))


class ReadsWeight(Pair):
    def forward(self, x, other=False):
        return self.conv.weight * 1 if other else self.norm(self.conv(x))


class Listed(Pair):
    def __init__(self):
        super().__init__()
        self.steps = [self.conv]

    def forward(self, x, other=False):
        return self.steps[0](x) if other else self.norm(self.conv(x))


class Closed(Pair):
    def __init__(self):
        super().__init__()
        self.first = self.conv.forward

    def forward(self, x, other=False):
        return self.first(x) if other else self.norm(self.conv(x))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair, self.body = Pair(), nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))

    def forward(self, x, other=False):
        return self.other(x) if other else self.body(self.pair(x))


def first_of(module, x):
    return next(module.children())(x)


class Loops(Parent):
    def other(self, x):
        for name in ("pair", "body"):
            x = getattr(self, name)(x)
        for part in [self.pair, self.pair]:
            x = part(x)
        return x


class Slices(Parent):
    def other(self, x):
        return self.body[:1](x)


class Iterates(Parent):
    def other(self, x):
        return [x := layer(x) for _, layer in enumerate(self.body)]


class Reaches(Parent):
    def other(self, x):
        pair = self.pair
        return pair.conv(x)


class Names(Parent):
    def other(self, x, name="conv"):
        return getattr(self.pair, name)(x)


class Children(Parent):
    def other(self, x):
        return list(self.pair.children())[0](x)  # noqa: RUF015


class Helped(Parent):
    def other(self, x):
        return first_of(self.pair, x)


class Searches(Parent):
    def other(self, x):
        return [m(x) for m in self.modules() if isinstance(m, nn.Conv2d)]


class Tapped(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))

    def forward(self, x, other=False):
        return self[0](x) if other else super().forward(x)


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Sequential(nn.ReLU(), nn.Conv2d(3, 3, 1)), nn.BatchNorm2d(3)

    def forward(self, x, *_):
        return self.norm(self.stem(x))


class OpenStem(Stem):
    def forward(self, x, other=False):
        return self.stem(x) if other else self.norm(self.stem(x))


class Stateful(Pair):
    def __init__(self):
        super().__init__()
        self.register_buffer("fading", torch.ones(1))
        self.cache, self.history = {}, []

    def forward(self, x, *_):
        self.history.append(x)
        self.fading.mul_(0.5)
        return self.norm(self.conv(x)) * self.fading + self.cache.setdefault("first", x)


def without_source():
    names = {"Pair": Pair}
    exec(
        "class Typed(Pair):\n def forward(s, x, o=0): return s.conv(x) if o else s.norm(s.conv(x))",
        names,
    )
    return names["Typed"]()


def norms_in(model):
    return sum(type(module) is nn.BatchNorm2d for module in model.modules())


@pytest.mark.parametrize(
    ("build", "norms_left"),
    [
        *[(kind, 0) for kind in (Pair, Stepwise, Loops, Stem, Stateful)],
        *[(kind, 1) for kind in (Optional, Flagged, OtherMethod, OtherInput, ReadsWeight, Listed)],
        *[(kind, 1) for kind in (Closed, OpenStem, Tapped, without_source)],
        *[(kind, 1) for kind in (Slices, Iterates, Reaches, Names, Children, Helped)],
        (Searches, 2),
    ],
)
def test_both_ways_of_calling_keep_their_results(build, norms_left):
    original, x = build().eval(), torch.randn(2, 3, 4, 4)
    for norm in original.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(), norm.running_var.uniform_(0.2, 3)
    model = opsmith.quantize_(copy.deepcopy(original), "float32")
    assert_close([model(x), model(x, True)], [original(x), original(x, True)])
    assert norms_in(model) == norms_left


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("resnet18d"),
        lambda: torchvision.models.resnet18(),
        lambda: torchvision.models.mobilenet_v3_small(),
        lambda: tiny_model("ResNetModel", hidden_sizes=[8, 16], depths=[1, 1]),
    ],
)
def test_the_common_networks_are_folded(build):
    model = build().eval()
    assert norms_in(model) > 0
    assert norms_in(opsmith.quantize_(model, "bfloat16")) == 0


def test_a_model_with_state_is_refused_for_calibration_and_left_as_it_was():
    model = Stateful().eval()
    with pytest.raises(ValueError, match="its result changes from call to call"):
        opsmith.quantize_(model, "int8", calibration=[torch.randn(2, 3, 4, 4)])
    assert (model.fading.item(), model.cache, model.history) == (1, {}, [])


def test_a_checkpoint_without_the_fold_is_refused_even_if_not_strict():
    folded, unfolded = (opsmith.quantize_(Pair().train(mode), "int8") for mode in (False, True))
    for source, target in ((folded, unfolded), (unfolded, folded)):
        with pytest.raises(RuntimeError, match="has a batch norm folded in"):
            target.load_state_dict(source.state_dict(), strict=False)
