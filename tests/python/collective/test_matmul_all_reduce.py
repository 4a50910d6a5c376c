import csv
import functools

import pytest
import safetensors.torch
import torch

import opsmith
from opsmith import formats
from opsmith.nn import ColumnParallelLinear, QuantizedLinear, RowParallelLinear
from support import products
from support.number_formats import decode
from support.products import ROWS, Problem, Row
from support.ranks import on_threads

ALONE = opsmith.Communicator()
WEIGHTS = [
    *({"weights": name} for name in ("float32", "float16", "bfloat16", "int8", "int4")),
    *({"weights": name} for name in ("fp8_e4m3", "fp8_e5m2", "hifloat8", "mxfp8", "mxfp4")),
    {"weights": "int4", "group_size": 32, "offsets": True},
    {"weights": "int8", "activations": "int8"},
    {"weights": "mxfp4", "activations": "int8"},
]


def first_row(mode, **fields):
    return next(row for row in ROWS if row.mode == mode and fields.items() <= row._asdict().items())


def test_the_rows_are_canns(request):
    assert len(set(ROWS)) == 66
    if (path := request.config.getoption("--dtype-rows")) is None:
        pytest.skip("needs --dtype-rows PATH")
    with path.open() as file:
        rows = [Row(*(row[name] for name in Row._fields)) for row in csv.DictReader(file)]
    unscaled = ("plain", "weight_int", "weight_fp8")
    assert {r._replace(dequant_scale="") if r.mode in unscaled else r for r in rows} == set(ROWS)


@pytest.mark.parametrize(
    "row", [*ROWS, Row("plain", "float32", "float32", "ND", "float32")], ids="-".join
)
def test_each_row_on_two_ranks(row):
    on_threads(2, lambda c: [products.check_row(c, row, variant) for variant in products.VARIANTS])


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("leading", "n"), [((1,), 20_000), ((2, 135), 1304), ((0,), 8), ((3,), 0)])
def test_products_of_many_pieces_or_none(size, leading, n):
    rows = [first_row("plain"), first_row("int8"), first_row("weight_int")]
    rows += [first_row("fp8_token_or_block")] * (0 not in (*leading, n))
    on_threads(
        size, lambda c: [products.check_row(c, row, 5, leading=leading, n=n) for row in rows]
    )


@pytest.mark.parametrize("mode", ["plain", "weight_int"])
@pytest.mark.parametrize("variant", [0, 5])
def test_without_depth_bias_and_x3_are_still_summed(mode, variant):
    on_threads(2, lambda c: products.check_row(c, first_row(mode), variant, k=0))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("x1", ["int8", *products.FP8])
def test_compressed_sums_follow_their_formulas(size, x1):
    shapes = [{}, {"leading": (1,), "n": 8}, {"leading": (270,), "n": 1304}]
    on_threads(size, lambda c: [products.check_compression(c, x1, **shape) for shape in shapes])


def test_known_answers():
    def compressed(c):
        codes = torch.tensor([[[5, 100]], [[3, 20]]], dtype=torch.int8)[c.rank]
        scales = {
            "comm_quant_scale_1": torch.tensor([0.5, 0.5]),
            "comm_quant_scale_2": torch.tensor([1.0, 2]),
        }
        one = torch.ones(1, 1)
        integers = opsmith.matmul_all_reduce(
            one.char(), codes, c, dequant_scale=torch.tensor([0.25, 1]), **scales
        )
        fp8 = opsmith.matmul_all_reduce(
            *[one.to(torch.float8_e4m3fn), torch.ones(1, 2).to(torch.float8_e4m3fn), c],
            dequant_scale=torch.tensor([[448.0, 17], [448, 100]])[c.rank],
            pertoken_scale=one[0],
            y_dtype=torch.float32,
            comm_quant_mode=1,
        )
        x = torch.tensor([[[11.0]], [[39.0]]])[c.rank]
        plain = opsmith.matmul_all_reduce(x, one, c, bias=one[0], x3=10 * one)
        return integers.tolist(), fp8.tolist(), plain.item()

    assert on_threads(2, compressed) == [([[2, 84]], [[896, 112]], 72)] * 2


def test_weights_packed_beforehand_give_the_same_sum():
    problem = Problem(first_row("int8", x2_layout="ND"), 3, 0)
    expected = problem.run(ALONE)
    problem.x2 = QuantizedLinear.from_codes(formats.ScaledMatrix(problem.x2.T, "int8"))
    assert torch.equal(problem.run(ALONE), expected)

    x, weight = (formats.quantize(torch.randn(rows, 128), "mxfp8") for rows in (3, 20))
    layer, scales = QuantizedLinear.from_codes(weight), x.scales.view(3, 2, 2)
    y = opsmith.matmul_all_reduce(
        x.codes, layer, ALONE, pertoken_scale=scales, y_dtype=torch.float32
    )
    torch.testing.assert_close(y, (decode(x) @ decode(weight).T).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "options", WEIGHTS, ids=lambda options: "-".join(map(str, options.values()))
)
@torch.no_grad()
def test_parallel_layers_add_their_bias_once(options):
    whole, x, residual = torch.nn.Linear(128, 36), torch.randn(2, 3, 128), torch.randn(2, 3, 36)

    def body(c):
        row = RowParallelLinear.from_float(whole, c, **options)
        column = ColumnParallelLinear.from_float(whole, c, **options, gather_output=True, parts=3)
        own = x.chunk(2, -1)[c.rank]
        return (
            row(own, residual),
            row.shard(own),
            opsmith.matmul_all_reduce(own, row.shard, c),
            column(x),
        )

    (summed, first, twice, joined), (again, second, *_) = on_threads(2, body)
    assert torch.equal(summed, again)
    torch.testing.assert_close(twice, first + second)
    torch.testing.assert_close(summed, first + second - whole.bias + residual)
    torch.testing.assert_close(summed, whole(x) + residual, rtol=0, atol=0.3)
    torch.testing.assert_close(joined, QuantizedLinear.from_float(whole, **options)(x))


def test_a_shard_loads_into_a_layer_built_on_the_meta_device():
    layer, x = RowParallelLinear.from_float(torch.nn.Linear(16, 8), ALONE, "int8"), torch.randn(16)
    empty = RowParallelLinear.from_float(torch.nn.Linear(16, 8, device="meta"), ALONE, "int8")
    empty.load_state_dict(layer.state_dict())
    assert torch.equal(empty(x), layer(x))


@pytest.mark.parametrize("kind", [RowParallelLinear, ColumnParallelLinear])
def test_another_ranks_share_is_not_loaded(kind):
    whole = torch.nn.Linear(16, 8)
    first, second = on_threads(2, lambda c: torch.nn.Sequential(kind.from_float(whole, c)))
    saved = safetensors.torch.load(safetensors.torch.save(first.state_dict()))
    own = second.state_dict()
    first.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="share of rank 0 of 2, but this is rank 1 of 2"):
        second.load_state_dict(saved)
    assert torch.equal(second.state_dict()["0.shard.weight"], own["0.shard.weight"])
    second.load_state_dict({key: own[key] for key in own if key != "0.share"})


def test_a_backward_pass_is_refused():
    y = opsmith.matmul_all_reduce(torch.ones(2, 4), torch.nn.Linear(4, 3).weight.t(), ALONE)
    with pytest.raises(RuntimeError, match="no gradient"):
        y.relu_().sum().backward()


def test_layers_compile_whole():
    layer, weight = RowParallelLinear.from_float(torch.nn.Linear(16, 8), ALONE), torch.randn(8, 4)
    column = ColumnParallelLinear.from_float(torch.nn.Linear(4, 6), ALONE, gather_output=True)

    def model(x):
        y = ALONE.all_reduce(opsmith.matmul_all_reduce(layer(x), weight, ALONE) + 1)
        return ALONE.reduce_scatter(column(y))

    x = torch.randn(2, 3, 16)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize(
    ("mode", "variant", "changes", "message"),
    [
        ("plain", 0, {"reduce_op": "max"}, "must be 'sum'"),
        ("plain", 0, {"x3": torch.ones(136).half()}, r"x3 must have shape \[2, 5, 136\]"),
        ("plain", 0, {"x3": torch.ones(2, 5, 136)}, "x3 must be torch.float16"),
        ("plain", 0, {"bias": torch.ones(3)}, r"bias must have shape \[136\]"),
        ("plain", 0, {"x2": torch.ones(200, 136)}, "x2 is float32"),
        ("plain", 0, {"x2": torch.ones(199, 136).half()}, "K = 200"),
        ("plain", 0, {"x2": torch.ones(200, 136).byte()}, "needs x2_dtype"),
        ("plain", 0, {"x2": torch.ones(200, 136).double()}, "x2 cannot be torch.float64"),
        ("plain", 0, {"x1": None}, "x1 and x2 are needed"),
        ("plain", 0, {"x2_dtype": "hifloat8"}, "cannot hold hifloat8"),
        (
            "plain",
            0,
            {"x2": formats.FractalNZ(torch.ones(1, 1, 16, 16).half(), (200, 136))},
            "stored as",
        ),
        ("plain", 0, {"pertoken_scale": torch.ones(10)}, "pertoken_scale does not apply"),
        ("plain", 0, {"comm_quant_mode": 1}, "needs x1 in e4m3fn or e5m2"),
        ("plain", 0, {"y_dtype": torch.float64}, "x3 must be torch.float64"),
        ("weight_int", 0, {"antiquant_scale": None}, "antiquant_scale is needed"),
        ("weight_int", 2, {"antiquant_offset": torch.ones(1)}, "antiquant_offset must have shape"),
        ("weight_int", 4, {"antiquant_group_size": 32}, r"must have shape \[7, 136\]"),
        ("weight_int", 4, {"antiquant_group_size": 60}, "multiple of 8"),
        ("weight_fp8", 2, {"antiquant_offset": torch.ones(136)}, "does not apply"),
        ("int8", 0, {"dequant_scale": None}, "dequant_scale is needed"),
        ("int8", 0, {"antiquant_scale": torch.ones(1)}, "antiquant_scale does not apply"),
        ("int8", 0, {"bias": torch.ones(136)}, "bias must be int32"),
        ("int8", 0, {"comm_quant_scale_1": torch.ones(136)}, "go together"),
        (
            "int8",
            0,
            {"comm_quant_scale_1": torch.ones(136), "comm_quant_scale_2": torch.zeros(136)},
            "positive",
        ),
        ("fp8_static", 0, {"y_dtype": None}, "y_dtype is needed"),
        ("fp8_static", 0, {"comm_quant_mode": 1}, "a scale per token"),
        ("fp8_token_or_block", 4, {"bias": torch.ones(136)}, "bias does not apply"),
        ("fp8_token_or_block", 4, {"group_sizes": [1, 1, 32]}, "group_sizes is"),
        ("fp8_token_or_block", 5, {"dequant_scale": torch.ones(2, 2)}, "ambiguous"),
        ("mxfp8", 0, {"pertoken_scale": None}, "pertoken_scale"),
        ("mxfp8", 0, {"pertoken_scale": torch.ones(10, 4, 2)}, "must be e8m0"),
    ],
)
def test_bad_arguments_name_the_cause(mode, variant, changes, message):
    problem = Problem(first_row(mode), variant, 0)
    call = functools.partial(
        opsmith.matmul_all_reduce, x1=problem.x1, x2=problem.x2, **problem.options
    )
    with pytest.raises((RuntimeError, ValueError), match=f"matmul_all_reduce: .*{message}"):
        call(communicator=ALONE, **changes)
