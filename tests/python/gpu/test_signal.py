import pytest
import torch

from opsmith import fft
from opsmith.random import Generator
from support import gpu


@pytest.mark.parametrize("length", [1, 2, 17, 64, 210, 143, 1024, 1031, 2310, 4096])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_transforms_of_every_kind_of_length(length, dtype):
    x, eps = torch.randn(3, length, dtype=dtype), torch.finfo(dtype).eps
    for name in ("fft", "ifft", "rfft", "irfft"):
        given = x.real if name == "rfft" else x
        out = gpu.on_gpu(getattr(fft, name), given, length)
        exact = getattr(torch.fft, name)(
            given.to(torch.promote_types(given.dtype, torch.float64)), length
        )
        assert (out - exact).norm() <= 4 * eps * length.bit_length() ** 0.5 * exact.norm()


def test_several_axes_in_place_and_gradients():
    def transforms(x):
        spectrum = fft.rfftn(x, dim=(0, 2), norm="ortho")
        fft.irfft2(spectrum * spectrum).sum().backward()
        copy = spectrum.detach().clone()
        return fft.ifftn(copy, out=copy), x.grad

    x = torch.randn(6, 40, 19, dtype=torch.float64).transpose(0, 1).requires_grad_()
    gpu.assert_as_on_cpu(transforms, x, tolerance=1e-12)


@pytest.mark.parametrize("method", ["uniform_", "normal_", "log_normal_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_random_numbers_are_the_cpus(method, dtype):
    for offset in (0, 1, 2, 2**34 - 5):
        generators = [Generator(2**40 + 1, subsequence=2**33, offset=offset) for _ in "ab"]
        for x in (torch.empty(3001, dtype=dtype), torch.empty(5, 7, dtype=dtype).T):
            out = gpu.on_gpu(getattr(generators[0], method), x, 0.25, 2)
            assert torch.equal(out, getattr(generators[1], method)(x, 0.25, 2))


def test_other_distributions_say_that_they_have_no_kernel():
    with pytest.raises(RuntimeError, match="only Philox has a GPU kernel"):
        gpu.on_gpu(Generator(1).poisson_, torch.empty(4), 3)
