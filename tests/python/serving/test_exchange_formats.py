"""The formats in which FBGEMM sends pooled embeddings, against FBGEMM."""

import pytest
import torch
from torch.testing import assert_close

from support.plugin import plugged_in

pytest.importorskip("fbgemm_gpu")

fbgemm, ops = torch.ops.fbgemm, torch.ops.opsmith
SHAPES = [(0, 8), (1, 1), (5, 7), (2, 3, 64), (3000, 100)]


def assert_as_stock(name, *arguments, **tolerance):
    expected = getattr(fbgemm, name)(*arguments)
    with plugged_in() as ran:
        assert_close(
            getattr(fbgemm, name)(*arguments), expected, **{"rtol": 0, "atol": 0, **tolerance}
        )
    assert ran
    return expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [0, 1e-9, 1, 3e3])
def test_fused_8bit_rows(shape, scale):
    values = scale * torch.randn(shape) + 1e-3
    assert_as_stock("HalfToFused8BitRowwiseQuantized", values.half())
    for dtype in (torch.float32, torch.float16):
        assert_as_stock("FloatOrHalfToFused8BitRowwiseQuantized", values.to(dtype))
    rows = assert_as_stock("FloatToFused8BitRowwiseQuantized", values)
    assert_as_stock("Fused8BitRowwiseQuantizedToFloat", rows)
    assert_as_stock("Fused8BitRowwiseQuantizedToHalf", rows)
    assert_as_stock("Fused8BitRowwiseQuantizedToFloatOrHalf", rows, 1)
    # FBGEMM rounds a tie away from zero.
    assert_as_stock("Fused8BitRowwiseQuantizedToBfloat16", rows, rtol=2**-7)


def test_fused_8bit_rows_with_their_header_first():
    values = torch.randn(5, 24)
    rows = fbgemm.FloatToFused8BitRowwiseQuantized(values).roll(8, 1)
    assert_as_stock("Fused8BitRowwiseQuantizedToFloatOrHalf", rows, 0, False, True)
    rows = ops.quantize_rows(values, "int8")
    assert_as_stock("Fused8BitRowwiseQuantizedToFloatOrHalf", rows, 0, False, False)


def floats_near_every_code():
    """Each bfloat16 that is finite, the tie above it, and that tie's neighbours."""
    bits = (torch.arange(-(2**15), 2**15).int() << 16)[:, None] + torch.tensor(
        [0, 2**15 - 1, 2**15, 2**15 + 1]
    ).int()
    return bits.view(torch.float32)[bits.view(torch.float32)[:, 0].isfinite()]


def test_bfloat16():
    codes = assert_as_stock("FloatToBfloat16Quantized", floats_near_every_code())
    assert_as_stock("Bfloat16QuantizedToFloat", codes)


def test_bfloat16_keeps_the_nans_that_fbgemm_rounds_to_zero():
    nans = torch.tensor([-1, 2**31 - 1, 0x7F800001]).int().view(torch.float32)
    assert ops.float_to_bfloat16_quantized(nans).isnan().all()


@pytest.mark.parametrize(("bits", "bias"), [(4, 7), (4, 15), (5, 15), (5, 31), (3, 2)])
@pytest.mark.parametrize("share_of_the_range", [1, 0.3])
def test_hfp8(bits, bias, share_of_the_range):
    codes = torch.arange(256).byte().view(2, 128)
    limit = (
        share_of_the_range * assert_as_stock("HFP8QuantizedToFloat", codes, bits, bias).max().item()
    )
    assert_as_stock("FloatToHFP8Quantized", floats_near_every_code(), bits, bias, limit)


def test_hfp8_saturates_under_a_limit_that_the_format_cannot_reach():
    assert ops.float_to_hfp8_quantized(torch.tensor([1e4, -1e4]), 4, 7, 1e9).tolist() == [127, 255]
