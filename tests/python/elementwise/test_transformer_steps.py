"""Norms, attention, rotary embedding, gather and 1-D convolution, against PyTorch in float64."""

import math

import pytest
import torch
from torch.nn import functional as stock
from torch.testing import assert_close

from opsmith import functional as f

FLOATS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_float = pytest.mark.parametrize("dtype", FLOATS)


def check(found, expected, dtype):
    assert found.dtype == dtype
    assert_close(found.double(), expected, rtol=FLOATS[dtype], atol=FLOATS[dtype])


def wide(*tensors):
    return [x.double() for x in tensors]


@each_float
@pytest.mark.parametrize("shape", [(37,), (5, 37)])
def test_layer_and_rms_norms(dtype, shape):
    x, residual = (torch.randn(3, 5, 37).to(dtype) for _ in "ab")
    weight, bias = (torch.randn(shape).to(dtype) for _ in "ab")
    total = x.double() + residual.double()
    check(f.layer_norm(x, shape), stock.layer_norm(x.double(), shape), dtype)
    out, summed = f.layer_norm(x, shape, weight, bias, 0.1, residual=residual)
    check(out, stock.layer_norm(total, shape, *wide(weight, bias), 0.1), dtype)
    check(summed, total, dtype)
    out = f.rms_norm(x, shape, weight, residual=residual)[0]
    check(out, stock.rms_norm(total, shape, weight.double()), dtype)


@each_float
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_group_norm(dtype, form):
    x, residual = (torch.randn(2, 12, 30, 21).to(dtype, memory_format=form) for _ in "ab")
    weight, bias = torch.randn(2, 12)
    out = f.group_norm(x, 3, weight, bias, residual=residual)[0]
    assert out.is_contiguous(memory_format=form)
    check(out, stock.group_norm(sum(wide(x, residual)), 3, *wide(weight, bias)), dtype)


def test_a_large_mean_does_not_cancel_the_variance():
    x = 1000 + torch.randn(2, 8, 500)
    assert_close(
        f.layer_norm(x, 500).double(), stock.layer_norm(x.double(), [500]), rtol=0, atol=1e-3
    )
    assert_close(f.group_norm(x, 2).double(), stock.group_norm(x.double(), 2), rtol=0, atol=1e-3)


@each_float
@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
def test_attention(dtype, mask):
    query, key, value = (
        torch.randn(shape).to(dtype) for shape in ((2, 6, 70, 20), (2, 2, 300, 20), (2, 2, 300, 9))
    )
    masks = {
        "bool": torch.rand(2, 1, 70, 300) < torch.rand(70, 1).round(),
        "float": torch.randn(300).to(dtype),
    }
    given = masks.get(mask)
    options = {"is_causal": mask == "causal", "enable_gqa": True}
    exact = given.double()[None] if mask == "float" else given
    expected = stock.scaled_dot_product_attention(*wide(query, key, value), exact, **options)
    check(f.scaled_dot_product_attention(query, key, value, given, **options), expected, dtype)


@each_float
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(dtype, interleaved):
    x, angles = torch.randn(2, 7, 3, 26).to(dtype).transpose(1, 2), torch.randn(7, 10)
    pairs = x[..., :20].double().unflatten(3, (10, 2) if interleaved else (2, 10))
    pairs = pairs if interleaved else pairs.mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles).exp())
    expected = torch.cat(
        [(turned if interleaved else turned.mT).flatten(3), x[..., 20:].double()], 3
    )
    by_column = angles.repeat_interleave(2, 1) if interleaved else angles.repeat(1, 2)
    for each in (angles, by_column):
        found = f.rotary_embedding(x, each.cos(), each.sin(), interleaved=interleaved, columns=20)
        check(found, expected, dtype)


@each_float
@pytest.mark.parametrize("settings", [(), (2, 3, 1, 2), (1, "same", 2), ([3], [1])])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv1d(dtype, settings):
    groups = settings[3] if len(settings) > 3 else 1
    x, weight, bias = (
        t.to(dtype)
        for t in (torch.randn(2, 6, 31), torch.randn(10, 6 // groups, 4) / 4, torch.randn(10))
    )
    expected = stock.conv1d(*wide(x, weight, bias), *settings)
    check(f.conv1d(x, weight, bias, *settings), expected, dtype)
    check(
        f.conv1d(x[0], weight, bias, *settings, activation="gelu"), stock.gelu(expected[0]), dtype
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int32, torch.complex128])
def test_gather(dtype):
    x = (9 * torch.randn(4, 5, 6)).int().to(dtype).transpose(0, 2)
    for shape in ((6, 9, 4), (1, 3, 1), (6, 0, 1)):
        index = torch.randint(5, shape)
        assert torch.equal(f.gather(x, -2, index.int()), x.take_along_dim(index, 1))


@pytest.mark.parametrize("name", ["exp", "log", "erf", "gelu", "pow"])
def test_functions_at_their_special_values(name):
    x = torch.tensor(
        [0, -0.0, 1, -1, 2.5, -3, 1e-42, 88.7, 89, -103, -200, math.inf, -math.inf, math.nan]
    )
    arguments = (x[:, None], x) if name == "pow" else (x[x.isfinite()],) if name == "gelu" else (x,)
    expected = getattr(stock if name == "gelu" else torch, name)(*wide(*arguments)).float()
    assert_close(
        getattr(f, name)(*arguments),
        expected,
        rtol=1e-6,
        atol=1e-7 if name == "gelu" else 2e-45,
        equal_nan=True,
    )


X = torch.zeros(2, 4, 3, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f.layer_norm(X, 5), "does not end in"),
        (lambda: f.layer_norm(X, 6, torch.ones(5)), r"weight must have shape \[6\]"),
        (lambda: f.rms_norm(X, 6, residual=X[0]), "residual must have shape"),
        (lambda: f.group_norm(X, 3), "3 groups cannot share 4 channels"),
        (lambda: f.scaled_dot_product_attention(X, X[:, :2], X[:, :2]), "need enable_gqa"),
        (lambda: f.scaled_dot_product_attention(X, X, X, X), "does not broadcast"),
        (lambda: f.scaled_dot_product_attention(X, X, X, dropout_p=0.1), "for inference"),
        (lambda: f.rotary_embedding(X, X[..., :2], X[..., :2]), "must have 3 or 6"),
        (lambda: f.gather(X, 1, torch.full((1, 1, 1, 1), 4)), "is 4, but there are 4"),
        (lambda: f.gelu(X, "fast"), "'none' or 'tanh'"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
