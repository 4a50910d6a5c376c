"""`torch.compile(model, backend="opsmith")`."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import opsmith
from support.programs import assert_same_results
from support.random_graphs import RandomGraph


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def native_call(function, *args):
    function(*args)
    with profile() as seen:
        result = function(*args)
    names = {event.name for event in seen.events()}
    assert "opsmith::_run_program" in names
    assert not names & {
        "aten::linear",
        "aten::convolution",
        "aten::addmm",
        "opsmith::_compile_program",
    }
    return result


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).eval()


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_it_is_native_at_every_shape(dynamic):
    model = RandomGraph(3, 12)
    compiled = torch.compile(model, backend="opsmith", dynamic=dynamic, fullgraph=True)
    for shape in ((2, 8, 5, 6), (3, 8, 7, 4), (1, 8, 9, 9)):
        x = torch.randn(shape)
        assert_same_results(native_call(compiled, x), model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(block().state_dict()),
        lambda model: model.load_state_dict(block().state_dict(), assign=True),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[0].weight.data[:, 1].add_(torch.arange(8) == 5, alpha=50),
        lambda model: model[1].running_mean.add_(-1),
    ],
)
def test_it_sees_new_weights(change, mode):
    with mode():
        model, x = block(), torch.randn(3, 8)
        compiled = torch.compile(model, backend="opsmith")
        compiled(x)
        change(model)
        assert_same_results(native_call(compiled, x), model(x))


class Indexed(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] + self.weight.index_select(0, ids[0])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@torch.no_grad()
def test_a_16_bit_table_is_not_widened_whole(kind):
    # Widened, this one row that is repeated would take 2 TB.
    table = torch.randn(1, 4).half().expand(2**37, 4)
    model, ids = kind.from_pretrained(table), torch.randint(2**37, (3, 2))
    found = torch.compile(model, backend="opsmith")(ids)
    assert torch.equal(found, table[0].expand_as(found))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, Indexed])
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_table_is_read_where_it_lies(kind, dynamic):
    model, ids = nn.Sequential(kind(50, 8), nn.Linear(8, 3)), torch.randint(50, (4, 2))
    compiled = torch.compile(model, backend="opsmith", dynamic=dynamic)
    with torch.no_grad():
        compiled(ids)
        model[0].weight.data[ids[0, 0]] = 7
        with profile() as seen:
            assert_same_results(compiled(ids), model(ids))
        assert "opsmith::_compile_program" not in {event.name for event in seen.events()}
        assert_same_results(native_call(compiled, ids), model(ids))
    model[1].requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"gradient|backward|derivative"):
        compiled(ids).sum().backward()


@torch.no_grad()
def test_modules_that_share_a_graph_have_their_own_weights():
    models, x = [block() for _ in range(3)], torch.randn(3, 8)
    compiled = [torch.compile(model, backend="opsmith") for model in models]
    for number in (0, 1, 2, 0):
        assert_same_results(native_call(compiled[number], x), models[number](x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, count):
        y = self.layer(x)
        self.total += y.sum(0)
        y = y.sin() if y.sum() > 0 else y.cos()
        return y[:count] + self.total


@torch.no_grad()
def test_state_graph_breaks_and_numbers():
    model, twin = Counting(), Counting()
    twin.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="opsmith")
    for count in (2, 3, 4, 5):
        x = torch.randn(6, 8)
        assert_same_results(compiled(x, count), twin(x, count))
        assert_same_results(model.total, twin.total)


@torch.no_grad()
def test_a_quantized_model_keeps_its_codes():
    model, x = opsmith.quantize_(block(), "int4", activations="int8"), torch.randn(3, 8)
    assert_same_results(native_call(torch.compile(model, backend="opsmith"), x), model(x))


def test_a_backward_pass_raises_instead_of_leaving_the_weights_out():
    model, x = block(), torch.randn(3, 8)
    result = torch.compile(model, backend="opsmith")(x)
    assert_same_results(result, model(x))
    with pytest.raises(RuntimeError, match="has no gradient for"):
        result.sum().backward()


@torch.no_grad()
def test_under_autocast():
    model, x = block(), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_results(torch.compile(model, backend="opsmith")(x), model(x), 2e-2)


def views_across_a_break(a, b):
    twice, half = (a * 2).t(), a[1:, ::2]
    row, spread, bits = twice[1], (b + 1)[:1].expand(3, -1), b.view(torch.int32)[1]
    torch._dynamo.graph_break()
    row.zero_()
    half.add_(1)
    bits.zero_()
    return twice.t().view(-1), spread, half, a.sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_pytorchs_strides_and_share_its_memory(dynamic):
    compiled = torch.compile(views_across_a_break, backend="opsmith", dynamic=dynamic)
    for rows, skipped in ((4, 0), (4, 1), (6, 2)):
        whole = torch.randn(2, rows + skipped, 5)
        twin = whole.clone()
        found = compiled(whole[0, skipped:].detach(), whole[1].clone())
        expected = views_across_a_break(twin[0, skipped:], twin[1].clone())
        assert_same_results([found, whole], [expected, twin])
        assert [x.stride() for x in found] == [x.stride() for x in expected]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 2))

    def forward(self, x):
        slot = self.rows[1:3]
        if x.sum() > 0:
            slot.copy_(x)
        return self.rows.sum(0)


def test_a_write_to_a_view_of_a_buffer_is_kept():
    assert torch.compile(Cache(), backend="opsmith")(torch.ones(2, 2)).tolist() == [2, 2]


@pytest.mark.parametrize("first", [0, 1])
def test_a_write_shows_in_an_argument_that_shares_its_memory(first):
    compiled = torch.compile(lambda a, b: a.add_(1) + b, backend="opsmith")
    for shared in (first, 1 - first):
        a = torch.ones(3)
        assert compiled(a, a[:] if shared else torch.ones(3)).tolist() == [3 + shared] * 3
