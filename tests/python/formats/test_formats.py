import csv

import numpy as np
import pytest
import torch

from opsmith import formats
from opsmith.formats import ScaledMatrix, quantize
from support.number_formats import FOUR_BITS, ML_DTYPES, code_values, codes_of, decode

FLOATS = ["fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "hifloat8"]
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)[None]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def hard_values():
    """Every float16, which includes every tie, and the float32 on each side of it."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.half).float()
    return torch.stack([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)])


@pytest.mark.parametrize("name", [*FLOATS, "int8", "uint8", "int4", "uint4"])
def test_every_code_decodes(name):
    matrix = ScaledMatrix(EVERY_BYTE, name)
    assert_same(matrix.dequantize(), decode(matrix))


def test_every_e8m0_scale_decodes():
    scales = EVERY_BYTE.view(torch.float8_e8m0fnu)
    matrix = ScaledMatrix(torch.ones(1, 256, dtype=torch.int8), "int8", scales, block=(1, 1))
    assert_same(matrix.dequantize()[0], code_values("e8m0"))


def test_hifloat8_matches_a_published_table(request):
    if (path := request.config.getoption("--hifloat8-table")) is None:
        pytest.skip("needs --hifloat8-table PATH")
    with path.open() as file:
        table = torch.tensor([float(row["value"]) for row in csv.DictReader(file)])
    assert_same(ScaledMatrix(EVERY_BYTE, "hifloat8").dequantize()[0], table)


@pytest.mark.parametrize("name", FLOATS[:3])
@pytest.mark.parametrize("saturate", [False, True])
def test_encoding_matches_ml_dtypes(name, saturate):
    values = hard_values()
    if name in FOUR_BITS:
        values = values.nan_to_num(0)
    largest = float(code_values(name).nan_to_num(0, 0, 0).max())
    given = values.clamp(-largest, largest) if saturate or name in FOUR_BITS else values
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(given.numpy().astype(ML_DTYPES[name]).astype(np.float64))
    actual = decode(quantize(values, name, block=None, saturate=saturate))
    assert_same(actual, expected)
    assert torch.equal(actual.signbit()[actual == 0], expected.signbit()[actual == 0])


@pytest.mark.parametrize("saturate", [False, True])
def test_hifloat8_encodes_to_nearest_with_ties_away_from_zero(saturate):
    values = hard_values()
    magnitudes, codes = code_values("hifloat8")[:128].clamp(max=49152).sort()
    ties = (magnitudes[1:] + magnitudes[:-1])[: 126 if saturate else 127] / 2
    nearest = codes[torch.searchsorted(ties, values.abs().double(), right=True)]
    expected = (nearest + 128 * (values < 0) * (nearest > 0)).where(~values.isnan(), 0x80)
    assert torch.equal(
        codes_of(quantize(values, "hifloat8", block=None, saturate=saturate)), expected
    )


@pytest.mark.parametrize(
    ("name", "element", "top"), [("mxfp8", "fp8_e4m3", 8), ("mxfp4", "fp4_e2m1", 2)]
)
def test_mx_blocks_follow_the_standard(name, element, top):
    values = torch.randn(60, 64) * 2.0 ** torch.randint(-135, 120, (60, 1)).double()
    values = values.float().index_fill(0, torch.tensor([0]), 0)
    matrix = quantize(values, name)
    blocks = values.double().view(60, 2, 32)
    exponents = (blocks.abs().amax(2).log2().floor() - top).clamp(min=-127)
    assert_same(matrix.scales, exponents + 127)
    largest = float(code_values(element).nan_to_num(0).max())
    scaled = (blocks / 2 ** exponents[..., None]).clamp(-largest, largest).view(60, 64)
    assert_same(
        code_values(element)[codes_of(matrix)],
        torch.from_numpy(scaled.numpy().astype(ML_DTYPES[element]).astype(float)),
    )


@pytest.mark.parametrize("block", [(None, None), (1, None), (1, 7), (16, 32)])
@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("int8", {}, 1 / 254),
        ("int8", {"offsets": True, "scale_dtype": torch.half}, 1 / 200),
        ("uint8", {"zero_point": 128}, 1 / 254),
        ("int4", {}, 1 / 8),
        ("uint4", {"offsets": True}, 1 / 15),
        ("fp8_e4m3", {}, 1 / 28),
        ("fp8_e5m2", {}, 1 / 14),
        ("hifloat8", {}, 1 / 30),
    ],
)
def test_quantizing_stays_within_half_a_step(name, options, error, block):
    values = torch.rand(37, 101) * 2 - 1
    values[3] = 0
    matrix = quantize(values, name, block=block, **options)
    torch.testing.assert_close(matrix.dequantize(), decode(matrix).float())
    assert (decode(matrix) - values).abs().max() <= error * 1.0001
    assert not matrix.dequantize()[3].any()


def test_dynamic_rows_match_xnnpacks_formula():
    codes, scales, zeros = formats.quantize_rows_dynamically(
        torch.tensor([[-1, 0, 0.5, 3], [0] * 4])
    )
    assert (codes[0].tolist(), zeros.tolist(), scales[1]) == ([-128, -64, -32, 127], [-64, 127], 1)
    for dtype in (torch.float, torch.half):
        x = (torch.randn(500, 77) + torch.randn(500, 1) * 2).to(dtype)
        low, high = x.float().amin(1, True).clamp(max=0), x.float().amax(1, True).clamp(min=0)
        ratio = torch.tensor(255.0) / (high - low)
        a, b = low * ratio, high * ratio
        zero = torch.where((-128 + a) + (127 + b) > 0, -128 - a, 127 - b).clamp(-128, 127).round()
        factor = 1 / (1 / ratio) if dtype == torch.float else ratio.half().float()
        expected = (
            ((x.float() * factor).round() + zero).clamp(-128, 127),
            1 / ratio[:, 0],
            zero[:, 0],
        )
        for actual, wanted in zip(formats.quantize_rows_dynamically(x), expected, strict=True):
            assert_same(actual, wanted)


def test_dynamic_rows_survive_extreme_ranges():
    x = torch.tensor([[3e38, -3e38], [1e-36, 0], [1e-44, 0], [torch.inf, 0], [1, torch.nan]])
    codes, scales, zeros = formats.quantize_rows_dynamically(x)
    restored = (codes - zeros[:, None]) * scales[:, None]
    torch.testing.assert_close(restored[:3], x[:3], rtol=0.01, atol=1e-38)
    assert restored[3:].isnan().all()


@pytest.mark.parametrize("ratio", [2**-16, 0.0123, 0.5, 256])
def test_sixteen_bits_to_eight(ratio):
    values = torch.arange(-(2**15), 2**15)
    expected = ((values * round(65536 * ratio) - 5 * 65536 + 32768) >> 16).clamp(-128, 127)
    assert torch.equal(formats.convert_qs16_to_qs8(values.short(), ratio, 1, -5), expected.char())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: quantize(torch.tensor([[1.0], [torch.nan]]), "int8"),
            "row 1 of the values has a NaN",
        ),
        (lambda: quantize(torch.ones(1, 1), "int3"), "format must be one of"),
        (lambda: quantize(torch.ones(1, 1), "uint8"), "only one sign, so they need offsets"),
        (lambda: quantize(torch.ones(1, 1), "mxfp4", block=(1, 64)), "each 32 columns"),
        (lambda: quantize(torch.full((1, 1), 1e9), "int8", scale_dtype=torch.half), "cannot hold"),
        (
            lambda: ScaledMatrix(EVERY_BYTE, "int8", torch.ones(2, 2)).dequantize(),
            r"shape \[1, 1\]",
        ),
        (lambda: ScaledMatrix(EVERY_BYTE, "uint4", zero_point=16).dequantize(), "not a uint4 code"),
        (
            lambda: ScaledMatrix(EVERY_BYTE.view(torch.float8_e5m2), "fp8_e4m3").dequantize(),
            "cannot be read",
        ),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call()
