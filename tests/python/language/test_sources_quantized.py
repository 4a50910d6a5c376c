"""Reading folders that GPTQ, AWQ, block FP8 or opsmith itself quantized."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import opsmith
from opsmith._language.sources import open_checkpoint
from opsmith._language.weights import Coding
from support.checkpoints import save_awq, save_fp8, save_gptq, tiny_model
from support.decoded_weights import assert_same_logits, decoded
from support.quantized_folders import edit_json, edit_tensors

_LAYER = "model.layers.0.mlp.down_proj"


def _open_and_compare(folder, oracle):
    checkpoint, expected = open_checkpoint(folder), oracle.state_dict()
    for name, weight in checkpoint.weights.items():
        assert torch.equal(decoded(weight), expected[name].reshape(weight.shape)), name
    return checkpoint


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"sym": True},
        {"sym": False, "desc_act": True},
        {"sym": False, "v2": True, "group_size": -1},
        {"sym": True, "v2": True, "desc_act": True, "group_size": 48},
    ],
    ids=str,
)
def test_gptq_keeps_its_codes(tmp_path, bits, options):
    oracle = save_gptq(tiny_model("llama", num_hidden_layers=1), tmp_path, bits=bits, **options)
    weight = _open_and_compare(tmp_path, oracle).weights[f"{_LAYER}.weight"]
    assert weight.held_as == Coding(
        "uint8" if bits == 8 else "uint4",
        block_columns=max(options.get("group_size", 32), 0),
        offsets=not options["sym"],
        zero_point=2 ** (bits - 1) * options["sym"],
    )
    assert (weight.column_order is not None) == options.get("desc_act", False)


def test_gptq_zeros_count_even_if_the_config_says_symmetric(tmp_path):
    model = tiny_model("llama")
    # Weights that are all positive have a zero of 0, which version 1 stores as the highest code.
    model.get_submodule(_LAYER).weight.detach()[::3].abs_()
    oracle = save_gptq(model, tmp_path, sym=False)
    options = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    edit_json(tmp_path / "config.json", quantization_config=options)
    _open_and_compare(tmp_path, oracle)


@pytest.mark.parametrize(
    ("save", "kind"),
    [
        *((save, kind) for save in (save_gptq, save_awq) for kind in ("qwen2", "gpt2", "mixtral")),
        (save_fp8, "qwen3"),
        (save_fp8, "qwen3_moe"),
    ],
)
def test_a_quantized_model_gives_its_oracles_logits(tmp_path, save, kind):
    oracle = save(tiny_model(kind), tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert sum(isinstance(x.held_as, Coding) for x in checkpoint.weights.values()) >= 8
    assert_same_logits(checkpoint, oracle)


def test_fp8_blocks_that_would_span_two_experts_are_divided(tmp_path):
    oracle = save_fp8(tiny_model("qwen3_moe"), tmp_path, block=(48, 48))
    weights = _open_and_compare(tmp_path, oracle).weights
    assert weights["model.layers.0.self_attn.q_proj.weight"].held_as.block_rows == 48
    assert weights["model.layers.0.mlp.experts.gate_up_proj"].held_as.block_rows == 16


def test_fp8_experts_that_are_stacked_already(tmp_path):
    oracle = save_fp8(tiny_model("qwen3_moe", num_hidden_layers=1), tmp_path)

    def stack(tensors):
        start = "model.layers.0.mlp.experts"
        for end in ("", "_scale_inv"):
            parts = [tensors.pop(f"{start}.{n}.down_proj.weight{end}") for n in range(4)]
            tensors[f"{start}.down_proj{end}"] = torch.stack(parts)

    edit_tensors(tmp_path, stack)
    _open_and_compare(tmp_path, oracle)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "int8", {}),
        ("qwen2", "int4", {"group_size": 32, "offsets": True}),
        ("qwen2", "int8", {"overrides": {"lm_head": "float16"}}),
        ("gpt2", "uint4", {"group_size": 16}),
        ("gpt2", "bfloat16", {}),
        ("mixtral", "int4", {"group_size": 32}),
        ("llama", "fp8_e4m3", {"group_size": (16, 32)}),
    ],
)
def test_opsmiths_own_checkpoints_keep_their_codes(tmp_path, kind, format, options):
    model = tiny_model(kind)
    opsmith.quantize_(model, format, **options)
    model.save_pretrained(tmp_path)
    oracle = AutoModelForCausalLM.from_config(tiny_model(kind).config).eval()
    oracle.load_state_dict({k: x * 1 for k, x in model.named_parameters()}, False, assign=True)
    if oracle.config.tie_word_embeddings and "lm_head.weight" not in dict(model.named_parameters()):
        oracle.tie_weights()
    checkpoint = open_checkpoint(tmp_path)
    held = {str(getattr(x.held_as, "format", x.held_as)) for x in checkpoint.weights.values()}
    assert held & {format, f"torch.{format}"}
    assert_same_logits(checkpoint, oracle)


def test_experts_with_their_own_orders_of_columns_are_refused(tmp_path):
    save_gptq(tiny_model("mixtral"), tmp_path, desc_act=True)
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj each have their own order"):
        open_checkpoint(tmp_path)


def _halve(part):
    return lambda x: x.update({f"{_LAYER}.{part}": x[f"{_LAYER}.{part}"].chunk(2)[0]})


@pytest.mark.parametrize(
    ("save", "edit", "message"),
    [
        (save_gptq, lambda x: x.pop(f"{_LAYER}.qzeros"), f"{_LAYER}.qzeros is missing"),
        (save_gptq, _halve("qzeros"), f"{_LAYER}.qzeros must be torch.int32 of shape [4, 8]"),
        (save_gptq, lambda x: x[f"{_LAYER}.g_idx"].zero_(), "must put 32 inputs in each group"),
        (save_awq, _halve("qweight"), f"{_LAYER}.weight must have shape [64, 128], got [64, 64]"),
        (
            save_awq,
            lambda x: x.update({"model.layers.0.mlp.act.scales": torch.ones(128)}),
            "mlp.act.scales scales an activation",
        ),
        (save_fp8, lambda x: x.pop(f"{_LAYER}.weight_scale_inv"), "weight_scale_inv is missing"),
        (
            save_fp8,
            _halve("weight_scale_inv"),
            "of shape [2, 4], got torch.float32 of shape [1, 4]",
        ),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(tmp_path, save, edit, message):
    save(tiny_model("llama", num_hidden_layers=1), tmp_path)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=re.escape(message)):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("save", [save_gptq, save_fp8])
def test_codes_are_never_taken_for_floats(tmp_path, save):
    save(tiny_model("llama", num_hidden_layers=1), tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"q_proj\.weight is (quantized|torch\.float8_e4m3fn)"):
        open_checkpoint(tmp_path)
