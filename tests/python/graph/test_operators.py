"""Each operator that is lowered, against PyTorch's own."""

import copy

import pytest
import torch
from torch.export import Dim

import opsmith
from support.operator_cases import CASES
from support.programs import Function, assert_same_results, operators_of


def inputs(batch, height, width):
    return torch.randn(batch, 4, height, width), torch.randint(4, (batch, height))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_it_is_native_and_right_at_other_sizes(name):
    model, example = Function(CASES[name]), inputs(3, 6, 8)
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO})
    program = opsmith.compile(model, example, dynamic_shapes=shapes)
    assert program.fallbacks == []
    x, i = example
    assert_same_results(program(x, i), model(x, i))
    # PyTorch's own decompositions of these take the sizes as plain numbers.
    if name not in ("sampling",):
        x, i = inputs(2, 9, 7)
    x = x.contiguous(memory_format=torch.channels_last) if name != "strides" else x
    assert_same_results(program(x, i), model(x, i))


def test_every_core_operator_for_inference_is_covered():
    from opsmith._compile.lowering import lowering_of
    from opsmith._compile.tracing import _decompositions

    aten = torch.ops.aten
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    packets = {getattr(aten, name.removeprefix("aten::").partition(".")[0]) for name in names}
    operators = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    left = {
        operator.overloadpacket.__name__
        for operator in operators
        if torch.Tag.core in operator.tags
        and not (lowering_of(operator) or operator in _decompositions())
    }
    training = {name for name in left if "backward" in name} | {"_native_batch_norm_legit"}
    sizes = {name for name in left if name.startswith("sym_")}
    random = {"native_dropout", "rand", "randn", "randperm"}
    shaped_by_data, complex_numbers = {"nonzero", "_local_scalar_dense"}, {"_fft_c2r", "_fft_r2c"}
    # No trace holds an operator that writes in place, such as atan2 with `out=`.
    assert left - training - sizes - random - shaped_by_data - complex_numbers <= {
        "atan2",
        "resize_",
    }


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("written norm", ["rms_norm"]),
        (
            "layers in a row",
            ["linear + gate + silu", "linear + clamp", "add", "linear + residual + tanh"],
        ),
    ],
)
def test_steps_are_fused(name, fused):
    assert operators_of(opsmith.compile(Function(CASES[name]), inputs(2, 3, 5))) == fused


def test_attention_and_rotary_embedding_are_found_where_they_are_written_out():
    found = operators_of(opsmith.compile(Function(CASES["written attention"]), inputs(2, 3, 5)))
    assert (found.count("attention"), found.count("rotary")) == (4, 1)
    assert not {"matmul", "softmax", "concat"} & set(found)


@pytest.mark.parametrize("hidden_rows", [slice(1, 2), slice(None)])
def test_a_query_that_sees_no_key_gets_what_its_spelling_gives(hidden_rows, tmp_path):
    def attend(x, seen):
        added = (2 * x) @ x.mT + torch.where(seen, 0, -torch.inf)
        spelled = [(x @ x.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ x, added.softmax(-1) @ x]
        return *spelled, torch.nn.functional.scaled_dot_product_attention(x, x, x, seen)

    x, seen = torch.randn(2, 3, 5, 4), torch.ones(5, 5, dtype=torch.bool)
    opsmith.compile(Function(attend), (x, seen)).save(tmp_path / "program")
    program = opsmith.load(tmp_path / "program")
    assert operators_of(program).count("attention") == 3
    seen[hidden_rows] = False
    torch.testing.assert_close(program(x, seen), attend(x, seen), equal_nan=True)


def test_spelled_out_attention_keeps_the_nan_of_a_hidden_value():
    def attend(x, values):
        return (x @ x.mT).masked_fill(torch.arange(5) > 2, -torch.inf).softmax(-1) @ values

    arguments = torch.randn(1, 1, 5, 4), torch.randn(1, 1, 5, 4)
    arguments[1][..., 4, 0] = torch.nan
    program = opsmith.compile(Function(attend), arguments)
    assert "attention" in operators_of(program)
    torch.testing.assert_close(program(*arguments), attend(*arguments), equal_nan=True)


class PooledEmbedding(torch.nn.Embedding):
    """Unlike an `EmbeddingBag`, it is a table that `tables=` quantizes."""

    def __init__(self, **options):
        super().__init__(9, 70)
        self.options = options

    def forward(self, ids, offsets, factors=None):
        return torch.nn.functional.embedding_bag(
            ids, self.weight, offsets, per_sample_weights=factors, **self.options
        )


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("mode", "padding"), [("sum", None), ("sum", 2), ("mean", None), ("mean", 2)]
)
@torch.no_grad()
def test_bags_of_any_length(stored, mode, padding):
    last = padding is None
    model = PooledEmbedding(mode=mode, padding_idx=padding, include_last_offset=last)
    model.weight[2] = 100
    model = model if stored == "int8" else model.to(getattr(torch, stored))

    def batch(*lengths):
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        ids = torch.randint(9, (sum(lengths),))
        factors = [torch.rand(len(ids)).to(model.weight.dtype)] if mode == "sum" else []
        return ids, offsets if last else offsets[:-1].clone(), *factors

    example = batch(2, 0, 3)
    options = {"tables": "int8"} if stored == "int8" else {}
    shapes = ({0: torch.export.Dim.AUTO},) * len(example)
    program = opsmith.compile(model, example, dynamic_shapes=shapes, **options)
    assert program.fallbacks == []
    assert ("embedding" in operators_of(program)) == (stored == "int8")
    for given in (example, batch(0, 300, 1, 0, 7, 0), batch(*[3] * 2000)):
        exact = [x.double() if x.is_floating_point() else x for x in given]
        expected = copy.deepcopy(model).double()(*exact)
        tolerance = 1e-5 if stored == "float32" else 2e-2
        scale = expected.abs().amax(1, keepdim=True)
        assert ((program(*given) - expected).abs() <= tolerance * scale).all()


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 1, 2, 3], [1, 2, 3], "the first offset must be 0, got 1"),
        ([0, 1, 2, 3], [0, 3, 1], "bag 1 runs from 3 to 1"),
        ([0, 1, 2, 3], [0, 2, 9], "within the 4 ids, but bag 1 runs from 2 to 9"),
        ([0, 1, 2, 3], [0, -5, 2], "bag 0 runs from 0 to -5"),
        ([0, -1, 2, 3], [0, 1, 2], "is -1, but there are 4"),
    ],
)
def test_bad_bags_are_refused(ids, offsets, message):
    model = torch.nn.EmbeddingBag(4, 2, mode="sum", padding_idx=0)
    program = opsmith.compile(model, (torch.arange(4), torch.arange(3)))
    with pytest.raises(RuntimeError, match=message):
        program(torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x, i: torch.nn.functional.embedding(i + 3, torch.ones(4, 2)),
            "is 4, but there are 4",
        ),
        (lambda x, i: x[:, i - 6], "-5 is out of range for an axis of size 4"),
        (lambda x, i: x[0, 0][i * 0, i + 9], "10 is out of range for an axis of size 5"),
        (lambda x, i: x[..., 0].scatter(1, -i[:, None], 1.0), "is -1, but there are 4"),
        (lambda x, i: torch.nn.functional.one_hot(i + 3, 4), "Class values must be smaller"),
        (lambda x, i: 7 // (i - 1), "divided by zero"),
    ],
)
def test_a_bad_index_is_refused(function, message):
    x, i = torch.randn(2, 4, 3, 5), torch.ones(2, 3, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=message):
        opsmith.compile(Function(function), (x, i))(x, i)
