import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as stock

from opsmith import functional as ours
from opsmith.nn import Conv2d, SparseConv2d

ops = torch.ops.opsmith
seeded = settings(max_examples=60, derandomize=True, deadline=None)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
UNARY = (
    "abs ceil elu floor hardsigmoid hardswish leaky_relu neg relu round rsqrt sigmoid silu sqrt "
    "square tanh trunc"
)
BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "minimum", "maximum")},
    "squared_difference": lambda a, b: (a - b).square(),
    "prelu": lambda a, b: torch.where(a < 0, a * b, a),
}


@st.composite
def tensors(draw, shape=None, dtype=None):
    """Permuted, and with gaps."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    if shape is None:
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 17, 40]), max_size=4))
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2]))
    stored = 3 * torch.randn(*[shape[axis] for axis in order], step)
    values = stored.to(dtype or draw(st.sampled_from(FLOATS)))[..., 0]
    return values.permute([order.index(axis) for axis in range(len(shape))])


def images():
    sizes = st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 16, 70]), st.integers(5, 12), st.integers(5, 12)
    )
    return sizes.flatmap(tensors)


def assert_rounds(out, exact):
    torch.testing.assert_close(out, exact.to(out.dtype), equal_nan=True)


def coded(x, dtype=torch.int8):
    return ours.quantize(x, *ours.quantization_for(-5, 7, dtype), dtype)


def assert_nearest(out, exact):
    limits = torch.iinfo(out.codes.dtype)
    wanted = (exact / out.scale + out.zero_point).nan_to_num(-1000).clamp(limits.min, limits.max)
    assert out.codes.shape == exact.shape
    assert (out.codes - wanted).abs().max() < 0.501


@pytest.mark.parametrize("name", UNARY.split())
@settings(seeded, max_examples=12)
@given(tensors(), st.sampled_from([torch.int8, torch.uint8]))
def test_unary(name, x, code):
    exact = getattr(stock, name, None) if not hasattr(torch, name) else getattr(torch, name)
    assert_rounds(getattr(ours, name)(x), exact(x.double()))
    codes = coded(x, code)
    assert_nearest(ours.clamp(codes, -1, 2), codes.dequantize().clamp(-1, 2))
    assert_nearest(getattr(ours, name)(codes, output=(0.03, 9)), exact(codes.dequantize().double()))


@pytest.mark.parametrize("name", BINARY)
@settings(seeded, max_examples=25)
@given(tensors(), st.data())
def test_binary_with_broadcasting(name, a, data):
    shape = [n if data.draw(st.booleans()) else 1 for n in a.shape[data.draw(st.integers(0, 2)) :]]
    b, function, exact = data.draw(tensors(shape, a.dtype)), getattr(ours, name), BINARY[name]
    assert_rounds(function(a, b, clamp=(-4, 5)), exact(a.double(), b.double()).clamp(-4, 5))
    assert_rounds(function(b, a), exact(b.double(), a.double()))
    assert_rounds(function(a, 0.3), exact(a.double(), torch.tensor(0.3).double()))
    assert_rounds(function(-2, a), exact(torch.tensor(-2.0).double(), a.double()))
    a, b = coded(a), coded(b, torch.uint8)
    assert_nearest(
        function(a, b, output=(0.11, -3)), exact(a.dequantize().double(), b.dequantize().double())
    )


@seeded
@given(tensors(), st.data())
def test_reductions(x, data):
    axes = sorted(data.draw(st.sets(st.integers(0, x.dim() - 1)))) if x.dim() else []
    keep = data.draw(st.booleans())
    for name in ("sum", "mean", "amin", "amax"):
        exact = getattr(torch, name)(x.double(), axes, keep)
        out = getattr(ours, name)(x, axes, keep)
        slack = 1e-6 * (x.numel() / out.numel()) ** 0.5 * 30
        torch.testing.assert_close(
            out, exact.to(x.dtype), rtol=torch.finfo(x.dtype).eps, atol=slack
        )
        assert_nearest(
            getattr(ours, name)(coded(x), axes, keep),
            getattr(torch, name)(coded(x).dequantize().double(), axes, keep),
        )
    assert all(
        map(torch.equal, ours.aminmax(x, axes, keep), (x.amin(axes, keep), x.amax(axes, keep)))
    )


@seeded
@given(tensors(), st.integers(-4, 3))
def test_softmax(x, axis):
    assume(-x.dim() <= axis < x.dim())
    assert_rounds(ours.softmax(x, axis), x.double().softmax(axis))
    assert_nearest(
        ours.softmax(coded(x, torch.uint8), axis),
        coded(x, torch.uint8).dequantize().double().softmax(axis),
    )


@seeded
@given(
    images(), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.booleans()
)
def test_pooling(x, size, stride, padding, ceil_mode, flag):
    window, exact = ((size, 3), (stride, 2), (min(padding, size // 2), 1)), x.double()
    dilation = (1, 1 + flag)
    largest, indices = stock.max_pool2d(exact, *window, dilation, ceil_mode, return_indices=True)
    assert_rounds(ours.max_pool2d(x, *window, dilation, ceil_mode), largest)
    out, found = ours.max_pool2d_with_indices(x, *window, dilation, ceil_mode)
    assert torch.equal(found.long(), indices)
    spread = (
        torch.zeros(*x.shape[:2], x[0, 0].numel())
        .double()
        .scatter_(2, indices.flatten(2), largest.flatten(2))
    )
    assert_rounds(ours.max_unpool2d(out, found, x.shape[2:]), spread.view(x.shape))
    assert_rounds(
        ours.avg_pool2d(x, *window, ceil_mode, flag),
        stock.avg_pool2d(exact, *window, ceil_mode, flag),
    )
    assert_rounds(ours.global_avg_pool2d(x), exact.mean((2, 3), True))
    codes = coded(x, torch.uint8 if flag else torch.int8)
    exact = codes.dequantize().double()
    assert_nearest(ours.max_pool2d(codes, *window), stock.max_pool2d(exact, *window))
    assert_nearest(
        ours.avg_pool2d(codes, *window, output=(0.02, 5)), stock.avg_pool2d(exact, *window)
    )


@seeded
@given(images(), st.tuples(st.integers(1, 30), st.integers(1, 30)), st.booleans())
def test_resizing(x, size, corners):
    def exact(image):
        return stock.interpolate(image.double(), size, mode="bilinear", align_corners=corners)

    assert_rounds(ours.resize_bilinear(x, size, corners), exact(x))
    assert_nearest(ours.resize_bilinear(coded(x), size, corners), exact(coded(x).dequantize()))


@seeded
@given(
    tensors(),
    st.sampled_from([torch.uint8, torch.int16, torch.float32, torch.int64, torch.complex128]),
    st.data(),
)
def test_moving_elements(x, dtype, data):
    x, order = x.abs().to(dtype), data.draw(st.permutations(range(x.dim())))
    if order:
        out = ours.permute(x, order)
        assert out.is_contiguous()
        assert torch.equal(out, x.permute(order))
    amounts = [data.draw(st.integers(0, 3)) for _ in range(2 * min(x.dim(), 3))]
    assert torch.equal(ours.pad(x, amounts, 7), stock.pad(x, amounts, value=7))
    assert torch.equal(ours.copy_(x.new_empty(2, *x.shape), x), x.expand(2, *x.shape))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.int8, torch.half, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
def test_shuffles(layout, dtype, name):
    # Rows shorter than a vector, with a part of one, and long enough for threads to share.
    for factor, depth, height, width in [
        (3, 4, 2, 3),
        (2, 1, 1, 3),
        (2, 19, 3, 17),
        (4, 5, 2, 21),
        (2, 1, 1, 9001),
    ]:
        shape = (2, depth * factor**2, height * factor, width * factor)
        x = torch.randint(-128, 128, shape).to(dtype, memory_format=layout)
        for images in (x, x[:, :, :, factor:]):
            out = getattr(ours, name)(images, factor)
            assert out.is_contiguous(memory_format=layout)
            assert torch.equal(out, getattr(stock, name)(images.contiguous(), factor))


@seeded
@given(tensors(), st.sampled_from(FLOATS))
def test_conversions_and_the_rest(x, dtype):
    assert torch.equal(ours.convert(x, dtype), x.to(dtype))
    assert_nearest(coded(x), x.double())
    assert_nearest(ours.quantize(coded(x), 0.07, 100, torch.uint8), coded(x).dequantize().double())
    table = torch.randperm(256).to(torch.uint8)
    assert torch.equal(
        ours.look_up(coded(x).codes, table), table[coded(x).codes.view(torch.uint8).long()]
    )
    scale, bias = torch.randn(2, *x.shape[-1:]).to(x.dtype)
    assert_rounds(ours.multiply_add(x, scale, bias), x.double() * scale + bias)
    a, b = torch.complex(x.float(), x.float() + 1), torch.complex(scale.float(), bias.float())
    assert_rounds(ours.complex_multiply(a, b.conj()), a.cdouble() * b.conj())


def test_special_values():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1e-42, -200, 200, 3e38]).repeat(5)
    for name in UNARY.split():
        exact = getattr(torch, name, None) or getattr(stock, name)
        assert_rounds(getattr(ours, name)(x), exact(x.double()))
    for name, exact in BINARY.items():
        assert_rounds(getattr(ours, name)(x, x[:, None]), exact(x, x[:, None]))
    rows = torch.tensor(
        [[0, -torch.inf, 1], [-torch.inf] * 3, [torch.nan, 0, 0], [torch.inf, 0, 0]]
    )
    assert_rounds(ours.softmax(rows), rows.softmax(-1))
    assert_rounds(ours.amax(rows, 1), rows.amax(1))
    assert_rounds(
        ours.max_pool2d(rows[None, None], (1, 2), 1), stock.max_pool2d(rows[None, None], (1, 2), 1)
    )


def test_empty_tensors():
    x = torch.ones(0, 3, 4, 4)
    for call in (
        ours.relu,
        ours.softmax,
        lambda x: ours.add(x, x[:, :1]),
        lambda x: ours.max_pool2d(x, 1),
    ):
        assert call(x).shape == x.shape
    assert torch.equal(ours.sum(x, 0), x.sum(0))
    assert ours.mean(x, 0).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.add(x, x[:, :2]), "do not broadcast"),
        (lambda x: ours.add(x, x.half()), "b is float16, but the output is float32"),
        (lambda x: ours.add(x, coded(x)), "two tensors, two Quantized"),
        (lambda x: ours.relu(x.double()), "float64"),
        (lambda x: ours.relu(x.char()), "floats or Quantized"),
        (lambda x: ours.relu(x.requires_grad_()).sum().backward(), "no gradient for x"),
        (lambda x: ours.relu(x, output=(1, 0)), "must be Quantized"),
        (lambda x: ours.quantize(x, 0, 0), "must be positive"),
        (lambda x: ours.quantize(x, 1, 200), "zero point"),
        (lambda x: ours.clamp(x, 2, 1), "min"),
        (lambda x: ours.sum(x, 4), "no axis 4"),
        (lambda x: ours.sum(x, (1, -3)), "named twice"),
        (lambda x: ours.amax(x[:0], 0), "no elements"),
        (lambda x: ours.max_pool2d(x, 9), "larger than the padded image"),
        (lambda x: ours.max_unpool2d(x, x.long() * 99, 4), "indices"),
        (lambda x: ours.pad(x, (-1, 0)), "cannot be padded"),
        (lambda x: ours.pixel_shuffle(x, 2), "does not suit"),
        (lambda x: ours.copy_(x[:1].expand(2, -1, -1, -1), x), "out"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.ones(1, 3, 4, 4))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_operator_passes_opcheck(layout):
    x = torch.randn(2, 4, 6, 7).to(memory_format=layout)
    codes, window, scales = coded(x).codes, (3, 2, 2, 2, 1, 1, 1, 0, 1, 0), (0.1, 0.0, 0.2, 3.0)
    layer = Conv2d.from_float(torch.nn.Conv2d(4, 5, (3, 2)), "int8")
    calls = {
        "convolve": (x, layer.weight.packed, layer.bias, 5, window, 1, (1, 0)),
        "convolve_static": (
            codes,
            layer.weight.packed,
            layer.bias,
            5,
            window,
            1,
            None,
            0.1,
            0,
            0.2,
            0,
        ),
        "convolve_sparse": (x, *SparseConv2d.from_float(torch.nn.Conv2d(4, 5, 1)).buffers()),
        "max_pool": (codes, window, True, scales),
        "argmax_pool": (x, window, True),
        "average_pool": (x, window),
        "resize_bilinear": (x, 5, 9),
        "unpool": (x, x.int().abs(), 5, 9),
        "unary": (x, "tanh"),
        "unary_plain": (x, "relu"),
        "binary_plain": (x, x[0], "sub"),
        "binary": (x[0, 0], x, "mul"),
        "binary_with_number": (x, 2.0, "div", True),
        "multiply_add": (x, x[0], x[0, 0]),
        "complex_multiply": (x[..., :2], x[..., 2:4]),
        "convert": (x, torch.int8, (1.0, 0.0, 0.1, 0.0)),
        "look_up": (codes, torch.arange(256).byte()),
        "reduce": (x, "sum", (0, -1)),
        "reduce_range": (x, (1,), True),
        "softmax": (x, 1),
        "copy_into": (x[0], x.clone()),
        "pad": (x, (0, 1, 2, 3), (1, 0, 0, 2), torch.ones(())),
    }
    for name, arguments in calls.items():
        torch.library.opcheck(
            getattr(ops, name).default, arguments, test_utils=("test_schema", "test_faketensor")
        )


def test_functions_compile():
    layer = Conv2d.from_float(torch.nn.Conv2d(4, 8, 3), "int8")

    def network(x):
        codes = layer.forward_static(
            ours.quantize(ours.silu(x), 0.02, -100), (0.03, 0), clamp=(0, 6)
        )
        return ours.softmax(
            ours.add(ours.max_pool2d(codes, 2).dequantize(), ours.mean(layer(x))), 1
        )

    x = torch.randn(2, 4, 9, 9)
    assert torch.equal(torch.compile(network, fullgraph=True, backend="aot_eager")(x), network(x))
