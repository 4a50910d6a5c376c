"""PyTorch's side of tests/cpp/conv/mobilenet_test.cpp."""

import math
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import conv2d, hardsigmoid, hardswish, relu

RECORDED = Path(__file__).parents[2] / "cpp/conv/mobilenet_probabilities.inc"
BLOCKS = [
    (3, 16, 16, 2, True, relu),
    (3, 72, 24, 2, False, relu),
    (3, 88, 24, 1, False, relu),
    (5, 96, 40, 2, True, hardswish),
    (5, 240, 40, 1, True, hardswish),
    (5, 120, 48, 1, True, hardswish),
    (5, 288, 96, 2, True, hardswish),
]


def probabilities(brightness=20):
    count = 1

    def drawn(shape, bound):
        nonlocal count
        hashes = np.arange(count, count := count + math.prod(shape), dtype=np.uint32) * 2654435761
        values = bound * ((hashes ^ hashes >> 15) * 2246822519 / 2**31 - 1)
        return (
            torch.from_numpy(values)
            .float()
            .double()
            .view(shape)
            .movedim(-1, min(len(shape) - 1, 1))
        )

    def conv(x, outputs, size=1, stride=1, groups=1):
        shape = (outputs, size, size, x.size(1) // groups)
        weight = drawn(shape, 2 / math.prod(shape[1:]) ** 0.5)
        return conv2d(x, weight, drawn((outputs,), 0.5), stride, size // 2, 1, groups)

    x = hardswish(conv(drawn((1, 64, 64, 3), brightness), 16, 3, 2))
    for size, wide, outputs, stride, gated, activation in BLOCKS:
        y = x if wide == x.size(1) else activation(conv(x, wide))
        y = activation(conv(y, wide, size, stride, wide))
        if gated:
            y = y * hardsigmoid(conv(relu(conv(y.mean((2, 3), True), wide // 4)), wide))
        y = conv(y, outputs)
        x = x + y if y.shape == x.shape else y
    x = hardswish(conv(x, 576)).mean((2, 3), True)
    return conv(hardswish(conv(x, 256)), 10).flatten().softmax(0)


def test_the_recorded_probabilities_are_pytorchs_and_depend_on_the_image():
    recorded = torch.from_numpy(np.loadtxt(RECORDED, delimiter=","))
    assert (probabilities() - recorded).abs().max() < 1e-9
    assert (probabilities(brightness=19) - recorded).abs().max() > 2e-5
