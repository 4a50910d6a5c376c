import copy
import os
import pickle
import subprocess
import sys

import hypothesis.strategies as st
import pytest
import safetensors.torch
import torch
from hypothesis import example, given

import opsmith
from opsmith.formats import ScaledMatrix, quantize, quantize_rows_dynamically
from opsmith.nn import QuantizedLinear
from support.number_formats import code_values, decode

FORMATS = [
    "float32",
    "float16",
    "bfloat16",
    "int8",
    "int7",
    "int4",
    "fp8_e4m3",
    "fp8_e5m2",
    "hifloat8",
    "mxfp8",
    "mxfp4",
]
MODES = [(name, None) for name in FORMATS] + [
    (name, "int8") for name in ("int8", "int7", "int4", "mxfp4")
]
FLOATS = st.sampled_from([torch.float, torch.half, torch.bfloat16])
ROWS = st.sampled_from([0, 1, 1, 2, 7, 16, 300])
GROUPS = st.sampled_from([None, 8, 32, 96, 128, 2048, (None, None), (16, 128)])


def assert_product(out, x, weight, *added, clamp=(None, None)):
    exact = sum((t.double() for t in added), x @ weight.T)
    exact = exact if clamp == (None, None) else exact.clamp(*clamp)
    size = sum((t.abs() for t in added), x.abs().amax(-1, True) * weight.abs().sum(1))
    assert (
        (out - exact).abs() <= 1e-6 * size + torch.finfo(out.dtype).eps * (exact.abs() / 2 + 1e-4)
    ).all()


@pytest.mark.parametrize(("weights", "activations"), MODES)
@given(
    ROWS,
    st.integers(1, 150),
    st.one_of(st.integers(1, 70), st.integers(250, 2300)),
    GROUPS,
    st.booleans(),
    FLOATS,
    FLOATS,
)
@example(1, 33, 2100, 96, True, torch.float, torch.float)
@example(9, 33, 2100, 96, True, torch.float, torch.float)
def test_layers_match_float64(weights, activations, m, n, k, group_size, offsets, dtype, out_dtype):
    options = {"group_size": group_size, "offsets": offsets and "int" in weights}
    options = {} if weights.startswith(("float", "bfloat", "mx")) else options
    source = torch.nn.Linear(k, n).requires_grad_(False)
    layer = QuantizedLinear.from_float(source, weights, activations=activations, **options)
    x, residual = (torch.randn(m, k) + 1).to(dtype), torch.randn(n, m).to(dtype).T
    out = layer(x, residual, clamp=(-1.5, 2), out_dtype=out_dtype)
    if activations:
        codes, scales, zeros = quantize_rows_dynamically(x)
        x = (codes - zeros[:, None]) * scales[:, None].double()
    weight = decode(layer.weight.scaled_matrix())
    assert_product(out, x.double(), weight, source.bias, residual, clamp=(-1.5, 2))
    assert (weight - source.weight).norm() <= (
        0.3 if "4" in weights[-1] else 0.13
    ) * source.weight.norm()


@pytest.mark.parametrize(("weights", "error"), [("int5", 0.07), ("int6", 0.035)])
@pytest.mark.parametrize("activations", [None, "int8"])
@given(
    ROWS, st.integers(1, 150), st.integers(1, 600), st.sampled_from([None, 16, 96]), st.booleans()
)
def test_five_and_six_bits_match_float64(weights, error, activations, m, n, k, group_size, offsets):
    source = torch.nn.Linear(k, n).requires_grad_(False)
    layer = QuantizedLinear.from_float(
        source, weights, activations=activations, group_size=group_size, offsets=offsets
    )
    # Each 32 inputs are int8 codes times a scale of their own, so no rounding of them loses a bit.
    codes = torch.randint(-127, 128, (m, -(-k // 32), 32)).index_fill(2, torch.tensor(0), 127)
    x = (codes * 2.0 ** torch.randint(-9, 0, (*codes.shape[:2], 1))).flatten(1)[:, :k]
    weight = decode(layer.weight.scaled_matrix())
    assert_product(layer(x), x.double(), weight, source.bias)
    assert (weight - source.weight).norm() <= error * source.weight.norm()


@pytest.mark.parametrize(
    "name", ["fp8_e4m3", "fp8_e5m2", "hifloat8", "fp4_e2m1", "int8", "uint8", "int4", "uint4"]
)
@pytest.mark.parametrize("finite", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
def test_every_code_passes_through_a_layer_at_every_place_in_a_word(name, finite, rows):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[code_values(name).isfinite().repeat(16)[:256]] if finite else codes
    for place in range(4):
        matrix = ScaledMatrix(torch.nn.functional.pad(codes[:, None], (place, 3 - place)), name)
        layer = QuantizedLinear.from_codes(matrix)
        x = 16.0 ** (torch.arange(matrix.shape[1]) % 2).expand(rows, -1)
        torch.testing.assert_close(
            layer(x).double(), x.double() @ decode(matrix).T, rtol=0, atol=0, equal_nan=True
        )
        assert torch.equal(layer.weight.scaled_matrix().codes, matrix.codes)


@pytest.mark.parametrize(
    ("name", "x_options", "weight_options"),
    [
        ("fp8_e4m3", {"block": (None, None)}, {"block": (None, None)}),
        ("fp8_e5m2", {}, {}),
        ("hifloat8", {"block": (128, 128)}, {"block": (128, 128)}),
        ("fp8_e4m3", {"block": (1, 128)}, {"block": (128, 128)}),
        ("mxfp8", {}, {}),
        ("mxfp4", {}, {}),
        ("int8", {}, {}),
        ("int8", {"block": (1, 32)}, {"offsets": True}),
        ("uint8", {"zero_point": 100}, {"zero_point": 140}),
        ("uint4", {"zero_point": 8}, {"zero_point": 5}),
    ],
)
@pytest.mark.parametrize("rows", [1, 140])
def test_inputs_that_are_quantized_already(name, x_options, weight_options, rows):
    x = quantize(torch.randn(rows, 301), name, **x_options)
    weight = quantize(torch.randn(150, 301), name, **weight_options)
    layer = QuantizedLinear.from_codes(weight)
    assert_product(layer(x), decode(x), decode(weight))
    for given_array, unpacked in zip(
        weight._arguments()[:3], layer.weight.scaled_matrix()._arguments(), strict=False
    ):
        assert given_array is unpacked is None or torch.equal(
            given_array.view(torch.uint8), unpacked.view(torch.uint8)
        )


@pytest.mark.parametrize("name", ["int8", "int4", "uint4", "fp4_e2m1"])
@pytest.mark.parametrize("k", [96, 70_000])
def test_integer_products_of_extreme_codes_do_not_overflow(name, k):
    codes = torch.tensor([[0x77], [0x7F], [0x80], [0x88], [0xFF]], dtype=torch.uint8)
    weight = ScaledMatrix(codes.expand(5, k if name == "int8" else k // 2), name)
    x = ScaledMatrix(torch.tensor([[-128], [127]]).char().expand(2, k), "int8", zero_point=127)
    torch.testing.assert_close(
        QuantizedLinear.from_codes(weight)(x).double(),
        decode(x) @ decode(weight).T,
        rtol=1e-6,
        atol=1e3 * (k > 100),
    )


@pytest.mark.parametrize("requantization", ["fp32", "rndnu"])
@given(ROWS, st.integers(1, 70), st.integers(1, 600), st.booleans())
def test_static_layers_give_xnnpacks_bytes(requantization, m, n, k, unsigned):
    dtype, first = (torch.uint8, 0) if unsigned else (torch.int8, -128)
    x, codes = (torch.randint(first, first + 256, (rows, k)) for rows in (m, n))
    scales, bias = torch.rand(n) / 300 + 1e-5, torch.randint(-9999, 9999, (n,))
    weight = ScaledMatrix(codes.to(dtype), str(dtype)[6:], scales, zero_point=131 * unsigned)
    zero_in, zero_out, clamp = first + 100, first + 120, (first + 3, first + 250)
    out = QuantizedLinear.from_codes(weight).forward_static(
        x.to(dtype),
        0.3,
        zero_in,
        0.7,
        zero_out,
        bias=bias.int(),
        clamp=clamp,
        requantization=requantization,
    )
    sums, scale = (
        (x - zero_in) @ (codes - weight.zero_point).T + bias,
        0.3 * scales / torch.tensor(0.7),
    )
    bits = scale.view(torch.int32).long()
    shift = 150 - (bits >> 23)
    exact = (sums * (bits & 0x7FFFFF | 0x800000) + (1 << shift - 1)) >> shift
    scaled = (sums.float() * scale).round().long() if requantization == "fp32" else exact
    assert torch.equal(out, (scaled + zero_out).clamp(*clamp).to(dtype))


def test_the_two_requantizations_break_ties_differently():
    layer = QuantizedLinear.from_codes(
        ScaledMatrix(torch.ones(1, 1).char(), "int8"), torch.tensor([2.0])
    )
    x = torch.tensor([[1], [3], [5], [-1], [-3]]).char() - 2
    assert layer.forward_static(x, 1, 0, 2, 0).flatten().tolist() == [0, 2, 2, 0, -2]
    assert layer.forward_static(x, 1, 0, 2, 0, requantization="rndnu").flatten().tolist() == [
        1,
        2,
        3,
        0,
        -1,
    ]


@given(ROWS, st.integers(0, 70), st.integers(1, 600), FLOATS, FLOATS)
def test_unpacked_layers(m, n, k, dtype, weight_dtype):
    x, weight = torch.randn(m, 1, k).to(dtype), torch.randn(n, k).to(weight_dtype)
    bias, residual = torch.randn(n).to(weight_dtype), torch.randn(m, 1, n)
    out = opsmith.linear(x, weight, bias, residual=residual, clamp=(0, None))
    assert_product(out, x.double(), weight.double(), bias, residual, clamp=(0, None))


def test_a_nan_stays_in_its_row_and_passes_the_clamp():
    layer = QuantizedLinear.from_float(torch.nn.Linear(9, 4), "int4", activations="int8")
    x = torch.randn(3, 9)
    x[1, 8] = torch.nan
    assert layer(x, clamp=(0, 6)).isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]


def model():
    shared = torch.nn.Linear(40, 40)
    return torch.nn.Sequential(torch.nn.Linear(70, 40, bias=False), torch.nn.ReLU(), shared, shared)


@pytest.mark.parametrize(("weights", "activations"), MODES)
def test_a_checkpoint_loads_into_a_model_built_on_the_meta_device(weights, activations):
    options = {
        "activations": activations,
        **({"group_size": 32, "offsets": True} if weights == "int4" else {}),
    }
    trained, x = opsmith.quantize_(model(), weights, **options), torch.randn(2, 3, 70)
    assert trained[2] is trained[3]
    saved = safetensors.torch.save({key: t.clone() for key, t in trained.state_dict().items()})
    for assign in (False, True):
        with torch.device("meta"):
            fresh = opsmith.quantize_(model(), weights, **options)
        with pytest.raises(RuntimeError, match="has no weights yet"):
            fresh(x)
        fresh.load_state_dict(safetensors.torch.load(saved), assign=assign)
        assert torch.equal(fresh(x), trained(x))
    assert torch.equal(copy.deepcopy(trained)(x), trained(x))


def test_a_pickle_opens_at_another_instruction_set():
    layer, x = QuantizedLinear.from_float(torch.nn.Linear(40, 20), "fp8_e4m3"), torch.randn(3, 40)
    program = "import pickle, sys, torch; f, x, y = pickle.load(sys.stdin.buffer)"
    program += "; torch.testing.assert_close(f(x), y)"
    environment = {**os.environ, "OPSMITH_ISA": "scalar"}
    subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps((layer, x, layer(x))),
        env=environment,
        check=True,
    )


def test_a_checkpoint_of_another_format_is_refused_and_changes_nothing():
    layer, x = QuantizedLinear.from_float(torch.nn.Linear(64, 8, False), "mxfp4"), torch.randn(64)
    before = layer(x)
    other = QuantizedLinear.from_float(torch.nn.Linear(64, 8, False), "int4", group_size=32)
    with pytest.raises(RuntimeError, match="it holds int4, groups of 32, and the layer mxfp4"):
        layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight_format"'):
        layer.load_state_dict({"weight": other.state_dict()["weight"]})
    assert torch.equal(layer(x), before)


def test_gradients_reach_the_input():
    layer = QuantizedLinear.from_float(torch.nn.Linear(9, 4), "int8")
    inputs = (torch.randn(2, 3, 9, requires_grad=True), torch.randn(2, 3, 4, requires_grad=True))
    expected = (
        inputs[0] @ layer.weight.scaled_matrix().dequantize().T + layer.bias + inputs[1]
    ).relu()
    gradients = [
        torch.autograd.grad(y.square().sum(), inputs)
        for y in (layer(*inputs, clamp=(0, None)), expected)
    ]
    torch.testing.assert_close(*gradients)


def test_layers_compile_and_pass_opcheck():
    layers, x = opsmith.quantize_(model(), "int8", activations="int8"), torch.randn(5, 70)
    assert torch.equal(torch.compile(layers, fullgraph=True, backend="aot_eager")(x), layers(x))
    ops, packed, codes = (
        torch.ops.opsmith,
        layers[0].weight.packed,
        quantize(x, "int8")._arguments(),
    )
    for operator, arguments in [
        (ops.linear, (x, packed, 40, None, True, None, 0.0, None, torch.half)),
        (ops.linear_of_codes, (*codes, packed, 40, None, None, None, None, torch.half)),
        (ops.linear_static, (codes[0], packed, 40, None, 1.0, 0, 1.0, 0)),
        (ops.quantize_into, (x, *codes)),
        (ops.dequantize, (*codes, torch.half)),
        (ops.pack_weights, codes),
        (ops.unpack_weights_into, (packed, *layers[0].weight.scaled_matrix()._arguments())),
        (ops.quantize_rows_dynamically, (x,)),
        (ops.convert_qs16_to_qs8, (x.short(), 1.0, 1.0, 0)),
    ]:
        torch.library.opcheck(operator, arguments)


def test_quantizing_a_model_skips_what_it_is_told_and_fails_whole():
    layers = model()
    layers[2].weight.data[0, 0] = torch.inf
    with pytest.raises(
        ValueError, match=r"layer '2': .*row 0 of the values has a NaN or an infinity"
    ):
        opsmith.quantize_(layers, "int8")
    assert type(layers[0]) is torch.nn.Linear
    with pytest.raises(ValueError, match="skip has 'head', which names no linear"):
        opsmith.quantize_(layers, "int8", skip="head")
    opsmith.quantize_(layers, "int8", skip=["[23]"])
    assert [type(layers[i]) for i in (0, 2)] == [QuantizedLinear, torch.nn.Linear]


@torch.no_grad()
def test_pytorchs_own_transformer_runs_quantized():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    expected = encoder(x)
    out = opsmith.quantize_(encoder, "float32")(x, src_key_padding_mask=torch.zeros(2, 5).bool())
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be one of"),
        ({"weights": "int4", "group_size": 12}, "group_size must be a multiple of 8, got 12"),
        ({"weights": "int4", "group_size": 0}, "must be positive"),
        ({"weights": "float16", "group_size": 32}, "has no scales"),
        ({"weights": "fp8_e4m3", "activations": "int8"}, "needs integer or mxfp4 weights"),
        ({"weights": "int8", "activations": "int4"}, "activations must be None or 'int8'"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        QuantizedLinear.from_float(torch.nn.Linear(64, 8), **options)
