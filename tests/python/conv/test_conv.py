import copy
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as stock

from opsmith import functional
from opsmith.nn import Conv2d, SparseConv2d

seeded = settings(max_examples=150, derandomize=True, deadline=None)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    groups = draw(st.sampled_from([1, 1, 2, 3, 19]))
    inputs, outputs = (groups * draw(st.sampled_from([1, 1, 3, 8, 37])) for _ in "io")
    size, stride, padding, dilation = (draw(pairs(*r)) for r in [(1, 4), (1, 3), (0, 3), (1, 2)])
    common = {"groups": groups, "bias": draw(st.booleans()), "dilation": dilation}
    if draw(st.booleans()):
        more = tuple(draw(st.integers(0, step - 1)) for step in stride)
        conv = nn.ConvTranspose2d(inputs, outputs, size, stride, padding, more, **common)
    else:
        conv = nn.Conv2d(inputs, outputs, size, stride, padding, **common)
    x = torch.randn(draw(st.integers(1, 2)), inputs, *draw(pairs(7, 12)))
    assume(all(n > 0 for n in output_size(conv, x)))
    return conv.requires_grad_(False), x.to(memory_format=torch.channels_last) if draw(
        st.booleans()
    ) else x


def output_size(conv, x):
    if not conv.transposed:
        return [1]
    settings = zip(
        x.shape[2:], conv.stride, conv.padding, conv.dilation, conv.kernel_size, strict=True
    )
    return [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, s, p, d, k in settings]


def exact(conv, layer):
    """The layer in float64, with the weights that it has after quantization."""
    filters = (
        layer.weight.scaled_matrix()
        .dequantize()
        .unflatten(1, (*conv.kernel_size, -1))
        .permute(0, 3, 1, 2)
    )
    if conv.transposed:
        filters = filters.unflatten(0, (conv.groups, -1)).transpose(1, 2).flatten(0, 1)
    twin = copy.deepcopy(conv).double()
    twin.weight.copy_(filters)
    return twin


@seeded
@given(problems(), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_float_convolutions(problem, dtype):
    conv, x = problem
    expected = copy.deepcopy(conv).double()(x.to(dtype).double())
    residual = torch.randn(expected.shape).to(dtype)
    out = Conv2d.from_float(conv)(x.to(dtype), residual=residual, clamp=(-1, 2))
    torch.testing.assert_close(out, (expected + residual).clamp(-1, 2).to(dtype))
    assert out.is_contiguous(
        memory_format=torch.contiguous_format if x.is_contiguous() else torch.channels_last
    )


@seeded
@given(
    problems(),
    st.sampled_from(
        ["float16", "bfloat16", "int8", "uint8", "int4", "fp8_e4m3", "hifloat8", "mxfp4"]
    ),
)
def test_weights_in_every_format(problem, weights):
    conv, x = problem
    layer = Conv2d.from_float(conv, weights)
    torch.testing.assert_close(layer(x), exact(conv, layer)(x.double()).float())


@seeded
@given(problems())
def test_images_quantized_on_the_fly(problem):
    conv, x = problem
    x = x * torch.tensor([1, 50])[: len(x)].view(-1, 1, 1, 1)
    layer = Conv2d.from_float(conv, "int8", activations="int8")
    codes, scales, zeros = torch.ops.opsmith.quantize_rows_dynamically(x.flatten(1))
    rounded = ((codes - zeros[:, None]) * scales[:, None].double()).view(x.shape)
    torch.testing.assert_close(layer(x), exact(conv, layer)(rounded).float())


@seeded
@given(problems(), st.sampled_from(["int8", "uint8"]), st.sampled_from(["fp32", "rndnu"]))
def test_codes_to_codes(problem, kind, requantization):
    conv, x = problem
    dtype, layer = getattr(torch, kind), Conv2d.from_float(conv, kind)
    codes = functional.quantize(x, *functional.quantization_for(-2, 3, dtype), dtype)
    output = functional.quantization_for(-1, 3, dtype)
    out = layer.forward_static(codes, output, clamp=(-0.5, 2), requantization=requantization)
    expected = exact(conv, layer)(codes.dequantize().double()).clamp(-0.5, 2)
    assert out.codes.dtype == dtype
    assert (out.dequantize() - expected).abs().max() < 0.51 * output[0]


@seeded
@given(problems())
def test_the_gradient_reaches_the_input(problem):
    conv, x = problem
    ours, theirs = x.clone().requires_grad_(), x.double().requires_grad_()
    out = Conv2d.from_float(conv)(ours)
    gradient = torch.randn_like(out)
    out.backward(gradient)
    conv.double()(theirs).backward(gradient.double())
    torch.testing.assert_close(ours.grad, theirs.grad.float())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_the_forms_that_pytorch_takes():
    x = torch.randn(2, 4, 9, 8)
    for padding in ("same", "valid"):
        conv = nn.Conv2d(4, 6, (4, 3), padding=padding, dilation=(1, 2))
        for given_x in (x, x[0], x[:0], x[:, :, ::2], x[:1].expand(3, -1, -1, -1)):
            torch.testing.assert_close(Conv2d.from_float(conv)(given_x), conv(given_x))
    up = nn.ConvTranspose2d(4, 6, 3, 2, 1)
    torch.testing.assert_close(Conv2d.from_float(up)(x, (18, 15)), up(x, (18, 15)))


@torch.no_grad()
def test_a_batch_norm_folds():
    conv, norm, x = (
        nn.ConvTranspose2d(4, 6, 3, groups=2),
        nn.BatchNorm2d(6),
        torch.randn(2, 4, 5, 5),
    )
    for array in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        array.uniform_(0.5, 2)
    torch.testing.assert_close(Conv2d.from_float(conv, batch_norm=norm.eval())(x), norm(conv(x)))


@pytest.mark.parametrize("share", [0, 0.15, 1])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_sparse_weights(share, layout):
    conv, x = nn.Conv2d(37, 50, 1), torch.randn(2, 37, 9, 13).to(memory_format=layout)
    conv.weight.mul_(torch.rand_like(conv.weight) < share)
    layer = SparseConv2d(37, 50)
    layer.load_state_dict(SparseConv2d.from_float(conv).state_dict())
    torch.testing.assert_close(layer(x, clamp=(0, 1)), conv(x).clamp(0, 1))


def test_a_layer_is_saved_and_copied():
    layer, x = Conv2d.from_float(nn.Conv2d(5, 7, 3), "int8"), torch.randn(1, 5, 6, 6)
    fresh = Conv2d(5, 7, 3, weights="int8")
    fresh.load_state_dict(layer.state_dict())
    for twin in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda layer: layer(torch.ones(1, 4, 2, 9)),
            "height of 3 is larger than the padded image's 2",
        ),
        (lambda layer: layer(torch.ones(1, 5, 9, 9)), "x has 5 channels"),
        (lambda layer: layer(torch.ones(4, 9)), "x must be 4-dimensional"),
        (lambda layer: layer(torch.ones(1, 4, 9, 9).int()), "should be the same"),
        (lambda layer: layer(torch.ones(1, 4, 9, 9), clamp=(1, 0)), "min"),
        (lambda layer: layer(torch.ones(1, 4, 9, 9), residual=torch.ones(1, 6, 9, 9)), "residual"),
        (
            lambda layer: layer.forward_static(
                functional.quantize(torch.ones(1, 4, 3, 3), 1, 0), (1, 0)
            ),
            "int8 or uint8 weights",
        ),
        (lambda _: Conv2d.from_float(nn.Conv2d(1, 1, 3, padding_mode="reflect")), "padding_mode"),
        (lambda _: SparseConv2d.from_float(nn.Conv2d(1, 1, 3)), "is 1x1"),
        (lambda _: Conv2d(4, 6, 3)(torch.ones(1, 4, 9, 9)), "no weights yet"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(Conv2d.from_float(nn.Conv2d(4, 6, 3)))


@torch.no_grad()
def test_a_large_image_in_many_bands():
    conv, x = nn.Conv2d(24, 70, 3, padding=1), torch.randn(1, 24, 150, 700)
    expected = stock.conv2d(x, conv.weight, conv.bias, padding=1)
    torch.testing.assert_close(Conv2d.from_float(conv)(x), expected)
