import concurrent.futures

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opsmith import fft

KINDS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def signal(kind, shape, double=False):
    real = kind in ("rfft", "ihfft")
    dtypes = (torch.float32, torch.float64) if real else (torch.complex64, torch.complex128)
    return torch.randn(shape, dtype=dtypes[double])


def assert_within_bound(out, exact, points):
    bound = 4 * torch.finfo(out.dtype).eps * max(1, np.log2(points)) ** 0.5
    assert out.shape == exact.shape
    assert np.linalg.norm((out.numpy() - exact).ravel()) <= bound * np.linalg.norm(exact.ravel())


def widened(x):
    return x.numpy().astype(np.clongdouble if x.is_complex() else np.longdouble)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", KINDS[:4])
def test_every_kind_of_length_against_long_double(kind, double):
    torch.manual_seed(0)
    longer = [
        256,
        258,
        360,
        512,
        514,
        1000,
        1024,
        2021,
        2209,
        4096,
        4099,
        8198,
        15625,
        65536,
        65537,
    ]
    for length in [*range(1, 130), *longer, 3 * 2**16]:
        x = signal(kind, (19 if length < 3000 else 2, length), double)
        out = getattr(fft, kind)(x, length)
        assert_within_bound(out, getattr(scipy.fft, kind)(widened(x), length), length)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([None, "backward", "ortho", "forward"]),
    st.booleans(),
    st.data(),
)
def test_axes_sizes_and_strides(kind, norm, double, data):
    shape = data.draw(st.lists(st.sampled_from([2, 3, 8, 17, 53, 300]), min_size=1, max_size=4))
    assume(np.prod(shape) < 200000)
    order, axes = (data.draw(st.permutations(range(len(shape)))) for _ in "ab")
    x = signal(kind, (*shape, data.draw(st.integers(1, 2))), double)[..., -1].permute(order)
    axes = axes[: data.draw(st.integers(1, 3))]
    sizes = data.draw(st.none() | st.tuples(*[st.sampled_from([1, 6, 7, 40])] * len(axes)))
    before = x.clone()
    out = getattr(fft, kind + "n")(x, sizes, axes, norm)
    assert torch.equal(x, before)
    assert_within_bound(
        out, getattr(scipy.fft, kind + "n")(widened(x), sizes, axes, norm), out.numel()
    )


@pytest.mark.parametrize("name", [name for name in fft.__all__ if name.rstrip("2n") in KINDS])
def test_defaults_and_gradients_are_pytorchs(name):
    ours, theirs = getattr(fft, name), getattr(torch.fft, name)
    for shape in [(2, 3, 4), (3, 5)]:
        x = signal(name.rstrip("2n"), shape, double=True).requires_grad_()
        torch.testing.assert_close(ours(x), theirs(x))
        assert torch.autograd.gradcheck(ours, x)
    size = 7 if name in KINDS else (2, 7)
    assert torch.autograd.gradcheck(lambda x: ours(x, size, norm="ortho"), x)
    assert torch.autograd.gradgradcheck(ours, x)


def test_other_dtypes_and_lazy_conjugates():
    x = torch.randint(-9, 9, (3, 20))
    for dtype in (torch.float16, torch.bfloat16, torch.int64, torch.float32):
        torch.testing.assert_close(fft.fft(x.to(dtype)), torch.fft.fft(x))
        torch.testing.assert_close(fft.rfft(x.to(dtype)), torch.fft.rfft(x))
    z = signal("fft", (3, 20))
    torch.testing.assert_close(fft.fft(z.conj()), torch.fft.fft(z.conj()))
    torch.testing.assert_close(fft.rfft(z.conj().imag), torch.fft.rfft(-z.imag))


def test_empty_batches():
    assert fft.fft(torch.ones(0, 8)).shape == (0, 8)
    assert fft.irfft2(torch.ones(2, 0, 4, 5)).shape == (2, 0, 4, 8)
    assert torch.equal(fft.rfft(torch.ones(2, 0), 4), torch.zeros(2, 3, dtype=torch.complex64))


@pytest.mark.parametrize("shape", [(40, 64), (3, 3000), (3000, 9), (5, 67)])
def test_in_place_leaves_the_gaps(shape):
    whole = signal("fft", (*shape, 2))
    x, expected = whole[..., 0], torch.stack([fft.fft2(whole[..., 0]), whole[..., 1]], -1)
    assert fft.fft2(x, out=x) is x
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-3)
    assert torch.equal(fft.rfft(x.real, out=torch.empty(0, dtype=x.dtype)), fft.rfft(x.real))


def test_python_threads_share_plans():
    signals = [signal("fft", (5, 100 + i % 80)) for i in range(400)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(fft.fft, signals), map(fft.fft, signals)))


def test_it_compiles_and_passes_opcheck():
    def smooth(x):
        return fft.irfft2(fft.rfft2(x, norm="ortho") / 2, x.shape)

    x = torch.randn(6, 9, requires_grad=True)
    assert torch.equal(torch.compile(smooth, fullgraph=True, backend="aot_eager")(x), smooth(x))
    torch.library.opcheck(torch.ops.opsmith.fft, (x, [1, 0], False, "ortho", 6))
    torch.library.opcheck(
        torch.ops.opsmith.fft_in_place, (signal("fft", (4, 6)), [0], True, "forward")
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fft.fft(x, 0), "at least 1"),
        (lambda x: fft.fft(x[:, :0]), "each length must be from 1"),
        (lambda x: fft.irfft(x[:, :1]), "at least 1"),
        (lambda x: fft.fft(x, norm="none"), "norm must be one of"),
        (lambda x: fft.fft(x, dim=2), "no axis 2"),
        (lambda x: fft.fftn(x, dim=(0, -2)), "named twice"),
        (lambda x: fft.fftn(x, (3,), (0, 1)), "s and dim"),
        (lambda x: fft.rfft(x.cfloat()), "takes real numbers"),
        (lambda x: fft.fft(x, out=x), "the result is torch.complex64"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.ones(3, 4))
