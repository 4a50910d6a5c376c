"""`opsmith bench elementwise`: the operators between a network's layers, beside PyTorch's."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as stock

from opsmith import functional as ours
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

Function = Callable[[Any, Any], Any]

# Channels-last images of about 100,000, a million and ten million elements.
_SHAPES = {"0.1M": (1, 128, 28, 28), "1M": (1, 320, 56, 56), "10M": (4, 192, 112, 112)}
_ROTATED_BYTES = 8 << 20
_UNARY = (
    "abs ceil elu floor hardsigmoid hardswish leaky_relu neg relu round rsqrt sigmoid silu sqrt "
    "square tanh trunc"
)
_TABLE = torch.arange(255, -1, -1).to(torch.uint8)
_CODES = (0.02, 3)


def _unary(name: str) -> tuple[Function, Function]:
    mine, theirs = getattr(ours, name), getattr(torch, name, None) or getattr(stock, name)
    return lambda x, _: mine(x), lambda x, _: theirs(x)


def _rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


_FLOATS: dict[str, tuple[Function, Function]] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **{
        name: (getattr(ours, name), getattr(torch, name))
        for name in ("add", "sub", "mul", "div", "minimum", "maximum")
    },
    "clamp": (lambda x, _: ours.clamp(x, 0, 1), lambda x, _: x.clamp(0, 1)),
    "squared-difference": (
        ours.squared_difference,
        lambda x, y: stock.mse_loss(x, y, reduction="none"),
    ),
    "add-number": (lambda x, _: ours.add(x, 2), lambda x, _: x + 2),
    "mul-by-channel": (lambda x, y: ours.mul(x, y[:, :, :1, :1]), lambda x, y: x * y[:, :, :1, :1]),
    "prelu": (
        lambda x, y: ours.prelu(x, y[0, :, :1, :1]),
        lambda x, y: stock.prelu(x, y[0, :, 0, 0]),
    ),
    "multiply-add": (lambda x, y: ours.multiply_add(x, y, y), lambda x, y: torch.addcmul(y, x, y)),
    "convert": (lambda x, _: ours.convert(x, torch.bfloat16), lambda x, _: x.to(torch.bfloat16)),
    "softmax": (lambda x, _: ours.softmax(_rows(x)), lambda x, _: _rows(x).softmax(-1)),
    "sum": (lambda x, _: ours.sum(x, 1), lambda x, _: x.sum(1)),
    "amax": (lambda x, _: ours.amax(x), lambda x, _: x.amax()),
    "aminmax": (lambda x, _: ours.aminmax(x)[0], lambda x, _: _rows(x).aminmax()[0]),
    "global-average": (
        lambda x, _: ours.global_avg_pool2d(x),
        lambda x, _: stock.adaptive_avg_pool2d(x, 1),
    ),
    "max-pool": (
        lambda x, _: ours.max_pool2d(x, 3, 2, 1),
        lambda x, _: stock.max_pool2d(x, 3, 2, 1),
    ),
    "argmax-pool": (
        lambda x, _: ours.max_pool2d_with_indices(x, 2)[0],
        lambda x, _: stock.max_pool2d_with_indices(x, (2, 2))[0],
    ),
    "average-pool": (
        lambda x, _: ours.avg_pool2d(x, 3, 2, 1),
        lambda x, _: stock.avg_pool2d(x, 3, 2, 1),
    ),
    "resize": (
        lambda x, _: ours.resize_bilinear(x, 64),
        lambda x, _: stock.interpolate(x, 64, mode="bilinear"),
    ),
    "transpose": (lambda x, _: ours.permute(x, (0, 1, 2, 3)), lambda x, _: x.contiguous()),
    "pad": (lambda x, _: ours.pad(x, (1, 1, 1, 1)), lambda x, _: stock.pad(x, (1, 1, 1, 1))),
    "channel-shuffle": (
        lambda x, _: ours.channel_shuffle(x, 4),
        lambda x, _: stock.channel_shuffle(x, 4),
    ),
    "pixel-shuffle": (
        lambda x, _: ours.pixel_shuffle(x, 2),
        lambda x, _: stock.pixel_shuffle(x, 2),
    ),
}
_FLOAT32_ONLY: dict[str, tuple[Function, Function]] = {
    "quantize": (
        lambda x, _: ours.quantize(x, *_CODES),
        lambda x, _: torch.quantize_per_tensor(x, *_CODES, torch.qint8),
    ),
}
_COMPLEX: dict[str, tuple[Function, Function]] = {
    "complex-multiply": (ours.complex_multiply, torch.mul)
}
# Beside PyTorch's quantized tensors.
_INT8: dict[str, tuple[Function, Function]] = {
    "add": (ours.add, lambda x, y: torch.ops.quantized.add(x, y, *_CODES)),
    "mul": (ours.mul, lambda x, y: torch.ops.quantized.mul(x, y, *_CODES)),
    "hardswish": (
        lambda x, _: ours.hardswish(x),
        lambda x, _: torch.ops.quantized.hardswish(x, *_CODES),
    ),
    "dequantize": (lambda x, _: x.dequantize(), lambda x, _: x.dequantize()),
    **{
        name: _FLOATS[name]
        for name in ("clamp", "global-average", "max-pool", "average-pool", "resize")
    },
}
_GROUPS = [
    (torch.float32, {**_FLOATS, **_FLOAT32_ONLY}),
    (torch.float16, _FLOATS),
    (torch.complex64, _COMPLEX),
    (torch.int8, _INT8),
]


def _inputs(
    shape: tuple[int, ...], dtype: torch.dtype, positive: bool
) -> tuple[list[Any], list[Any]]:
    x = torch.randn(shape, dtype=torch.float32 if dtype == torch.int8 else dtype)
    x = (x.abs() + 0.1 if positive else x).contiguous(memory_format=torch.channels_last)
    copies = [
        x.roll(i, 1).contiguous(memory_format=torch.channels_last)
        for i in range(max(_ROTATED_BYTES // x.nbytes, 2))
    ]
    if dtype != torch.int8:
        return copies, copies
    coded = [ours.quantize(x, *_CODES) for x in copies]
    return coded, [torch._make_per_tensor_quantized_tensor(x.codes, *_CODES) for x in coded]


def _real(x: Any) -> Tensor:
    plain: Tensor = x.dequantize() if isinstance(x, ours.Quantized) or x.is_quantized else x
    return plain if plain.is_complex() else plain.float()


def _row(
    name: str, dtype: torch.dtype, functions: tuple[Function, Function], seconds: float
) -> Row:
    row: Row = {"operator": name, "type": str(dtype).removeprefix("torch.")}
    for size, shape in _SHAPES.items():
        inputs = _inputs(shape, dtype, positive=name in ("sqrt", "rsqrt", "div"))
        calls: list[harness.Call] = [
            lambda n, f=function, x=given: f(x[n % len(x)], x[n % len(x) - 1])  # type: ignore[misc]
            for function, given in zip(functions, inputs, strict=True)
        ]
        exact = dtype in (torch.float32, torch.complex64) and name != "quantize"
        harness.require_same(name, _real(calls[0](0)), _real(calls[1](0)), 1e-4 if exact else 0.021)
        mine, theirs = harness.median_seconds(calls, seconds / 6)
        row |= {f"{size} us": 1e6 * mine, f"{size} x PyTorch": theirs / mine}
    return row


def run(settings: harness.Settings) -> list[Table]:
    table = Table(
        "Operators on channels-last images of three sizes.",
        charted={
            f"{size} x PyTorch": f"Elementwise, {size} elements / PyTorch" for size in _SHAPES
        },
    )
    chosen = settings.select({name: None for _, group in _GROUPS for name in group})
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor")
        for dtype, group in _GROUPS:
            harness.progress(str(dtype))
            table.rows += [
                _row(name, dtype, functions, settings.seconds)
                for name, functions in group.items()
                if name in chosen
            ]
    return [table]
