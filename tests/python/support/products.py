"""Arguments of matmul_all_reduce for each of CANN's dtype rows, and their partials in float64."""

import itertools
from typing import NamedTuple

import torch

import opsmith
from opsmith.formats import FractalNZ
from support.number_formats import code_values

HALVES = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
FORMATS = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2", "float4_e2m1": "fp4_e2m1"}


class Row(NamedTuple):
    mode: str
    x1: str
    x2: str
    x2_layout: str
    y: str
    dequant_scale: str = ""


def _rows():
    for half in HALVES:
        yield Row("plain", half, half, "ND", half)
        for x2, layout in (("int8", "ND"), ("int8", "FRACTAL_NZ"), ("int4", "ND")):
            yield Row("weight_int", half, x2, layout, half)
        for x2 in ("hifloat8", "float8_e4m3fn"):
            yield Row("weight_fp8", half, x2, "ND", half)
    yield Row("plain", "float16", "float16", "FRACTAL_NZ", "float16")
    for layout, scale in itertools.product(
        ("ND", "FRACTAL_NZ"), ("uint64", "int64", "float32", "bfloat16")
    ):
        yield Row(
            "int8", "int8", "int8", layout, scale if scale == "bfloat16" else "float16", scale
        )
    for y in ("float32", *HALVES):
        yield Row("mxfp4", "float4_e2m1", "float4_e2m1", "ND", y, "float8_e8m0")
        for x1, x2 in [*itertools.product(FP8, FP8), ("hifloat8", "hifloat8")]:
            yield Row("fp8_static", x1, x2, "ND", y, "uint64")
            yield Row("fp8_token_or_block", x1, x2, "ND", y, "float32")
            if x1 in FP8:
                yield Row("mxfp8", x1, x2, "ND", y, "float8_e8m0")


ROWS = list(_rows())
VARIANTS = range(6)
"""Odd ones have x2 transposed. Pairs go through the forms of scales."""


def fractal(matrix):
    """By the formula for an element's offset."""
    (rows, columns), width = matrix.shape, 32 // matrix.element_size()
    height, strips = -(-rows // 16) * 16, -(-columns // width)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    storage = matrix.new_zeros(strips * height * width)
    storage[(c // width * height + r) * width + c % width] = matrix
    return FractalNZ(storage.view(strips, height // 16, 16, width), (rows, columns))


class Problem:
    """Attributes:
    partial: In float64.
    magnitude: The same with every term's sign dropped, which bounds the rounding errors.
    """

    def __init__(self, row, variant, rank, leading=(2, 5), k=200, n=136):
        self.random = torch.Generator().manual_seed(100 * variant + rank)
        self.row, self.form, self.leading = row, variant // 2, leading
        self.transposed = variant % 2 == 1 or row.mode.startswith("mx")
        self.m, self.k, self.n = torch.Size(leading).numel(), k, n
        self.y = getattr(torch, row.y)
        self.options = {"y_dtype": self.y} if row.mode.startswith(("fp8", "mx")) else {}
        x1, self.x = self._matrix("x1", row.x1, self.m, k)
        stored, w = self._matrix("x2", row.x2, *((n, k) if self.transposed else (k, n)))
        stored = fractal(stored) if row.x2_layout == "FRACTAL_NZ" else stored
        self.x1 = x1.view(*leading, x1.size(1))
        self.x2, self.w = (stored.t(), w.T) if self.transposed else (stored, w)
        self.inner = self.outer = torch.zeros(n)
        self.factor = torch.ones(1)
        getattr(self, "_" + row.mode.partition("_")[0].removesuffix("fp4").replace("mxfp8", "mx"))()
        x3 = self._give("x3", self._uniform(*leading, n).to(self.y)).view(self.m, n)
        self.partial = (self.x @ self.w + self.inner) * self.factor + self.outer + x3
        self.magnitude = (self.x.abs() @ self.w.abs() + self.inner.abs()) * self.factor.abs() + 2

    def run(self, communicator, **more):
        return opsmith.matmul_all_reduce(self.x1, self.x2, communicator, **self.options | more)

    def _uniform(self, *shape, low=-1.0, high=1.0):
        return torch.rand(shape, generator=self.random) * (high - low) + low

    def _integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.random)

    def _give(self, name, tensor):
        self.options[name] = tensor
        return tensor.double()

    def _give_like_x2(self, name, tensor):
        return self._give(name, tensor.T.contiguous().T if self.transposed else tensor)

    def _matrix(self, name, dtype, rows, columns):
        if dtype in (*HALVES, "float32"):
            values = self._uniform(rows, columns).to(getattr(torch, dtype))
            return values, values.double()
        table = code_values(FORMATS.get(dtype, dtype))
        usable = (table.abs() <= (128 if dtype == "int8" else 8)).nonzero()[:, 0]
        codes = usable[self._integers(0, len(usable), rows, columns)]
        stored = (codes[:, 0::2] + 16 * codes[:, 1::2] if len(table) == 16 else codes).byte()
        if dtype in ("hifloat8", "float4_e2m1") or (dtype == "int4" and self.form == 1):
            self.options[f"{name}_dtype"] = dtype
            return stored, table[codes]
        return stored.view(torch.int32 if dtype == "int4" else getattr(torch, dtype)), table[codes]

    def _plain(self):
        self.outer = self._give("bias", self._uniform(self.n).to(self.y))

    def _weight(self):
        self._plain()
        integers = self.row.mode == "weight_int"
        grouped = integers and self.form == 2
        shape = (-(-self.k // 64), self.n) if grouped else ((1,), (self.n,), (1, self.n))[self.form]
        give = self._give_like_x2 if grouped else self._give
        scale = give("antiquant_scale", self._uniform(*shape, low=0.01, high=0.05).to(self.y))
        offset = (
            give("antiquant_offset", self._uniform(*shape).mul(3).to(self.y)) if integers else 0
        )
        if grouped:
            self.options["antiquant_group_size"] = 64
            scale, offset = (each[torch.arange(self.k) // 64] for each in (scale, offset))
        self.w = (self.w + offset) * scale

    def _outer_scales(self, high):
        scale = self._uniform(*((1,), (self.n,), (1, self.n))[self.form], low=high / 2, high=high)
        dtype = getattr(torch, self.row.dequant_scale)
        if dtype.is_floating_point:
            self.factor = self._give("dequant_scale", scale.to(dtype))
            self.factor = self.factor * self._give("pertoken_scale", self._uniform(self.m))[:, None]
            return
        # The low bits and the offset's field are to be ignored.
        bits = scale.view(torch.int32)
        self.options["dequant_scale"] = (bits.long() | 1 << 46 | 5 << 37).view(dtype)
        self.factor = (bits >> 13 << 13).view(torch.float32).double()

    def _int8(self):
        self.inner = self._give("bias", self._integers(-9000, 9000, self.n).int())
        self._outer_scales(1e-4)

    def _fp8(self):
        if self.form < 2 or self.row.mode == "fp8_static":
            self.inner = self._give("bias", self._uniform(self.n) * 10)
            return self._outer_scales(0.1)
        *batch, rows = self.leading
        r, j, c = (torch.arange(size) // 128 for size in (rows, self.k, self.n))
        of_x = self._give("pertoken_scale", self._uniform(*batch, r[-1] + 1, j[-1] + 1))
        self.x = self.x * of_x[..., r, :][..., j].view(self.m, self.k)
        self.w = (
            self.w
            * self._give_like_x2("dequant_scale", self._uniform(j[-1] + 1, c[-1] + 1))[j][:, c]
        )
        self.options["group_sizes"] = [128, 128, 128]
        return None

    def _mx(self):
        def scales(name, rows):
            codes = self._integers(124, 128, rows, -(-self.k // 64), 2).byte()
            self.options[name] = codes.view(torch.float8_e8m0fnu) if self.form else codes
            return (2 ** (codes.double() - 127)).flatten(1)[:, torch.arange(self.k) // 32]

        self.x = self.x * scales("pertoken_scale", self.m)
        self.w = self.w * scales("dequant_scale", self.n).T
        self.outer = self._give("bias", self._uniform(self.n))


def check_sum(y, problems):
    first = problems[0]
    assert (y.shape, y.dtype) == ((*first.leading, first.n), first.y)
    exact, magnitude = (
        sum(getattr(p, name) for p in problems) for name in ("partial", "magnitude")
    )
    bound = exact.abs() * torch.finfo(y.dtype).eps / 2 + magnitude * 2**-20
    assert ((y.view(exact.shape) - exact).abs() <= bound).all()


def check_row(communicator, row, variant, **shape):
    problems = [Problem(row, variant, rank, **shape) for rank in range(communicator.size)]
    y = problems[communicator.rank].run(communicator)
    check_sum(y, problems)
    assert all(map(y.equal, communicator.all_gather(y[None])))


def _through_fp8(values, dtype):
    tiles = []
    for tile in values.split(128, dim=1):
        scale = tile.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        scale[scale == 0] = 1
        tiles.append((tile / scale).to(dtype).float() * scale)
    return torch.cat(tiles, dim=1)


def check_compression(communicator, x1, **shape):
    """The formulas, applied to float32 partials so that no rounding can tip a tie."""
    mode, y = ("int8", "float16") if x1 == "int8" else ("fp8_token_or_block", "float32")
    problems = [
        Problem(Row(mode, x1, x1, "ND", y, "float32"), 2, rank, **shape)
        for rank in range(communicator.size)
    ]
    alone = opsmith.Communicator.on_host("", 0, 1)
    partials = [
        p.run(alone, y_dtype=torch.float32, x3=p.options["x3"].float()).flatten(0, -2)
        for p in problems
    ]
    own = problems[communicator.rank]
    if x1 == "int8":
        first = torch.stack(partials).abs().amax((0, 1)).div(150).half()
        second = sum(partials).abs().amax(0).div(140).half()
        actual = own.run(communicator, comm_quant_scale_1=first, comm_quant_scale_2=second)
        total = sum((p / first).round().clamp(-128, 127) for p in partials)
        expected = (total * (first.float() / second)).round().clamp(-128, 127) * second
    else:
        actual, dtype = own.run(communicator, comm_quant_mode=1), getattr(torch, x1)
        expected = _through_fp8(sum(_through_fp8(p, dtype) for p in partials), dtype)
    assert torch.equal(actual.flatten(0, -2), expected.to(own.y))
