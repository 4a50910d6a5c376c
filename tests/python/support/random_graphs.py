"""Seeded random models, made of the steps that the rewrites look for and of those in their way."""

import random

import torch
from torch import nn
from torch.nn import functional as f

ACTIVATIONS = (f.relu, f.relu6, f.gelu, f.silu, f.hardswish, torch.tanh, torch.sigmoid, f.elu)
WIDTHS = (3, 8, 12, 16, 40)


class Gate(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.gate, self.up = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x):
        return f.silu(self.gate(x)) * self.up(x)


class Attention(nn.Module):
    def __init__(self, inputs, written_out):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(inputs, 8, bias=i != 1) for i in range(3))
        self.written_out = written_out

    def forward(self, x):
        q, k, v = (
            part(x).flatten(1, 2).unflatten(2, (2, 4)).transpose(1, 2) for part in self.parts
        )
        seen = (
            (q @ k.mT * 0.5).softmax(-1) @ v
            if self.written_out
            else f.scaled_dot_product_attention(q, k, v)
        )
        return seen.transpose(1, 2).reshape(*x.shape[:3], 8)


def on_pixels(layer):
    return lambda x: layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class RandomGraph(nn.Module):
    """Every value is an image of the input's size, so any two can meet."""

    def __init__(self, seed, length=24):
        super().__init__()
        torch.manual_seed(seed)
        self.random, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        self.widths = [8]
        while len(self.steps) < length:
            recent = len(self.widths) - 1
            first = recent if self.random.random() < 0.75 else self.random.randint(0, recent)
            alike = [i for i, width in enumerate(self.widths) if width == self.widths[first]]
            function, width, count = self.step(self.widths[first])
            self.steps.append((function, [first, self.random.choice(alike)][:count]))
            self.widths.append(width)
        unread = set(range(length + 1)).difference(*(operands for _, operands in self.steps))
        self.outputs = [*sorted(unread), self.random.randrange(length)]
        self.eval()

    def kept(self, layer):
        self.layers.append(layer)
        for name, tensor in layer.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5 if "var" in name else -1, 1.5)
        return layer

    def step(self, width):
        """A function, the width of its result, and how many operands it takes."""
        choose, wide = self.random.choice, self.random.choice((width, width, *WIDTHS))
        size, factor = choose((1, 3)), torch.randn(width, 1, 1)
        layers = [
            lambda: (
                self.kept(
                    nn.Conv2d(width, wide, size, padding=size // 2, bias=choose((True, False)))
                ),
                wide,
            ),
            lambda: (
                self.kept(
                    nn.Sequential(
                        nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(width, wide, 3), nn.BatchNorm2d(wide)
                    )
                ),
                wide,
            ),
            lambda: (self.kept(nn.Conv2d(width, width, 3, padding=1, groups=width)), width),
            lambda: (on_pixels(self.kept(nn.Linear(width, wide))), wide),
            lambda: (on_pixels(self.kept(Gate(width, wide))), wide),
            lambda: (on_pixels(self.kept(Attention(width, choose((True, False))))), 8),
            lambda: (self.kept(nn.BatchNorm2d(width)), width),
            lambda: (
                on_pixels(self.kept(choose((nn.LayerNorm, nn.RMSNorm))(width, eps=0.1))),
                width,
            ),
            lambda: (self.kept(nn.GroupNorm(1 + (width % 2 == 0), width, eps=0.1)), width),
        ]
        unary = [
            lambda x: x * factor,
            lambda x: 1.5 - x / 2,
            lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
            lambda x: f.max_pool2d(x, 3, 1, 1),
            lambda x: f.avg_pool2d(x, 3, 1, 1),
            lambda x: x.flatten(2).softmax(-1).view_as(x),
            lambda x: x.mT.contiguous().mT,
            lambda x: torch.cat([x[:, 1:], x[:, :1].expand_as(x[:, :1])], 1),
        ]
        binary = [
            torch.add,
            torch.add,
            lambda a, b: a - b / 2,
            torch.maximum,
            lambda a, b: a * b.tanh(),
        ]
        kind = self.random.random()
        if kind < 0.4:
            return *choose(layers)(), 1
        if kind < 0.75:
            return choose(ACTIVATIONS if kind < 0.6 else unary), width, 1
        return choose(binary), width, 2

    def forward(self, x):
        values = [x]
        for function, operands in self.steps:
            values.append(function(*(values[i] for i in operands)))
        return [values[i] for i in self.outputs]
