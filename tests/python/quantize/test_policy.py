"""What each weight becomes by default, how a caller changes that, and what the report says."""

import copy
import itertools

import pytest
import torch
from torch import nn

import opsmith
from opsmith import formats
from opsmith.nn import QuantizedLinear
from support.architectures import error, tiny_model

UP, HEAD = "model.layers.0.mlp.up_proj", "lm_head"


def report_of(weights, tied=False, layers=2, **options):
    model = tiny_model("LlamaForCausalLM", tie_word_embeddings=tied, num_hidden_layers=layers)
    return opsmith.quantization_report(opsmith.quantize_(model, weights, **options))


@pytest.mark.parametrize(
    ("weights", "options", "body", "ends"),
    [
        ("int4", {}, "int4, groups of 32, offsets", "int8, groups of 64, offsets"),
        ("int8", {"activations": "int8"}, "int8, int8 activations", "int8, groups of 64, offsets"),
        ("mxfp4", {}, "mxfp4", "int8, groups of 64, offsets"),
        ("bfloat16", {}, "bfloat16", "bfloat16"),
        ("int4", {"group_size": 16}, "int4, groups of 16, offsets", "int8, groups of 16, offsets"),
        ("int4", {"offsets": False}, "int4, groups of 32", "int8, groups of 64"),
        ("int8", {"group_size": (1, None)}, "int8", "int8"),
    ],
)
def test_the_body_and_the_ends(weights, options, body, ends):
    report = report_of(weights, **options)
    assert [report[name].scheme for name in (UP, HEAD, "model.embed_tokens")] == [body, ends, ends]


def test_only_a_deep_model_gives_its_last_block_float_inputs():
    for layers, count in ((2, 0), (14, 3)):
        report = report_of("int8", layers=layers, activations="int8")
        assert sum(weight.scheme == "int8" for weight in report) == count


def test_overrides_by_name_wildcard_and_block():
    overrides = {
        UP: {"group_size": 8, "offsets": False},
        "*.mlp.*": "int8",
        "model.layers.1": None,
        HEAD: "float16",
    }
    report = report_of("int4", True, activations="int8", overrides=overrides, skip="*.0.*.o_proj")
    assert {weight.name.removeprefix("model."): weight.scheme for weight in report}.items() >= {
        "embed_tokens": "float16",
        "layers.0.mlp.up_proj": "int4, groups of 8, int8 activations",
        "layers.0.mlp.down_proj": "int8, int8 activations",
        "layers.0.self_attn.o_proj": "float32",
        "layers.1.self_attn.q_proj": "float32",
    }.items()
    assert report[HEAD].tied_to == "model.embed_tokens"


def test_skipping_one_name_of_a_tied_weight_keeps_both():
    assert report_of("int8", True, skip=HEAD)["model.embed_tokens"].reason == "skip names lm_head"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"head": "int8"}}, "overrides has 'head', which names no"),
        ({"overrides": {HEAD: "int3"}}, "layer 'model.embed_tokens': weights must be one of"),
        ({"overrides": {HEAD: {"bits": 4}}}, "must be a format, None, or a dictionary"),
        ({"overrides": {HEAD: "int8", "*.embed_tokens": "int4"}}, "which are one weight"),
        ({"skip": "q_proj"}, r"'\*.q_proj' would name those"),
        ({"group_size": 12}, "multiple of 8, got 12"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        report_of("int4", True, **options)


def test_convolutions_get_more_bits_the_smaller_they_are():
    widths = [3, 8, 32, 64, 128, 128]
    model = nn.Sequential(*(nn.Conv2d(a, b, 3) for a, b in itertools.pairwise(widths)))
    for options, expected in [
        ({}, ["float16", "int8", "int8", "int4", "int4"]),
        ({"group_size": 16}, ["int8", "int8", "int8", "int4", "int4"]),
        ({"activations": "int8"}, ["int8"] * 5),
    ]:
        quantized = opsmith.quantize_(copy.deepcopy(model), "int4", **options)
        assert [layer.weights for layer in quantized] == expected
        assert ("groups of 16" in str(quantized[4])) == ("group_size" in options)


def test_a_depthwise_convolution_keeps_float_activations():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1))
    opsmith.quantize_(model, "int8", activations="int8")
    assert [layer.activations for layer in model] == [None, "int8"]


def test_the_report_explains_what_stays_in_float_and_adds_up():
    model = tiny_model("MixtralForCausalLM")
    model.extra = nn.ModuleDict({"wave": nn.Conv1d(4, 4, 3), "wpe": nn.Embedding(9, 64)})
    before = sum(tensor.nbytes for tensor in model.state_dict().values())
    report = opsmith.quantization_report(opsmith.quantize_(model, "int4"))
    kept = {weight.name: weight.reason for weight in report if not weight.quantized}
    assert len(kept) == 4
    assert "routes tokens" in kept["model.layers.0.mlp.gate"]
    assert "Conv1d" in kept["extra.wave"]
    assert "positions" in kept["extra.wpe"]
    saved = [t for key, t in model.state_dict().items() if not key.endswith("_format")]
    assert (report.bytes_before, report.bytes_after) == (before, sum(t.nbytes for t in saved))
    assert "model.layers.*.mlp.experts.down_proj (2)" in str(report)


def test_an_override_reaches_a_bare_parameter():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(8, 32))

        def forward(self, x):
            return x @ self.matrix.T

    model, x = Projection(), torch.randn(3, 32)
    with pytest.raises(ValueError, match="contains no linear layer"):
        opsmith.quantize_(model, "int8")
    expected = model(x)
    assert opsmith.quantize_(model, "int8", overrides={"matrix": "int8"}).matrix.format == "int8"
    assert error(model(x), expected) < 0.02


def test_a_large_input_with_steady_weights_costs_no_accuracy():
    """GPT-2's output layer has a few such inputs, which outweigh all the others."""
    layer, x = nn.Linear(256, 4000, bias=False), torch.randn(16, 256)
    with torch.no_grad():
        layer.weight.normal_(0, 0.1)[:, [7, 130]] = 0.25 + 0.002 * torch.randn(4000, 2)
        x[:, [7, 130]] *= 200
    options = {"scale_dtype": torch.float32, "offsets": True}
    plain = QuantizedLinear.from_codes(
        formats.quantize(layer.weight.data, "int8", block=(1, 32), **options)
    )
    searched = QuantizedLinear.from_float(layer, "int8", group_size=32, offsets=True)
    assert error(searched(x), layer(x)) < 0.15 * error(plain(x), layer(x))
