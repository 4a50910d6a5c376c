"""A quantized weight gives what the float tensor of its values would, whatever is done with it."""

import copy
import io
import pickle

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given
from torch import nn
from torch.nn import functional as stock
from torch.testing import assert_close

import opsmith
from opsmith.nn import Conv2d, QuantizedLinear, QuantizedWeight
from support.models import calls_of
from support.number_formats import decode

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
FORMATS = st.sampled_from(["int8", "uint4", "int4", "mxfp4", "float16", "hifloat8", "fp8_e4m3"])


class Experts(nn.Module):
    def __init__(self, count, outputs, inputs, transposed):
        super().__init__()
        self.is_transposed = transposed
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        self.stack = nn.Parameter(torch.randn(shape))


def matrix(outputs=72, inputs=40, weights="int4"):
    """A weight, and its values as an independent decoder finds them."""
    weight = QuantizedLinear.from_float(nn.Linear(inputs, outputs), weights).weight
    return weight, decode(weight.scaled_matrix()).float()


def stack(count, outputs, inputs, transposed, weights="int4"):
    """The same for experts, both as [count, inputs, outputs]."""
    weight = opsmith.quantize_(Experts(count, outputs, inputs, transposed), weights).stack
    values = decode(weight.scaled_matrix()).float().view(count, outputs, inputs).mT
    return weight if transposed else weight.mT, values


X, IDS = torch.linspace(-1, 1, 240).view(2, 3, 40), torch.tensor([[3, 71], [0, 3]])
ON_KERNELS = {
    "linear": lambda w: stock.linear(X, w, torch.ones(72)),
    "a bias that broadcasts": lambda w: stock.linear(X[0], w, torch.ones(3, 1)),
    "keywords": lambda w: stock.linear(input=X, weight=w),
    "matmul": lambda w: X @ w.T,
    "strided input": lambda w: torch.matmul(X.transpose(0, 1), w.t()),
    "vector": lambda w: X[0, 0] @ w.transpose(0, 1),
    "on the left": lambda w: w @ X[0].T,
    "addmm": lambda w: torch.addmm(torch.ones(72), X[0], w.permute(1, 0)),
    "einsum": lambda w: torch.einsum("btk,nk->btn", X, w),
    "chunks": lambda w: [stock.linear(X, part) for part in w.chunk(3)],
    "slice": lambda w: stock.linear(X, w[5:70], torch.arange(65.0)),
    "heads": lambda w: stock.linear(X, w.view(3, 24, 40)[2]),
    "cast": lambda w: stock.linear(X, w.data.to(X.dtype).detach().clone()),
}
ON_VALUES = {
    "embedding": lambda w: stock.embedding(IDS.int(), w, padding_idx=0),
    "index": lambda w: [w[IDS], w[IDS - 72], w.index_select(0, IDS[0]), w[IDS[0], 1:], w[3, 4]],
    "mask": lambda w: w[torch.arange(72) % 3 == 0],
    "columns": lambda w: stock.linear(X[..., :8], w[:, :8]),
    "every other row": lambda w: stock.linear(X, w[::2]),
    "the other way": lambda w: torch.ones(2, 72) @ w,
    "itself": lambda w: w @ w.T,
    "scaled sum": lambda w: torch.addmm(torch.ones(72), X[0], w.T, alpha=2),
    "arithmetic": lambda w: [w * 2, -w, w.abs().amax(1), stock.normalize(w), torch.cat([w, w])],
    "layouts": lambda w: [w.T.contiguous().view(-1), w.T.reshape(-1) + 0, w[:0] + 0],
    "float64": lambda w: stock.linear(X.double(), w.double()),
    "bits": lambda w: w.view(torch.int32),
    "lists": lambda w: [torch.tensor(w.tolist()), torch.tensor(w.numpy())],
    "likes": lambda w: [torch.zeros_like(w), w.new_ones(3), torch.empty_like(w).fill_(0.3)],
    "our own operator": lambda w: opsmith.linear(X, w),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ON_KERNELS | ON_VALUES)
def test_an_operation_gives_the_float_result(name, mode):
    (weight, values), operation = matrix(), (ON_KERNELS | ON_VALUES)[name]
    with mode():
        assert_close(operation(weight), operation(values))
        assert ("gather_weights" in calls_of(lambda: operation(weight))) != (name in ON_KERNELS)


@pytest.mark.parametrize("name", ON_KERNELS)
def test_gradients_reach_the_weight_if_it_asks_for_them(name):
    weight, values = (each.requires_grad_() for each in matrix())
    results = [torch.utils._pytree.tree_leaves(ON_KERNELS[name](w)) for w in (weight, values)]
    if name != "cast":
        for result in results:
            sum(y.square().sum() for y in result).backward()
        assert_close(weight.grad, values.grad, rtol=1e-4, atol=1e-4)
    assert [y.requires_grad for y in results[0]] == [y.requires_grad for y in results[1]]


@given(st.integers(1, 5), st.integers(1, 140), st.integers(1, 70), st.booleans(), FORMATS)
def test_experts_multiply_on_the_kernels(count, outputs, inputs, transposed, weights):
    weight, values = stack(count, outputs, inputs, transposed, weights)
    x, ends = torch.randn(count, 3, inputs), torch.randint(3 * count, (count,)).sort()[0].int()
    by_group = torch.zeros(3 * count, outputs)
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        by_group[start:end] = x.flatten(0, 1)[start:end] @ values[expert]

    def multiply():
        close = {"rtol": 1e-4, "atol": 1e-4}
        assert_close(torch.bmm(x, weight), x @ values, **close)
        assert_close(x[0] @ weight[torch.tensor(count - 1)], x[0] @ values[-1], **close)
        assert_close(stock.grouped_mm(x.flatten(0, 1), weight, offs=ends), by_group, **close)

    assert "gather_weights" not in calls_of(multiply)
    assert_close([weight + 0, weight[ends.long() % count]], [values, values[ends.long() % count]])


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_filters_have_pytorchs_order(kind, groups):
    source, x = kind(4, 8, (2, 3), 2, groups=groups), torch.randn(2, 4, 7, 7)
    weight = Conv2d.from_float(source, "float32").weight
    assert torch.equal(weight, source.weight)
    assert torch.equal(weight.view(len(weight), -1)[1], source.weight.flatten(1)[1])
    convolve = stock.conv2d if kind is nn.Conv2d else stock.conv_transpose2d
    assert "convolve" in calls_of(lambda: convolve(x, weight, groups=groups))
    assert_close(*(convolve(x, w, None, 2, 1, groups=groups) for w in (weight, source.weight)))


WRITES = {
    "add": lambda w: w.add_(1e-4),
    "through data": lambda w: w.data.mul_(1.001),
    "through a view": lambda w: w.T[3].zero_(),
    "rows": lambda w: w.__setitem__(IDS, 1.0),
    "out": lambda w: torch.add(torch.ones(72, 40), 1, out=w),
    "new data": lambda w: setattr(w, "data", w.data + 1e-4),
    "new data of another shape": lambda w: setattr(w, "data", torch.ones(9, 40)),
    "list": lambda w: torch._foreach_mul_([w], 1.001),
    "initializer": nn.init.ones_,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_exact_and_leaves_copies_alone(name):
    weight, values = matrix()
    twin, before = copy.deepcopy(weight), values.clone()
    WRITES[name](weight), WRITES[name](values)
    assert (weight.format, twin.format) == ("float32", "int4")
    assert torch.equal(weight, values)
    assert torch.equal(twin, before)
    assert_close(stock.linear(X, weight), stock.linear(X, values))
    assert torch.equal(pickle.loads(pickle.dumps(weight)), values)


def test_a_write_that_changes_nothing_keeps_the_codes():
    weight, values = matrix()
    assert weight.copy_(values) is weight
    with pytest.raises(RuntimeError, match="must match the size"):
        weight.add_(torch.ones(3))
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    assert weight.format == "int4"


def test_an_optimizer_trains_a_layer_as_it_would_the_float_one():
    layer, twin = QuantizedLinear.from_float(nn.Linear(40, 72), "int4"), nn.Linear(40, 72)
    twin.load_state_dict({"weight": layer.weight + 0, "bias": layer.bias})
    for each in (layer.requires_grad_(), twin):
        optimizer = torch.optim.SGD(each.parameters(), 1e-3, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            each(X).square().sum().backward()
            optimizer.step()
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("weights", ["int4", "mxfp8", "bfloat16"])
def test_it_is_saved_as_codes_that_a_safe_load_takes(weights):
    weight = matrix(weights=weights)[0]
    torch.save([weight, weight.half()[3:].T], file := io.BytesIO())
    whole, view = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (type(whole), whole.format) == (QuantizedWeight, weights)
    assert (isinstance(whole, nn.Parameter), isinstance(view, nn.Parameter)) == (True, False)
    assert torch.equal(whole, weight)
    assert torch.equal(view, weight.half()[3:].T)


@pytest.mark.parametrize("index", [-1, 72])
def test_a_row_that_is_not_there_is_refused(index):
    with pytest.raises(RuntimeError, match=rf"rows\[1\] is {index}, but the weights have 72 rows"):
        stock.embedding(torch.tensor([0, index]), matrix()[0])
