"""What a user does with a program: calls it, saves it, and gives it the wrong things."""

import collections
import copy
import dataclasses
import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import opsmith
from opsmith.cli import main
from support.models import Everything, everything_inputs
from support.programs import Function, assert_same_results, error, operators_of

BATCH = ({0: Dim("batch", max=64)},)
Pair = collections.namedtuple("Pair", ["low", "high"])


def small():
    return nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 3)).eval()


@pytest.fixture
def saved(tmp_path):
    opsmith.compile(small(), torch.randn(2, 16), dynamic_shapes=BATCH).save(tmp_path / "program")
    return tmp_path / "program"


class Structured(nn.Module):
    def forward(self, x, extras, scale=1.0, *, mask=None, flip=False):
        y = (x + extras["a"] + extras["b"][1]) * scale
        y = y.flip(0) if flip else y
        return {"pair": Pair(y.amin(), y.amax()), "top": y.max(0), "rest": [y * mask, None, 3]}


def test_arguments_and_results_keep_their_structure(tmp_path):
    x, extras = torch.randn(3), {"a": torch.randn(3), "b": (None, torch.randn(1))}
    program = opsmith.compile(Structured(), (x, extras, 2.0), {"flip": True, "mask": x})
    program.save(tmp_path / "program")
    mask, reordered = torch.randn(3), dict(reversed(extras.items()))
    expected = Structured()(x, extras, 2.0, mask=mask, flip=True)
    for each in (program, opsmith.load(tmp_path / "program"), pickle.loads(pickle.dumps(program))):
        found = each(x, scale=2.0, extras=reordered, mask=mask, flip=True)
        assert_same_results(found, expected)
        assert (found["pair"].high, found["top"].indices) == (
            expected["pair"].high,
            expected["top"].indices,
        )
    with pytest.raises(ValueError, match=r"compiled for scale=2\.0, got 3\.0"):
        program(x, extras, 3.0, mask=mask, flip=True)
    with pytest.raises(TypeError, match="only the arguments it was compiled with"):
        program(x, extras, 2.0, mask=mask)
    with pytest.raises(TypeError, match=r"extras\['b'\] must be a tuple with 2 entries"):
        program(x, {"a": x, "b": x}, 2.0, mask=mask, flip=True)


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    hidden: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


def test_a_class_of_results_that_another_process_lacks(tmp_path):
    program = opsmith.compile(Function(lambda x: Scores(x + 1)), torch.zeros(2))
    assert type(program(torch.zeros(2))) is Scores
    program.save(tmp_path / "program")
    code = """
import sys, torch, opsmith
found = opsmith.load("program")(torch.ones(2))
assert found.logits is found["logits"] is found[0] and found.logits.tolist() == [2, 2]
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (
            torch.zeros(65, 16),
            r"input must have shape \[batch, 16\] with batch from 0 to 64, got \[65, 16\]",
        ),
        (torch.zeros(2, 17), r"must have shape \[batch, 16\].* got \[2, 17\].* dynamic_shapes"),
        (torch.zeros(16), r"must have shape \[batch, 16\], got \[16\]"),
        (torch.zeros(2, 16).double(), "must be float32, got float64"),
        (torch.zeros(2, 16, device="meta"), "Meta"),
        ([1.0], "must be a tensor, got list"),
    ],
)
def test_an_input_outside_what_was_compiled_is_refused(saved, x, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        opsmith.load(saved)(x)


def test_ordinary_tensors_just_work():
    model = small()
    program = opsmith.compile(model, torch.randn(1, 16), dynamic_shapes=BATCH)
    x = torch.randn(16, 40).T
    for given in (
        x,
        x[::3],
        x[:0],
        x[:1].expand(5, 16),
        torch._neg_view(x),
        torch.randn(17)[None, 1:],
    ):
        assert_same_results(program(given), model(given).detach())


@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (lambda x: x + 1 if x.size(0) == 1 else x, 1, "with x_0 at least 2"),
        (lambda x: x.squeeze(), 1, "x_0 != 1"),
        (
            lambda x: x + 1 if x.size(0) % 3 == 0 else x,
            9,
            r"satisfy Mod\(x_0, 3\) != 0, and these do not, where x_0 is 9",
        ),
        (lambda x: x[::2].squeeze(0), 2, "satisfy|at least 3"),
        (lambda x: x[:5], 3, "at least 5"),
    ],
)
def test_a_size_at_which_the_model_would_do_something_else_is_refused(function, size, message):
    program = opsmith.compile(
        Function(function), torch.randn(8, 2), dynamic_shapes=({0: Dim.AUTO},)
    )
    assert_same_results(program(x := torch.randn(7, 2)), function(x))
    with pytest.raises(RuntimeError, match=message):
        program(torch.randn(size, 2))


def test_sizes_that_are_derived_from_another():
    half = Dim("half", max=20)
    model = Function(lambda x, i: x.view(-1, 2).sum(1) + i[1:])
    program = opsmith.compile(
        model, (torch.randn(8), torch.randn(5)), dynamic_shapes=({0: 2 * half}, {0: half + 1})
    )
    assert_same_results(program(x := torch.randn(14), i := torch.randn(8)), model(x, i))
    with pytest.raises(RuntimeError, match=r"must have shape \[2\*half\], where half is 7"):
        program(torch.randn(15), i)


class WithFallbacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(9, 4)
        self.register_buffer("edges", torch.linspace(-1, 1, 5))

    def forward(self, x):
        hidden = self.first(x).relu()
        spectrum = self.last(torch.fft.rfft(hidden).abs())
        kept = spectrum[spectrum[:, 0] > spectrum[:, 0].mean()]
        buckets = torch.bucketize(hidden, self.edges)
        return kept.tanh().sum(0) * x.size(0), buckets + hidden.argmax().item(), spectrum.T


@torch.no_grad()
def test_what_has_no_native_form_runs_in_pytorch(tmp_path):
    model = WithFallbacks()
    program = opsmith.compile(model, torch.randn(4, 8), dynamic_shapes=({0: Dim("n", min=2)},))
    assert {"aten._fft_r2c.default", "aten.bucketize.Tensor"} <= set(program.fallbacks)
    assert not any("linear" in name or "tanh" in name for name in program.fallbacks)
    expected = model(x := torch.randn(11, 8))
    model.edges.zero_()
    assert_same_results(program(x), expected)
    assert program.profile(x)[-1].operator == "PyTorch"
    with pytest.raises(RuntimeError, match=r"must have shape \[n, 8\]"):
        program(torch.randn(3, 7))
    with pytest.raises(ValueError, match=r"cannot be saved.*aten\._fft_r2c\.default"):
        program.save(tmp_path / "program")
    assert not list(tmp_path.iterdir())


def test_a_branch_on_data_runs_in_pytorch():
    model = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (2 * x,)) + 1)
    program = opsmith.compile(model, torch.ones(3))
    assert program.fallbacks == ["cond"]
    for x in (torch.ones(3), -torch.ones(3)):
        assert_same_results(program(x), model(x))


def test_a_model_that_writes_to_its_input_still_does():
    program = opsmith.compile(Function(lambda x: x.relu_().sum()), torch.zeros(2))
    assert program(x := torch.tensor([-1.0, 2.0])) == 2
    assert x.tolist() == [0, 2]


def test_a_model_in_training_is_refused_or_keeps_its_randomness():
    with pytest.raises(ValueError, match=r"changes its own '.*'.*call model\.eval\(\) first"):
        opsmith.compile(nn.BatchNorm1d(3), torch.randn(4, 3))
    program = opsmith.compile(nn.Dropout(), x := torch.ones(99))
    assert program.fallbacks
    assert not torch.equal(program(x), program(x))


def test_the_model_is_left_alone_and_the_program_has_its_own_weights():
    model, x = small(), torch.randn(5, 16)
    before, expected = copy.deepcopy(model.state_dict()), model(x).detach()
    program = opsmith.compile(model, x)
    opsmith.compile(model, x, weights="int8", calibration=[x])
    assert_same_results(model.state_dict(), before, 0)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    del model
    assert_same_results(program(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    model, x = small().to(dtype), torch.randn(5, 16, dtype=dtype)
    program = opsmith.compile(model, x)
    assert program.fallbacks == []
    assert_same_results(program(x), model(x).detach(), 1e-12 if dtype == torch.float64 else 2e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "float16"},
        {"weights": "int8"},
        {"weights": "int4", "activations": "int8"},
        {"weights": "mxfp4"},
        {"weights": "fp8_e4m3"},
    ],
)
@torch.no_grad()
def test_formats_are_those_of_quantize_(options, tmp_path):
    layers = [nn.Embedding(99, 64), nn.Conv2d(2, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)).eval()
    program = opsmith.compile(model, ids := torch.randint(99, (3, 2, 5)), **options)
    floats, quantized = model(ids), opsmith.quantize_(model, **options)(ids)
    assert error(program(ids), quantized) < 0.1 * error(quantized, floats)

    # A model that is quantized already keeps its codes, whatever it uses them for.
    model, inputs = opsmith.quantize_(Everything().eval(), **options), everything_inputs()
    opsmith.compile(model, inputs).save(tmp_path / "program")
    bound = 0.02 if "activations" in options else 1e-5
    assert error(opsmith.load(tmp_path / "program")(*inputs), model(*inputs)) < bound


def test_an_input_whose_size_is_a_sum_of_later_ones():
    class Masked(nn.Module):
        def forward(self, mask, past, new):
            return torch.cat([past, new]) * mask

    def arguments(past, new):
        return torch.randn(past + new), torch.randn(past), torch.randn(new)

    program = opsmith.compile(Masked(), arguments(3, 3), dynamic_shapes=({0: Dim.AUTO},) * 3)
    given = arguments(7, 2)
    assert_same_results(program(*given), Masked()(*given))


def test_tables_have_a_format_of_their_own():
    model, ids = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 8)), torch.arange(9)
    program = opsmith.compile(model, ids, tables="int8")
    assert program.tables == {"0": "int8"}
    assert "float32 [8, 64]" in program.describe()
    assert 0 < error(program(ids), model(ids).detach()) < 0.01


def test_calibration_keeps_a_transformers_residual_stream_exact():
    layer = nn.TransformerEncoderLayer(
        32, 2, 64, activation="gelu", batch_first=True, norm_first=True
    )
    samples = [{"src": torch.randn(4, 9, 32)} for _ in range(4)]
    program = opsmith.compile(layer.eval(), (), samples[0], weights="int8", calibration=samples)
    assert operators_of(program)[-3:] == [
        "cast + codes",
        "linear + gelu + codes",
        "linear + residual",
    ]
    x = torch.randn(4, 9, 32)
    assert error(program(x), layer(x).detach()) < 0.02
    x[0, 0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="met a NaN"):
        program(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "int3"),
        ({"activations": "int8"}, "needs integer"),
        ({"weights": "int4", "calibration": [torch.zeros(2, 16)]}, "needs 'int8' or 'int7'"),
        ({"weights": "int8", "calibration": []}, "no samples"),
        ({"weights": "int8", "calibration": [torch.zeros(2, 16) / 0]}, "sample 0 holds a NaN"),
        ({"without": ["fusion"]}, "a rewrite must be one of"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        opsmith.compile(small(), torch.zeros(2, 16), **options)


def test_threads_share_a_program(saved):
    program, inputs = opsmith.load(saved), [torch.randn(n % 64 + 1, 16) for n in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_results(list(pool.map(program, inputs)), list(map(program, inputs)), 0)


def test_only_a_backward_pass_raises(saved):
    program, x = opsmith.load(saved), torch.randn(2, 16, requires_grad=True)
    with torch.inference_mode():
        expected = program(x)
    found = program(x)
    assert torch.equal(found, expected)
    with pytest.raises(RuntimeError, match="has no gradient for"):
        found.sum().backward()
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(program, (x,), (x,))
    assert torch.equal(
        torch.compile(lambda x: program(x) + 0, backend="eager")(x.detach()), expected
    )


def test_the_profile_and_inspect_show_each_node(saved, capsys):
    profile = opsmith.load(saved).profile(torch.randn(8, 16))
    assert [(node.name, node.operator) for node in profile] == [
        ("1.gelu", "linear + gelu"),
        ("2.native_layer_norm", "layer_norm"),
        ("3.linear", "linear"),
    ]
    assert sum(node.share for node in profile) == pytest.approx(1)
    assert "1 in all" in str(profile)
    assert main(["inspect", str(saved)]) == 0
    text = capsys.readouterr().out
    assert "input: float32 [batch, 16]\n  with batch from 0 to 64" in text
    assert "3 nodes, and 6 constants of 2124 bytes" in text
    assert main(["inspect", str(saved.with_name("missing"))]) == 1
    assert "No such file" in capsys.readouterr().err


def resaved(path, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    change(metadata, tensors)
    safetensors.torch.save_file(tensors, path, metadata)


def test_the_file_is_safetensors_which_another_writer_may_rearrange(saved):
    expected = opsmith.load(saved)(x := torch.randn(3, 16))
    resaved(saved, lambda metadata, _: json.loads(metadata["graph"]))
    assert torch.equal(opsmith.load(saved)(x), expected)


def edited(old, new):
    return lambda metadata, _: metadata.update(graph=metadata["graph"].replace(old, new, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _: metadata.update(version="2"), "format version 2, and this release"),
        (lambda metadata, _: metadata.clear(), "not a program"),
        (lambda _, tensors: tensors["1"].mul_(2), "changed or damaged"),
        (lambda _, tensors: tensors.pop("1"), "no tensor '1'"),
        (lambda _, tensors: tensors.update(more=torch.ones(2)), "8 bytes that are no part"),
        (edited('"gelu"', '"silu"'), "changed or damaged"),
        (edited('"linear"', '"lstm"'), "'lstm' is not one of"),
        (edited('"inputs":[0,', '"inputs":[9,'), "not an earlier value"),
        (edited("{", "["), "the graph is damaged"),
    ],
)
def test_an_edited_or_newer_file_is_refused(saved, change, message):
    resaved(saved, change)
    with pytest.raises(RuntimeError, match=f"program: .*{message}"):
        opsmith.load(saved)


def test_a_truncated_file_is_refused(saved):
    whole = saved.read_bytes()
    for size in (0, 5, 100, len(whole) - 1000, len(whole) - 1):
        saved.write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match="truncated"):
            opsmith.load(saved)


def test_a_long_compilation_shows_progress(monkeypatch, capsys):
    from opsmith._compile import progress

    opsmith.compile(small(), torch.zeros(2, 16))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE_IN_A_LOG", 0.01)
    opsmith.compile(small(), torch.zeros(2, 16))
    assert "opsmith: tracing the model" in capsys.readouterr().err


def test_a_written_input_must_not_share_memory_with_another():
    x = torch.ones(4)
    program = opsmith.compile(Function(lambda a, b: a.add_(1) + b), (x[:2], x[:2]))
    assert program(x[:2], x[2:]).tolist() == [3, 3]
    with pytest.raises(ValueError, match="writes to x, which shares memory with i"):
        program(x[:2], x[1:3])
    assert x.tolist() == [2, 2, 1, 1]


class ByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(3.0))

    def forward(self, ids, mask, **others):
        return ids - self.gain * mask + others["kinds"]


def test_inputs_by_name_take_the_order_of_the_parameters():
    tokens = {name: torch.randn(2, 3) for name in ("kinds", "mask", "ids")}
    shapes = {name: {1: Dim("length")} for name in tokens}
    program = opsmith.compile(ByName(), (), tokens, dynamic_shapes=shapes)
    assert re.findall(r"\b(ids|mask|kinds)\b", program.describe())[:3] == ["ids", "mask", "kinds"]
    tokens = {name: torch.randn(2, 5) for name in tokens}
    assert_same_results(program(**tokens), ByName()(**tokens))
    with pytest.raises(Exception, match="masks"):
        opsmith.compile(
            ByName(), (), tokens, dynamic_shapes=dict.fromkeys(["ids", "masks", "kinds"])
        )


def test_linear_algebra_falls_back_with_its_checks():
    program = opsmith.compile(Function(lambda x: torch.linalg.inv(x + x)), torch.eye(3))
    assert_same_results(program(torch.eye(3)), torch.eye(3) / 2)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        program(torch.zeros(3, 3))


def test_calibration_samples_may_have_other_shapes_than_the_program():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    x = torch.randn(6, 3, 9, 9)
    programs = [
        opsmith.compile(model, x[:1], weights="int8", calibration=samples)
        for samples in (x.split(1), x.split(4))
    ]
    assert operators_of(programs[0]) == operators_of(programs[1])
    assert 0 < error(programs[1](x[:1]), model(x[:1]).detach()) < 0.03
    with pytest.raises(TypeError, match=r"calibration sample 0: .* got 2 by position"):
        opsmith.compile(model, x, weights="int8", calibration=[(x, torch.arange(6))])


def test_dropout_in_training_mode_is_pointed_out():
    with pytest.warns(UserWarning, match="training mode"):
        opsmith.compile(nn.Dropout(), torch.ones(3), without="fuse_maps")
