"""`opsmith bench conv`: the layers of two networks at batch 1, and sparse weights."""

import contextlib
import copy

import torch
from torch import Tensor
from torch.nn import functional as stock

from opsmith import functional
from opsmith._ops.library import ops
from opsmith._weights.products import window_of
from opsmith.bench import harness
from opsmith.bench.conv.networks import NETWORKS, Layer
from opsmith.bench.report import Row, Table
from opsmith.nn import Conv2d, SparseConv2d

# Weights and images rotate through this much, or so many copies. That is about a network's worth:
# they come from the last-level cache, and not from a core's own.
_ROTATED_BYTES, _MOST_COPIES = 16 << 20, 16
_GIVEN, _WANTED = (0.03, -5), (0.01, -128)
_RELU = (0, None)


def _problem(layer: Layer) -> tuple[torch.nn.Conv2d, list[Tensor]]:
    conv = torch.nn.Conv2d(
        layer.inputs, layer.outputs, layer.size, layer.stride, layer.size // 2, groups=layer.groups
    )
    x = torch.randn(1, layer.side, layer.side, layer.inputs).permute(0, 3, 1, 2)
    copies = min(max(_ROTATED_BYTES // (x.nbytes + conv.weight.nbytes), 2), _MOST_COPIES)
    return conv.to(memory_format=torch.channels_last), [x.clone() for _ in range(copies)]  # type: ignore[call-overload]


def _xnnpack(
    conv: torch.nn.Conv2d, ours: Conv2d, x: Tensor, threads: int, copies: int
) -> harness.Call:
    from opsmith.bench.conv.xnnpack import Convolution

    matrix, bias, stride = ours.weight.scaled_matrix(), ours.bias, conv.stride[0]
    filters, scales = matrix.codes.unflatten(1, (*conv.kernel_size, -1)), None
    if matrix.scales is not None:
        scales = (_GIVEN, matrix.scales[:, 0], _WANTED)
        x, bias = (
            functional.quantize(x, *_GIVEN).codes,
            (bias / (scales[1] * _GIVEN[0])).round().int(),
        )
    model = Convolution(x.permute(0, 2, 3, 1), filters, bias, stride, threads, copies, scales)
    # At stride 2, "SAME" pads one pixel less before the image. So ours gets it one pixel later,
    # and makes one more output before the same ones.
    shift = int(stride == 2 and conv.kernel_size[0] > 1)
    x = stock.pad(x, (shift, 0, shift, 0), value=_GIVEN[1] if scales else 0)
    out = (
        ours.forward_static(functional.Quantized(x, *_GIVEN), _WANTED).codes
        if scales
        else ours(x, clamp=_RELU)
    )
    difference = out[..., shift:, shift:].float() - model.result()
    harness.require_same("XNNPACK", difference, torch.zeros_like(difference), 1 if scales else 1e-4)
    return lambda _: model.run()


def _planned(layers: list[Conv2d], images: list[Tensor], expected: Tensor) -> harness.Call:
    """All the copies in one call and one team, which is how XNNPACK runs them."""
    first, arrays = layers[0], []
    for layer, x in zip(layers, images, strict=True):
        arrays += [x, layer.weight.packed, layer.bias, torch.zeros_like(expected)]
    window = window_of(first.kernel_size, first.stride, first.dilation, first.padding)
    quantization = None if expected.is_floating_point() else (*_GIVEN, *_WANTED)
    handle = ops._plan_convolutions(arrays, window, first.groups, quantization)
    ops._run_convolutions(handle)
    harness.require_same("the module", arrays[3], expected)
    return lambda _: ops._run_convolutions(handle)


def _dense(layer: Layer, settings: harness.Settings) -> Row:
    conv, images = _problem(layer)
    count = len(images)
    convs = [copy.deepcopy(conv) for _ in images]
    floats, int8, int7 = (
        [Conv2d.from_float(conv, kind) for _ in images] for kind in ("float32", "int8", "int7")
    )
    codes = [functional.quantize(x, *_GIVEN) for x in images]
    result = floats[0](images[0], clamp=_RELU)
    harness.require_same("PyTorch", result, conv(images[0]).relu(), 1e-4)
    calls: list[harness.Call] = [
        lambda n: floats[n % count].forward(images[n % count], clamp=_RELU),
        lambda n: convs[n % count].forward(images[n % count]),
        _planned(floats, images, result),
    ]
    # The reference reads the codes, since a rare input lies far outside their range.
    expected = conv(codes[0].dequantize()).clamp(0, 2.55)
    for integers in (int8, int7):
        rounded = integers[0].forward_static(codes[0], _WANTED)
        harness.require_same("PyTorch", rounded.dequantize(), expected, 0.06)
        calls.append(_planned(integers, [x.codes for x in codes], rounded.codes))
    conditions: list[harness.Condition] = [contextlib.nullcontext] * len(calls)
    if harness.has_package("ai_edge_litert"):
        calls += [
            _xnnpack(conv, ours[0], images[0], settings.threads, count) for ours in (floats, int8)
        ]
        conditions += [harness.others_asleep] * 2
    module, pytorch, *together = harness.median_seconds(calls, settings.seconds / 2, conditions)
    f32, eight, seven, *xnnpack = (seconds / count for seconds in together)
    return {
        "layer": str(layer),
        "module us": 1e6 * module,
        "x PyTorch": pytorch / module,
        "f32 us": 1e6 * f32,
        "GFLOP/s": layer.operations / f32 / 1e9,
        "x XNNPACK": xnnpack[0] / f32 if xnnpack else None,
        "int8 x f32": f32 / eight,
        "int7 x f32": f32 / seven,
        "int8 x XNNPACK": xnnpack[1] / eight if xnnpack else None,
    }


def _sparse(layer: Layer, seconds: float) -> Row:
    conv, images = _problem(layer)
    conv.weight.mul_(torch.rand_like(conv.weight) >= 0.85)
    planes, count = [x.contiguous() for x in images], len(images)
    dense, sparse = (
        [Conv2d.from_float(conv) for _ in images],
        [SparseConv2d.from_float(conv) for _ in images],
    )
    harness.require_same("the dense layer", sparse[0](planes[0]), dense[0](images[0]), 1e-4)
    ours, whole = harness.median_seconds(
        [
            lambda n: sparse[n % count].forward(planes[n % count]),
            lambda n: dense[n % count].forward(images[n % count]),
        ],
        seconds / 4,
    )
    return {"layer": str(layer), "us": 1e6 * ours, "x dense": whole / ours}


def _dilated(side: int, seconds: float) -> Row:
    """DeepLab's widest branch, most of whose taps fall outside the image."""
    conv = torch.nn.Conv2d(2048, 256, 3, padding=36, dilation=36)
    conv = conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    ours = Conv2d.from_float(conv)
    images = [torch.randn(1, side, side, 2048).permute(0, 3, 1, 2) for _ in range(2)]
    harness.require_same("PyTorch", ours(images[0]), conv(images[0]), 1e-4)
    own, pytorch = harness.median_seconds(
        [lambda n: ours(images[n % 2]), lambda n: conv(images[n % 2])], seconds
    )
    return {"image": f"{side}²", "ms": 1e3 * own, "x PyTorch": pytorch / own}


def run(settings: harness.Settings) -> list[Table]:
    dense = Table(
        "Convolutions at batch 1, channels last, with bias and ReLU (PyTorch without the ReLU). "
        "The module is called from Python. The other times are of plans that run in one team.",
        charted={
            "x PyTorch": "Convolution / PyTorch",
            "x XNNPACK": "Convolution / XNNPACK",
            "int8 x XNNPACK": "Convolution, int8 / XNNPACK",
        },
    )
    sparse = Table("1x1 convolutions with 85% zeros, channels first.")
    dilated = Table("3x3 with dilation 36, from 2048 channels to 256.")
    pointwise = [x for layers in NETWORKS.values() for x in layers if x.size == x.stride == 1]
    with torch.inference_mode():
        chosen = settings.select({**NETWORKS, "sparse": pointwise, "dilated": []})
        for name, layers in chosen.items():
            harness.progress(name)
            if name == "dilated":
                dilated.rows += [_dilated(side, settings.seconds) for side in (28, 65)]
            for layer in layers:
                if name == "sparse":
                    sparse.rows.append(_sparse(layer, settings.seconds))
                else:
                    dense.rows.append(_dense(layer, settings))
    dense.add_geometric_mean()
    sparse.add_geometric_mean()
    return [dense, sparse, dilated]
