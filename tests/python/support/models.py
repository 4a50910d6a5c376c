"""A small model that uses its weights in many of the ways that real ones do."""

import copy

import torch
from torch import nn

import opsmith


class Scaled(nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T + self.bias) * 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_transposed = True
        self.up = nn.Parameter(torch.randn(2, 32, 32) / 6)

    def forward(self, x):
        return torch.bmm(x.flatten(0, 1).expand(2, -1, -1), self.up).sum(0).view_as(x)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.patches = nn.Embedding(50, 32), nn.Conv2d(8, 32, 2, 2)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.plain, self.scaled, self.experts = nn.Linear(32, 32), Scaled(32, 32), Experts()
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, images):
        patches = self.patches(images.to(self.patches.weight.dtype)).flatten(2).mT
        x = self.tokens(tokens)
        x = x + self.attention(x, patches, patches, need_weights=False)[0]
        x = self.experts(self.scaled(self.plain(x).relu()))
        return self.head(x * self.plain.weight.abs().mean())


def everything_inputs():
    return torch.randint(50, (2, 5)), torch.randn(2, 8, 4, 4)


def dequantized_twin(model, original):
    """The float model, with the values that quantizing has left in its weights."""
    twin = copy.deepcopy(original)
    for name, weight in twin.named_parameters():
        weight.data = model.get_parameter(name).detach() * 1
    return twin


def quantized_names(model):
    return [weight.name for weight in opsmith.quantization_report(model) if weight.quantized]


def calls_of(function):
    """How often it runs each of opsmith's operators."""
    before = dict(zip(*torch.ops.opsmith._call_counts(), strict=True))
    function()
    after = zip(*torch.ops.opsmith._call_counts(), strict=True)
    return {name: count - before[name] for name, count in after if count > before[name]}
