import itertools

import pytest
import torch

import opsmith
from support import gpu

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# Inputs and output. int32 inputs are four int8 each.
TYPES = [
    *[(t, t) for t in (F32, torch.float64, torch.complex64, torch.complex128, F16, BF16)],
    (F16, F32),
    (BF16, F32),
    (torch.int8, torch.int32),
    (torch.int32, torch.int32),
]


def matrix(dtype, *shape, transposed=False):
    if transposed:
        return matrix(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def assert_product(a, b, c, out_dtype, **options):
    tolerance = 0 if out_dtype == torch.int32 else torch.finfo(out_dtype).eps
    tolerance *= 1 if out_dtype in (F16, BF16) else 8 * a.size(-1) + 8
    options |= {"out_dtype": out_dtype, "int8x4": a.dtype == torch.int32}
    gpu.assert_as_on_cpu(lambda *m: opsmith.gemm(*m, **options), a, b, c, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES)
def test_every_type_and_transpose_in_a_batch(dtype, out_dtype):
    for a_turned, b_turned in itertools.product((False, True), repeat=2):
        a = matrix(dtype, 3, 70, 71, transposed=a_turned)
        b = matrix(dtype, 71, 33, transposed=b_turned)
        a, b = a.conj() if a_turned else a, b.conj() if b_turned else b
        c = matrix(out_dtype, 3, 70, 33, transposed=a_turned)
        assert_product(a, b, c, out_dtype, alpha=2 - 1j if dtype.is_complex else 2, beta=-3)


@pytest.mark.parametrize(("dtype", "out_dtype"), [TYPES[0], *TYPES[4:6], *TYPES[8:]])
def test_large_tiles(dtype, out_dtype):
    turned = dtype in (F16, torch.int32)
    count, k = 70 if gpu.REAL else 2, 67 if dtype == torch.int8 else 19
    a = matrix(dtype, count, 131, k, transposed=turned)
    b = matrix(dtype, count, k, 70, transposed=turned)
    assert_product(a, b, None, out_dtype)


def test_what_a_zero_factor_multiplies_is_not_read():
    good, bad = torch.randn(5, 5), torch.full((5, 5), torch.nan)
    assert_product(good, good, bad, F32, beta=0)
    assert_product(bad, bad, good, F32, alpha=0, beta=2)
    assert_product(good[:, :0], good[:0], good, F32, alpha=torch.inf, beta=2)


@pytest.mark.parametrize("dtype", [F32, torch.int8])
def test_strided_operands_and_an_output_in_place_with_gaps(dtype):
    def add_product(a, b, whole):
        c = whole[1:, ::2].T
        opsmith.gemm(a[1::2, 1:], b[::3, :1].expand(-1, 9), c, beta=1, out=c)
        return whole

    whole = matrix(F32 if dtype == F32 else torch.int32, 10, 14)
    gpu.assert_as_on_cpu(
        add_product, matrix(dtype, 14, 12), matrix(dtype, 33, 2), whole, tolerance=1e-5
    )


def test_lists_of_products_and_gradients():
    def products(a, b):
        opsmith.gemm(a[0], b[0]).square().sum().backward()
        with torch.no_grad():
            return opsmith.gemm_batch(a, b), a[0].grad, b[0].grad

    a = [torch.randn(m, k, requires_grad=True) for m, k in [(3, 4), (0, 2), (65, 1)]]
    b = [torch.randn(each.size(1), 6, requires_grad=True) for each in a]
    gpu.assert_as_on_cpu(products, a, b, tolerance=1e-4)


def small_integers(dtype, rows, columns, transposed, padding=16):
    """Their sums are exact in every type and in any order. Lines are `padding` elements apart."""
    if transposed:
        return small_integers(dtype, columns, rows, False, padding).T
    whole = torch.randint(-9, 10, (rows, -(-columns // padding) * padding)).to(dtype)
    whole[:, columns:] = torch.nan if dtype.is_floating_point else 99
    return whole[:, :columns]


def assert_exact(a, b, c=None, **options):
    sums = torch.int32 if a.dtype == torch.int8 else F32
    options = {"out_dtype": sums, **options}
    exact = options.get("alpha", 1) * (a.double() @ b.double())
    exact += 0 if c is None else options["beta"] * c.double()
    actual = gpu.on_gpu(lambda *m: opsmith.gemm(*m, **options), a, b, c)
    assert torch.equal(actual, exact.to(options["out_dtype"]))


# Each tile width has a shape that is given to it, by an H100 and by the emulator.
SHAPES = [(117, 59, 713), (1400, 1391, 333), (2000, 2045, 650)]
if not gpu.REAL:
    SHAPES = [(117, 59, 713), (101, 251, 141), (125, 509, 77)]


@pytest.mark.parametrize("dtype", [F16, BF16, torch.int8])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_tensor_cores_are_exact_in_every_layout_with_ragged_edges(dtype, m, n, k):
    for a_turned, b_turned in itertools.product((False, True), repeat=2):
        assert_exact(small_integers(dtype, m, k, a_turned), small_integers(dtype, k, n, b_turned))


@pytest.mark.parametrize(("dtype", "out_dtype"), [*TYPES[4:8], TYPES[8]])
@pytest.mark.parametrize("n", [72, 73])
def test_tensor_cores_scale_add_and_round(dtype, out_dtype, n):
    a, b = small_integers(dtype, 140, 40, False), small_integers(dtype, 40, n, True)
    c = small_integers(out_dtype, 140, n, False, padding=1)
    assert_exact(a, b, c, alpha=2, beta=-3, out_dtype=out_dtype)


@pytest.mark.parametrize("dtype", [F16, torch.int8])
def test_operands_that_tensor_cores_cannot_read_are_packed(dtype):
    a = small_integers(dtype, 3 * 70, 150, False, padding=1).unflatten(0, (3, 70))
    b = small_integers(dtype, 150, 200, False)
    assert_exact(a[:, :, 1:], b[1:, 1:67])
    assert_exact(a[:1, :, ::2], b[::2, ::3].expand(2, -1, -1))
    assert_exact(a[0, :1].expand(70, -1), b[:, :1].expand(-1, 66))


def test_int8_sums_wrap_around():
    a = torch.full((1, 2**17 + 128), -128, dtype=torch.int8)
    if gpu.REAL:
        assert gpu.on_gpu(opsmith.gemm, a, a.T).item() == -(2**31) + 2**21
    a = a[:, :512].expand(16, -1)
    assert gpu.on_gpu(lambda *m: opsmith.gemm(*m, alpha=257), a, a.T).eq(-(2**31) + 2**23).all()
