"""Small recommenders on opsmith's own tables, and what their tests share."""

import torch
from torch import nn
from torch.testing import assert_close

import opsmith
from support.bags import offsets_of
from support.quantized import decode

PLACES = ("memory", "mapped", "disk")
SHAPES = {"user": (50, 8), "item": (300, 12)}
FEATURES = ["user", "item", "item"]
BATCHES = ((1, 4), (1, 0), (2, 1), (3, 0), (37, 9), (5, 150))
"""The number of samples, and the longest bag."""


class Ranker(nn.Module):
    def __init__(self, tables, width=32):
        super().__init__()
        self.tables = tables
        self.head = nn.Sequential(nn.Linear(width + 3, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, dense, ids, offsets, *factors):
        pooled = self.tables(ids, offsets, *factors).float()
        return self.head(torch.cat([dense, pooled], 1))


def fixed_tables(pooling="sum", optimizer=None, **options):
    optimizer = optimizer or opsmith.optim.SGD(0.5)
    options = {"features": FEATURES, "init_range": 1.0, **options}
    return opsmith.nn.TableBatchedEmbedding(SHAPES, pooling, optimizer, **options)


def raw_tables(pooling="sum", **options):
    widths = {name: width for name, (_, width) in SHAPES.items()}
    options = {"features": FEATURES, "init_range": 1.0, "seed": 1, **options}
    return opsmith.nn.DynamicEmbedding(widths, pooling, opsmith.optim.SGD(0.5), **options)


def spread(ids):
    """Small ids as the 64-bit hashes that a raw table is for."""
    return ids * -7_046_029_254_386_353_131


def request(samples=4, longest=4, raw=False, ids_below=50):
    lengths = torch.randint(longest + 1, (len(FEATURES) * samples,))
    ids = torch.randint(ids_below, (int(lengths.sum()),))
    return torch.randn(samples, 3), spread(ids) if raw else ids, offsets_of(lengths)


def train(model, steps=2, **options):
    dense = torch.optim.SGD(model.head.parameters(), 0.05)
    for _ in range(steps):
        model.train()(*request(**options)).sin().sum().backward()
        dense.step()
        dense.zero_grad()
    return model.eval()


def rounded(weight, row_type):
    """The values that a table of that type holds, decoded in PyTorch."""
    rows = torch.ops.opsmith.quantize_rows(weight.detach(), row_type)
    return decode(rows, row_type, weight.size(1)).float()


@torch.no_grad()
def assert_agree(program, model, make_request=request):
    for samples, longest in BATCHES:
        arguments = make_request(samples, longest)
        assert_close(program(*arguments), model(*arguments), rtol=1e-4, atol=1e-4)
