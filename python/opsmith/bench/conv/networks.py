"""The distinct convolutions of two networks, for a 224 x 224 image."""

from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    side: int
    inputs: int
    outputs: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kind = (
            f"{self.size}x{self.size}{' depthwise' * (self.groups > 1)}{' /2' * (self.stride > 1)}"
        )
        return f"{self.side}² {self.inputs}>{self.outputs} {kind}"

    @property
    def operations(self) -> int:
        return (
            2
            * (self.side // self.stride * self.size) ** 2
            * self.inputs
            * self.outputs
            // self.groups
        )


def _mobilenet_v2() -> Iterator[Layer]:
    yield from (Layer(224, 3, 32, 3, 2), Layer(112, 32, 32, 3, 1, 32), Layer(112, 32, 16))
    side, inputs = 112, 16
    for outputs, first_stride, blocks in [
        (24, 2, 2),
        (32, 2, 3),
        (64, 2, 4),
        (96, 1, 3),
        (160, 2, 3),
        (320, 1, 1),
    ]:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * inputs
            yield from (Layer(side, inputs, wide), Layer(side, wide, wide, 3, stride, wide))
            side, inputs = side // stride, outputs
            yield Layer(side, wide, outputs)
    yield Layer(7, 320, 1280)


def _resnet50() -> Iterator[Layer]:
    yield Layer(224, 3, 64, 7, 2)
    side, inputs = 56, 64
    for narrow, first_stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        yield Layer(side, inputs, 4 * narrow, 1, first_stride)
        for stride in (first_stride, 1):
            yield from (Layer(side, inputs, narrow), Layer(side, narrow, narrow, 3, stride))
            side, inputs = side // stride, 4 * narrow
            yield Layer(side, narrow, inputs)


NETWORKS = {
    "mobilenet-v2": list(dict.fromkeys(_mobilenet_v2())),
    "resnet-50": list(dict.fromkeys(_resnet50())),
}
