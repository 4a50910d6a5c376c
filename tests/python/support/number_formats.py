"""Scaled matrices decoded in float64, by ml_dtypes and by HiFloat8's bit patterns."""

import math
import re

import ml_dtypes
import numpy as np
import torch

ML_DTYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "int8": np.int8,
    "int7": np.int8,
    "uint8": np.uint8,
    "int4": ml_dtypes.int4,
    "uint4": ml_dtypes.uint4,
}
FOUR_BITS = ("int4", "uint4", "fp4_e2m1")
ODD_BITS = {"int5": 5, "int6": 6}


def hifloat8_value(code):
    if code in (0, 0x80, 0x6F, 0xEF):
        return {0: 0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}[code]
    sign, bits = -1 if code >> 7 else 1, f"{code & 127:07b}"
    if bits.startswith("000"):
        return sign * (1 + code % 8 / 8 if bits[3] == "1" else 2.0 ** (code % 8 - 23))
    patterns = ("11(.)(...)(.)", "10(.)(..)(..)", "01(.)(.)(...)", "001(.)()(...)")
    negative, exponent, mantissa = next(
        filter(None, (re.match(p, bits) for p in patterns))
    ).groups()
    power = int("1" + exponent, 2) * (-1 if negative == "1" else 1)
    return sign * 2.0**power * (1 + int(mantissa, 2) / 2 ** len(mantissa))


def code_values(name):
    if name == "hifloat8":
        return torch.tensor([hifloat8_value(code) for code in range(256)], dtype=torch.float64)
    if bits := ODD_BITS.get(name):
        return torch.arange(-(1 << bits - 1), 1 << bits - 1).roll(1 << bits - 1).double()
    codes = np.arange(16 if name in FOUR_BITS else 256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(codes.view(ML_DTYPES[name]).astype(np.float64))


def codes_of(matrix):
    codes = matrix.codes.view(torch.uint8).long()
    if matrix.format in FOUR_BITS:
        codes = torch.stack([codes % 16, codes // 16], dim=2).flatten(1)
    if bits := ODD_BITS.get(matrix.format):
        stream = (codes[..., None] >> torch.arange(8) & 1).flatten(1)[:, : bits * matrix.shape[1]]
        codes = (stream.reshape(*matrix.shape, bits) << torch.arange(bits)).sum(2)
    return codes[:, : matrix.shape[1]]


def decode(matrix):
    if matrix.codes.element_size() > 1:
        return matrix.codes.double()
    values = code_values(matrix.format)[codes_of(matrix)] - matrix.zero_point

    def spread(array):
        array = code_values("e8m0")[array.long()] if array.dtype == torch.uint8 else array.double()
        rows, columns = (
            torch.arange(n) // (size or max(n, 1))
            for n, size in zip(matrix.shape, matrix.block, strict=True)
        )
        return array[rows][:, columns]

    if matrix.offsets is not None:
        values += spread(matrix.offsets)
    return values if matrix.scales is None else values * spread(matrix.scales)
