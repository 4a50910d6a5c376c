import hypothesis.strategies as st
import pytest
import torch
from hypothesis import example, given

import opsmith

# Input and output. With int8x4 below, these are the rows of rocBLAS's table.
TYPES = [
    *(
        (t, t)
        for t in (
            torch.float,
            torch.double,
            torch.cfloat,
            torch.cdouble,
            torch.half,
            torch.bfloat16,
        )
    ),
    (torch.half, torch.float),
    (torch.bfloat16, torch.float),
    (torch.int8, torch.int32),
]
LAYOUTS = st.sampled_from(["plain", "transposed", "conjugated", "padded", "scattered"])
SIZES = st.one_of(st.integers(0, 40), st.sampled_from([1, 64, 131, 300, 530]))


def matrix(shape, dtype, layout="plain"):
    if layout in ("transposed", "conjugated"):
        stored = matrix((*shape[:-2], shape[-1], shape[-2]), dtype)
        return stored.mT if layout == "transposed" else stored.mH
    if layout != "plain":
        wide = matrix((*shape[:-1], 2 * shape[-1] + 1), dtype)
        return wide[..., 1 : shape[-1] + 1] if layout == "padded" else wide[..., 1::2]
    if dtype in (torch.int8, torch.int32):
        return torch.randint(-128, 128, shape, dtype=dtype)
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES)
@given(
    st.tuples(SIZES, SIZES, SIZES),
    st.tuples(*[LAYOUTS] * 4),
    st.sampled_from([0, 1, -3]),
    st.sampled_from([0, 1, 2]),
)
@example((1, 300, 530), ("plain", "transposed", "plain", "plain"), 1, 0)
@example((300, 1, 530), ("plain",) * 4, 1, 1)
@example((2, 300, 530), ("plain",) * 4, -3, 2)
def test_products_are_within_the_error_bound(dtype, out_dtype, sizes, layouts, alpha, beta):
    m, n, k = sizes
    a, b = matrix((m, k), dtype, layouts[0]), matrix((k, n), dtype, layouts[1])
    c, out = (matrix((m, n), out_dtype, layout) for layout in layouts[2:])
    if dtype.is_complex:
        alpha, beta = alpha * (1 - 0.5j), beta * (0.25 + 1j)
    opsmith.gemm(a, b, c, alpha=alpha, beta=beta, out=out)

    a, b, c, out = (
        t.to(torch.cdouble if dtype.is_complex else torch.double) for t in (a, b, c, out)
    )
    exact = alpha * a @ b + beta * c
    bound = torch.zeros(())
    if dtype != torch.int8:
        roundoff = min(torch.finfo(dtype).eps, 2**-23) * (2 if dtype.is_complex else 0.5)
        bound = (k + 2) * roundoff * (abs(alpha) * a.abs() @ b.abs() + abs(beta) * c.abs())
        bound += exact.abs().clamp(min=torch.finfo(out_dtype).tiny) * torch.finfo(out_dtype).eps / 2
    assert ((out - exact).abs() <= bound).all()


@given(SIZES, SIZES, st.integers(0, 140), LAYOUTS, LAYOUTS)
def test_four_int8_to_a_word(m, n, words, left, right):
    a, b = matrix((m, words), torch.int32, left), matrix((words, n), torch.int32, right)
    a.random_(-(2**31), 2**31), b.random_(-(2**31), 2**31)
    plain_a, plain_b = (
        torch.stack([(t >> s).char() for s in (0, 8, 16, 24)], 2).flatten(1) for t in (a, b.T)
    )
    assert torch.equal(
        opsmith.gemm(a, b, int8x4=True).double(), plain_a.double() @ plain_b.double().T
    )


def test_integer_sums_never_saturate_and_wrap_at_32_bits():
    k = 2**17 + 8
    a = torch.tensor([[-128], [127]], dtype=torch.int8).expand(2, k)
    exact = torch.tensor([[128 * 128, -128 * 127], [-128 * 127, 127 * 127]]) * k
    assert torch.equal(opsmith.gemm(a, a.T), exact.int())
    assert torch.equal(opsmith.gemm(a, a.T, alpha=2**31 - 1), (exact * (2**31 - 1)).int())


@pytest.mark.parametrize("dtype", [torch.float, torch.half, torch.double, torch.cfloat])
def test_what_a_zero_factor_multiplies_is_not_read(dtype):
    poison, ones = torch.full((3, 3), torch.nan, dtype=dtype), torch.ones(3, 3, dtype=dtype)
    assert torch.equal(opsmith.gemm(ones, ones, poison), 3 * ones)
    assert torch.equal(opsmith.gemm(poison, poison, ones, alpha=0, beta=2), 2 * ones)
    assert torch.equal(opsmith.gemm(poison, poison, poison, alpha=0), 0 * ones)
    assert torch.equal(opsmith.gemm(ones[:, :0], ones[:0], ones, alpha=torch.inf, beta=2), 2 * ones)
    c = torch.full((3, 3), -0.0, dtype=dtype)
    assert opsmith.gemm(poison, poison, c, alpha=0, beta=1, out=c).real.signbit().all()


def test_only_the_outputs_elements_are_written_and_it_may_be_an_input():
    a, b, whole = torch.randn(7, 5), torch.randn(5, 5), torch.full((9, 9), 7.0)
    out = whole[1:8, 2:7]
    opsmith.gemm(a, b, out, beta=1, out=out)
    torch.testing.assert_close(whole, torch.nn.functional.pad(a @ b, (2, 2, 1, 1)) + 7)
    expected = a @ b
    torch.testing.assert_close(opsmith.gemm(a, b, out=a), expected)


@pytest.mark.parametrize("size", [3, 150])
@pytest.mark.parametrize(
    "batches", [((5,), (5,), (5,)), ((), (5,), (1,)), ((1,), (), (4,)), ((0,), (), ())]
)
def test_batches_and_shared_matrices(batches, size):
    a, b, c = (torch.randn(*batch, size, size, dtype=torch.double) for batch in batches)
    torch.testing.assert_close(opsmith.gemm(a, b.mT, c, alpha=2, beta=3), 2 * a @ b.mT + 3 * c)


def test_a_batch_of_separate_matrices():
    shapes = [(3, 4, 5), (0, 2, 2), (300, 200, 100), (1, 70, 9)]
    a, b, c = zip(
        *([torch.randn(s).double() for s in ((m, k), (k, n), (m, n))] for m, n, k in shapes),
        strict=True,
    )
    expected = [x @ y - z for x, y, z in zip(a, b, c, strict=True)]
    torch.testing.assert_close(opsmith.gemm_batch(a, b, c, beta=-1), expected)
    with pytest.raises(RuntimeError, match=r"cannot multiply .*, in product 1"):
        opsmith.gemm_batch(a[:2], [b[0], b[2]])


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_gradients(dtype):
    a, b, c = (torch.randn(s, dtype=dtype, requires_grad=True) for s in ((2, 3, 4), (5, 4), (3, 5)))
    alpha, beta = (1 + 2j, 3 - 1j) if dtype.is_complex else (2, 3)
    for product in (
        lambda a, b, c: opsmith.gemm(a, b.mH, c, alpha=alpha, beta=beta),
        lambda a, b, c: opsmith.gemm(a.conj(), b.mT),
    ):
        assert torch.autograd.gradcheck(product, (a, b, c))
        assert torch.autograd.gradgradcheck(product, (a, b, c))


def test_it_compiles_and_passes_opcheck():
    a, b, c = torch.randn(2, 3, 4), torch.randn(4, 5), torch.randn(3, 5)

    def products(a):
        return (
            opsmith.gemm(a, b),
            opsmith.gemm(a, b, c, beta=2),
            opsmith.linear(a, b.T, c[0], clamp=(0, None)),
        )

    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    for x in (a, a.clone().requires_grad_()):
        torch.testing.assert_close(compiled(x), products(x))
    ops = torch.ops.opsmith
    torch.library.opcheck(ops.gemm, (a.clone().requires_grad_(), b, c, 2.0, 1.0))
    torch.library.opcheck(ops.gemm, (a.char(), b.char()))
    torch.library.opcheck(ops.gemm_into, (c.clone(), a[0], b))
    torch.library.opcheck(ops.gemm_batch, ([a, c], [b, b.T], [], 1.0, 0.0, torch.half))
    torch.library.opcheck(ops.linear_unpacked, (a, b.T, None, None, 0.0, None, torch.half))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2, 3)), {}, r"a of shape \[2, 3\] cannot multiply b"),
        ((torch.ones(3), torch.ones(3, 3)), {}, "a must be a matrix or a batch"),
        ((torch.ones(2, 1, 1), torch.ones(3, 1, 1)), {}, "b must be a matrix or a batch of 2"),
        ((torch.ones(1, 1), torch.ones(1, 1).half()), {}, "one dtype, got float32 and float16"),
        ((torch.ones(1, 1).long(),) * 2, {}, "must be float, complex or int8, got int64"),
        ((torch.ones(1, 1),) * 2, {"beta": 1}, "c is needed"),
        ((torch.ones(1, 1),) * 2, {"alpha": 1j}, "alpha must be real"),
        ((torch.ones(1, 1),) * 2, {"out_dtype": torch.double}, "the output must be float32"),
        ((torch.ones(1, 1).char(),) * 2, {"alpha": 0.5}, "alpha must be an int32"),
        ((torch.ones(2, 2),) * 2, {"out": torch.ones(2).expand(2, 2)}, "must not overlap itself"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, options, message):
    with pytest.raises(RuntimeError, match=message):
        opsmith.gemm(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(("m", "k", "n"), [(600, 300, 130), (530, 1100, 2100), (13, 1100, 70)])
def test_large_products_of_whole_numbers_are_exact(dtype, m, k, n):
    a, b = (torch.randn(rows, k, dtype=dtype).mul(3) for rows in (m, n))
    for matrix in (a, b):
        (torch.view_as_real(matrix) if matrix.is_complex() else matrix).round_()
    assert torch.equal(opsmith.gemm(a, b.T), a @ b.T)
