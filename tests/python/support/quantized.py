"""Quantized rows decoded in float64, straight from the format's description."""

import re

import torch

import opsmith

TYPES = ("float32", "float16", "fp8", "int8", "int4", "int2")
SPARSE_TYPE = {"float32": 0, "float16": 1, "int8": 2, "int4": 3, "int2": 4, "fp8": 6}


def fp8_values(exponent_bits=4, bias=7):
    steps = 2 ** (7 - exponent_bits)
    magnitudes = [
        (1 + m / steps) * 2.0 ** (e - bias) if e else m / steps * 2.0 ** (1 - bias)
        for e in range(2**exponent_bits)
        for m in range(steps)
    ]
    return torch.tensor(magnitudes + [-m for m in magnitudes], dtype=torch.float64)


def decode(rows, row_type, width):
    def viewed(columns, dtype):
        return columns.flatten().clone().view(dtype).view(len(rows), -1).double()

    if row_type.startswith("float"):
        dtype = getattr(torch, row_type)
        return viewed(rows[:, : width * dtype.itemsize], dtype)
    if row_type.startswith("fp8"):
        return fp8_values(*map(int, re.findall(r"[eb](\d+)", row_type)))[rows[:, :width].long()]
    position = torch.arange(width) * (bits := int(row_type[3:]))
    codes = (rows[:, 4 + position // 8].long() >> position % 8) % 2**bits
    header = viewed(rows[:, :4], torch.float16)
    return header[:, :1] * codes + header[:, 1:]


def values_by_id(table):
    """With a last row of zeros, which id -1 reads."""
    values = decode(table.weight, table.row_type, table.width)
    values = torch.cat([values, values.new_zeros(1, table.width)])
    return values if table.remapping is None else values[[*table.remapping.tolist(), -1]]


def mixed_module(pooling="sum", width=None, rows=50):
    """A table of every type, two of them pruned, and one read by two features."""
    shapes = {name: (rows + i, width or 5 + 9 * i) for i, name in enumerate(TYPES)}
    trained = opsmith.nn.TableBatchedEmbedding(
        shapes, pooling, features=[*reversed(TYPES), "int4"], init_range=1
    )
    return opsmith.nn.QuantizedTableBatchedEmbedding.from_float(
        trained, {name: name for name in TYPES}, keep={"int4": 0.6, "float16": 0.5}
    )


def one_column(values):
    """A float32 table "t" of width 1, whose rows are easy to tell apart."""
    weight = torch.tensor(values, dtype=torch.float32)[:, None]
    table = opsmith.nn.QuantizedTable.from_float(weight, "float32")
    return opsmith.nn.QuantizedTableBatchedEmbedding({"t": table}, "none")


def column_of(module, rows):
    return module(torch.arange(rows), torch.tensor([0, rows])).flatten().tolist()


class Packed:
    """Random tables in one flat buffer, as FBGEMM's inference operators take them."""

    def __init__(self, types, widths, rows, alignment=1):
        self.types, self.widths, self.alignment = types, widths, alignment
        encoded = [
            torch.ops.opsmith.quantize_rows(torch.randn(rows, width), row_type)
            for row_type, width in zip(types, widths, strict=True)
        ]
        padded = [torch.nn.functional.pad(t, (0, -t.size(1) % alignment)) for t in encoded]
        sizes = [table.numel() for table in padded]
        self.buffer = torch.cat([table.flatten() for table in padded])
        self.tables = [part.view(rows, -1) for part in self.buffer.split(sizes)]
        self.starts = torch.tensor([0, *sizes[:-1]]).cumsum(0)
        self.sparse_types = torch.tensor([SPARSE_TYPE[t] for t in types], dtype=torch.uint8)
        self.width_sums = torch.tensor([0, *widths]).cumsum(0).int()

    def layout(self, placement=3):
        empty = torch.empty(0, dtype=torch.uint8)
        buffers = (self.buffer, empty) if placement == 3 else (empty, self.buffer)
        placements = torch.full((len(self.types),), placement, dtype=torch.int32)
        return (*buffers, placements, self.starts, self.sparse_types, self.width_sums)

    def lookup_arguments(self, ids, offsets, pooling=0, scales=None, output=0, cache=(None, None)):
        layout = self.layout(3 if cache[0] is None else 2)
        widest = max(self.widths)
        batch = (ids, offsets, pooling, scales, output)
        return (
            *layout,
            sum(self.widths),
            *[widest] * 5,
            *batch,
            *cache,
            self.alignment,
            widest,
            4,
            7,
        )
