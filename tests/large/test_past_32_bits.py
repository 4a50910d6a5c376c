"""Tables and outputs of more than 2**31 elements. They need 14 GB of memory."""

import pytest
import torch

import opsmith
from opsmith import functional, nn

WIDTH = 1024
ROWS = 2**31 // WIDTH + 64
# The first and last rows, and those on both sides of element 2**31.
EDGES = torch.tensor([0, ROWS - 65, ROWS - 64, ROWS - 1])


def marked(dtype):
    """Zeros, but for small whole numbers in the edge rows."""
    x = torch.zeros(ROWS, WIDTH, dtype=dtype)
    x[EDGES] = torch.randint(1, 9, (len(EDGES), WIDTH)).to(dtype)
    return x


def nonzero_rows(x):
    return x.view(torch.int64).any(1).nonzero().flatten()


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_training_and_serving_a_table(index_type):
    tables = nn.TableBatchedEmbedding(
        {"t": (ROWS, WIDTH)}, optimizer=opsmith.optim.SGD(lr=1), dtype=torch.float16, init_range=0
    )
    weight = tables.weights["t"]
    rows = torch.randint(2, 9, (len(EDGES), WIDTH)).float()
    weight[EDGES] = rows.half()
    ids, offsets = EDGES.to(index_type), torch.arange(len(EDGES) + 1, dtype=index_type)
    out = tables(ids, offsets)
    assert torch.equal(out, rows)
    out.sum().backward()
    assert torch.equal(weight[EDGES].float(), rows - 1)
    assert torch.equal(nonzero_rows(weight), EDGES)
    served = nn.QuantizedTableBatchedEmbedding.from_float(tables, "int8")
    torch.testing.assert_close(served(ids, offsets).float(), rows - 1, atol=0.03, rtol=0)


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_a_lookup_output_and_its_gradient(pooling):
    table = torch.arange(7.0)[:, None].repeat(1, WIDTH)
    tables = nn.TableBatchedEmbedding(
        {"t": table.clone()}, pooling, opsmith.optim.SGD(lr=1), output_dtype=torch.float16
    )
    ids = torch.arange(ROWS, dtype=torch.int32) % 7
    out = tables(ids, torch.arange(ROWS + 1, dtype=torch.int32))
    assert torch.equal(out[:, -1], ids.half())
    gradient = marked(torch.float16)
    out.backward(gradient)
    expected = table.index_add(0, ids[EDGES], gradient[EDGES].float(), alpha=-1)
    assert torch.equal(tables.weights["t"], expected)


def test_jagged_rows_there_and_back():
    values = marked(torch.float16)
    offsets = torch.arange(0, ROWS + 1, 64, dtype=torch.int32)
    dense = torch.ops.opsmith.jagged_to_padded_dense(values, [offsets], [64])
    assert torch.equal(dense.view(ROWS, WIDTH), values)
    edges = values[EDGES]
    del values
    back = torch.ops.opsmith.dense_to_jagged(dense, [offsets])
    assert torch.equal(back[EDGES], edges)
    assert torch.equal(nonzero_rows(back), EDGES)


def test_a_product():
    a, b = torch.randint(9, (ROWS, 2)).half(), torch.randint(9, (2, WIDTH)).half()
    assert torch.equal(opsmith.gemm(a, b)[EDGES].float(), a[EDGES].float() @ b.float())


def test_a_convolution():
    source = torch.nn.Conv2d(1, WIDTH, 1, bias=False)
    x = torch.randn(1, 1, ROWS // 64, 64).half()
    y = nn.Conv2d.from_float(source, "float16")(x).permute(0, 2, 3, 1).view(ROWS, WIDTH)
    expected = x.flatten()[EDGES, None].float() * source.weight.flatten()
    torch.testing.assert_close(y[EDGES].float(), expected, atol=1e-3, rtol=2e-3)


def test_elementwise_operators():
    x = marked(torch.float16)
    assert torch.equal(functional.add(x, x)[EDGES], 2 * x[EDGES])
    assert torch.equal(functional.sum(x, 0), x[EDGES].sum(0))
    assert torch.equal(functional.permute(x, (1, 0))[:, EDGES], x[EDGES].T)


def test_block_copy():
    keys, values = marked(torch.int8), marked(torch.int8)
    pairs = torch.tensor([[ROWS - 1, 5], [0, ROWS - 2]])
    opsmith.copy_blocks([keys.view(ROWS, 16, 1, -1)], [values.view(ROWS, 16, 1, -1)], pairs)
    for cache in (keys, values):
        assert torch.equal(cache[pairs[:, 1]], cache[pairs[:, 0]])
        assert len(nonzero_rows(cache)) == len(EDGES) + 2


def test_random_numbers():
    whole = opsmith.random.Generator(seed=1).uniform_(torch.empty(ROWS, WIDTH))
    tail = opsmith.random.Generator(seed=1, offset=(ROWS - 1) * WIDTH).uniform_(torch.empty(WIDTH))
    assert torch.equal(whole[-1], tail)
