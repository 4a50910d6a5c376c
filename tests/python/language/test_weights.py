"""Checkpoints keep their codes, float weights are quantized, and saved files change nothing."""

import copy

import pytest
import torch

import opsmith
from opsmith import LanguageModel
from support.checkpoints import GGUF_TYPES, save_awq, save_fp8, save_gguf, save_gptq, tiny_model
from support.language_models import (
    EXACT,
    assert_logits_match,
    constant_bytes,
    error_of_logits,
    formats_of,
    random_ids,
    stock_logits,
)

pytestmark = pytest.mark.usefixtures("one_thread")

IDS = random_ids(70)


def assert_saving_keeps_the_bits(lm, path, **options):
    lm.save(path)
    opened = LanguageModel.load(path, **options)
    assert torch.equal(opened.logits(IDS), lm.logits(IDS))
    assert opened.generate(IDS, 8) == lm.generate(IDS, 8)


@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_a_gguf_file_keeps_its_values_and_its_size(tmp_path, type_name):
    source = tmp_path / "model.gguf"
    oracle = save_gguf(tiny_model("llama", width=256, num_hidden_layers=1), source, type_name)
    lm = LanguageModel.load(source, **EXACT)
    assert_logits_match(lm, oracle, IDS)
    assert_logits_match(lm, oracle, IDS[:1])
    floats = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
    (format,) = formats_of(lm)
    assert format.removeprefix("u") == floats.get(type_name, f"int{type_name[1]}")
    assert_saving_keeps_the_bits(lm, tmp_path / "saved", cache="float32")
    assert (tmp_path / "saved").stat().st_size < 1.04 * source.stat().st_size + 30_000


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A GGUF file with every type, and its oracle."""
    types = iter(GGUF_TYPES[::-1] * 4)
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    return path, save_gguf(tiny_model("llama", width=256), path, lambda _: next(types))


def test_all_gguf_types_together_with_rounded_inputs(tmp_path, mixed):
    lm = LanguageModel.load(mixed[0])
    assert len(formats_of(lm)) >= 7
    assert 1e-4 < error_of_logits(lm, mixed[1], IDS) < 0.04
    assert error_of_logits(lm, mixed[1], IDS[:1]) < 0.04
    assert_saving_keeps_the_bits(lm, tmp_path / "saved")


def test_all_gguf_types_are_requantized(mixed):
    lm = LanguageModel.load(mixed[0], "int8", **EXACT)
    assert formats_of(lm) == {"int8"}
    assert error_of_logits(lm, mixed[1], IDS) < 0.03


@pytest.mark.parametrize(
    ("kind", "save", "options", "format"),
    [
        ("llama", save_gptq, {"desc_act": True, "sym": False}, "int4"),
        ("gpt2", save_gptq, {"bits": 8, "group_size": -1}, "int8"),
        ("mixtral", save_awq, {}, "int4"),
        ("qwen3_moe", save_fp8, {}, "fp8_e4m3"),
    ],
    ids=["gptq-desc_act", "gptq-8", "awq", "fp8"],
)
def test_a_quantized_folder_keeps_its_codes(tmp_path, kind, save, options, format):
    oracle = save(tiny_model(kind, num_hidden_layers=1), tmp_path, **options)
    exact = LanguageModel.load(tmp_path, **EXACT)
    assert_logits_match(exact, oracle, IDS)
    (own,) = formats_of(exact) - {"float32"}
    assert format in own
    lm = LanguageModel.load(tmp_path)
    assert error_of_logits(lm, oracle, IDS) < 0.08
    assert_saving_keeps_the_bits(lm, tmp_path / "saved")


def test_reordered_columns_are_requantized_with_calibration(tmp_path):
    oracle = save_gptq(tiny_model("llama", num_hidden_layers=1), tmp_path, desc_act=True)
    lm = LanguageModel.load(tmp_path, "int8", calibration=[random_ids(500, seed=1)])
    assert formats_of(lm) == {"int8"}
    assert error_of_logits(lm, oracle, IDS) < 0.04


def error_of_plain_rounding(model, bits):
    rounded, expected = copy.deepcopy(model), stock_logits(model, IDS)
    for groups in (p.data.view(-1, 32) for p in rounded.parameters() if p.dim() == 2):
        steps = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        groups.copy_((groups / steps).round() * steps)
    return (stock_logits(rounded, IDS) - expected).norm() / expected.norm()


def test_more_bits_take_more_bytes_and_lose_less(saved):
    made = [saved("llama", name) for name in ("int4", "int5", "int6", "int8", "float16")]
    errors = [error_of_logits(each.open(), each.oracle, IDS) for each in made]
    sizes = [constant_bytes(each.open()) for each in made]
    assert errors == sorted(set(errors), reverse=True)
    assert sizes == sorted(set(sizes))
    for bits, error in zip((4, 5, 6, 8), errors, strict=False):
        # Ours also rounds the layers' inputs, which adds about as much as 8-bit weights do.
        assert error < error_of_plain_rounding(made[0].oracle, bits) + 0.03
    assert errors[-1] < 0.004
    assert formats_of(made[0].open(), "layers") == {"int4"}
    assert formats_of(made[0].open(), "lm_head") == {"int6"}


def test_overrides_and_group_size(saved):
    made = saved("llama")
    overrides = {"*.mlp": "uint8", "lm_head": None, "model.layers.0.self_attn.o_proj": "bfloat16"}
    lm = LanguageModel.load(made.folder, "int4", overrides=overrides, group_size=16)
    assert formats_of(lm, "mlp") == {"uint8"}
    assert formats_of(lm, "lm_head") == {"float32"}
    assert formats_of(lm, "q_proj") == {"int4"}
    assert lm.describe().count("bfloat16") == 1
    assert error_of_logits(lm, made.oracle, IDS) < 0.3
    coarse, fine = LanguageModel.load(made.folder, "int4", group_size=64), saved("llama", "int4")
    assert constant_bytes(coarse) < constant_bytes(fine.open())
    assert error_of_logits(fine.open(), made.oracle, IDS) < error_of_logits(
        coarse, made.oracle, IDS
    )


def test_tied_weights_are_held_once(saved):
    made = saved("llama3-rope")
    assert constant_bytes(made.open()) < 4.1 * sum(p.numel() for p in made.oracle.parameters())


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_calibration_lowers_the_error_on_other_text(saved, kind):
    """The texts use few tokens, so that the layers' inputs have a structure to be fitted to."""
    plain, texts = saved(kind, "int4"), torch.randint(3, 15, (5, 400))
    lm = LanguageModel.load(plain.folder, "int4", calibration=texts[1:])
    errors = [error_of_logits(each, plain.oracle, texts[0].tolist()) for each in (lm, plain.open())]
    assert errors[0] < 0.9 * errors[1]
    assert constant_bytes(lm) == constant_bytes(plain.open())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int99"}, "weights.*int99"),
        ({"weights": 4}, "weights.*4"),
        ({"weights": ["int4"]}, "weights.*int4"),
        ({"overrides": {"absent": "int8"}}, "overrides has 'absent'"),
        ({"overrides": {"lm_head": "int99"}}, "int99"),
        ({"overrides": ["lm_head"]}, "overrides must"),
        ({"group_size": 24}, "group_size must"),
        ({"activations": "int4"}, "activations must"),
        ({"cache": "bfloat16"}, "cache must"),
        ({"cache_bytes": 0}, "cache_bytes must"),
        ({"cache_bytes": 2**70}, "cache_bytes must"),
        ({"step_tokens": 1.5}, "step_tokens must"),
        ({"communicator": 2}, "communicator must"),
        ({"calibration": [[5]]}, "calibration needs weights of an integer format"),
        ({"weights": "int4", "calibration": []}, "calibration has no tokens"),
        ({"weights": "int4", "calibration": [[5, 160]]}, "calibration has token 160"),
        ({"weights": "int4", "calibration": [5, -1]}, "calibration has token -1"),
        ({"weights": "int4", "calibration": [[1.5]]}, "token ids"),
        ({"weights": "int4", "calibration": 7}, "calibration must"),
        ({"weights": "int4", "calibration": "text"}, "no tokenizer"),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LanguageModel.load(saved("llama").folder, **options)


@pytest.mark.parametrize(
    "options", [{"weights": "int8"}, {"group_size": 64}, {"activations": None}]
)
def test_a_saved_models_formats_are_fixed(saved, options):
    with pytest.raises(ValueError, match="formats are fixed"):
        saved("llama").open(**options)


@pytest.mark.parametrize("place", [0, 0.0001, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("how", ["cut", "changed"])
def test_a_damaged_file_is_refused(saved, tmp_path, how, place):
    data = bytearray(saved("llama").file.read_bytes())
    at = int(place * len(data))
    data[at:] = b"" if how == "cut" else bytes([data[at] ^ 0x55]) + data[at + 1 :]
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises((RuntimeError, ValueError), match="damaged"):
        LanguageModel.load(tmp_path / "damaged")


def test_programs_and_language_models_are_told_apart(saved, tmp_path):
    opsmith.compile(torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)).save(tmp_path / "program")
    with pytest.raises(RuntimeError, match="not a language model"):
        LanguageModel.load(tmp_path / "program")
    with pytest.raises(RuntimeError, match="open it with LanguageModel"):
        opsmith.load(saved("llama").file)(*[torch.arange(3)] * 4)
