"""`save_pretrained` and `from_pretrained`, beyond the plain round trip."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opsmith
from support.architectures import error, inputs_for, tiny_config, tiny_model
from support.models import quantized_names

TOKENS = torch.tensor([[5, 9, 33, 2, 17]])
Llama = transformers.LlamaForCausalLM


def llama(weights="int4", **options):
    return opsmith.quantize_(
        tiny_model("LlamaForCausalLM", tie_word_embeddings=True), weights, **options
    )


def test_either_order_of_imports_loads_it_and_nothing_else_does(tmp_path):
    llama().save_pretrained(tmp_path)
    load = f"model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})\n"
    check = "assert model.lm_head.weight.format == 'int8'\n"
    programs = [
        "import sys, opsmith\nassert 'transformers' not in sys.modules\nimport transformers\n"
        + load
        + check,
        "import transformers\n"
        f"try:\n {load}except RuntimeError:\n import opsmith\nelse:\n raise SystemExit(1)\n"
        + load
        + check,
    ]
    for program in programs:
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


class LargestFloats(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for x in torch.utils._pytree.tree_leaves(result):
            if type(x) is torch.Tensor and x.is_cpu and x.is_floating_point():
                self.size = max(self.size, x.numel())
        return result


def test_loading_makes_no_float_weight(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    llama().save_pretrained(tmp_path)
    with LargestFloats() as largest:
        Llama.from_pretrained(tmp_path)
    assert 0 < largest.size < 64 * 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ("int4", {"activations": "int8", "skip": "*.0.mlp", "overrides": {"lm_head": "float16"}}),
        ("uint8", {"group_size": (16, 32)}),
        ("mxfp4", {}),
        ("fp8_e4m3", {}),
        ("float32", {}),
    ],
)
def test_shards_are_loaded_saved_and_loaded_again(weights, options, dtype, tmp_path):
    expected = (model := llama(weights, **options).to(dtype))(TOKENS).logits
    for folder in "ab":
        model.save_pretrained(tmp_path / folder, max_shard_size="9KB")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert type(model.lm_head) is opsmith.nn.QuantizedLinear
        # Loading computes the rotary frequencies anew, in float32.
        assert error(model(TOKENS).logits, expected) <= (0 if dtype == torch.float32 else 0.02)
    assert model.half()(TOKENS).logits.dtype == torch.half


def test_a_tied_weight_is_stored_once(tmp_path):
    llama().save_pretrained(tmp_path)
    keys = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert not any("lm_head" in key for key in keys)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["weights"]) == ("opsmith", "int4")


def test_another_head_on_a_quantized_base(tmp_path):
    model = opsmith.quantize_(tiny_model("BertForMaskedLM"), "int4", skip="cls.*.dense")
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(TOKENS)[0], model.bert(TOKENS)[0])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    classifier(TOKENS, labels=torch.tensor([1])).loss.backward()
    assert classifier.classifier.weight.grad.any()


def test_quantizing_while_loading_takes_a_dictionary_and_leaves_a_new_head(tmp_path):
    tiny_model("BertModel").save_pretrained(tmp_path)
    config = {"quant_method": "opsmith", "weights": "int4", "skip": ["*.pooler.*"]}
    model = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=config, device_map="auto", dtype=torch.bfloat16
    )
    report = opsmith.quantization_report(model)
    assert report["bert.encoder.layer.0.output.dense"].scheme == "int4, groups of 32, offsets"
    assert [report[name].quantized for name in ("bert.pooler.dense", "classifier")] == [False] * 2
    assert model(TOKENS).logits.dtype == torch.bfloat16


def test_derived_weights_and_a_second_call(tmp_path):
    model = tiny_model("ResNetModel", hidden_sizes=[16], depths=[1], embedding_size=16)
    nn.utils.parametrizations.weight_norm(model.encoder.stages[0].layers[0].layer[0].convolution)
    opsmith.quantize_(model, "int8", skip="embedder")
    opsmith.quantize_(model, "bfloat16").save_pretrained(tmp_path)
    loaded, faults = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    assert torch.equal(loaded(**inputs_for(model))[0], model(**inputs_for(model))[0])


def test_a_float_model_of_the_same_configuration_is_not_marked():
    config = tiny_config(transformers.LlamaConfig)
    first, second = Llama(config), Llama(config)
    opsmith.quantize_(first, "int8")
    assert first.model.layers[0].self_attn.config is first.config
    assert first.config.quantization_config["weights"] == "int8"
    assert not hasattr(second.config, "quantization_config")


def test_a_quantized_part_of_a_float_model_is_refused_on_loading(tmp_path):
    model = tiny_model("LlamaForCausalLM")
    opsmith.quantize_(model.model.layers, "int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        Llama.from_pretrained(tmp_path)


@pytest.mark.parametrize("end", ["_scale", "_format", ""])
def test_a_checkpoint_that_lacks_part_of_a_weight_is_refused(end, tmp_path):
    llama().save_pretrained(tmp_path)
    state = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    state = {k: v.clone() for k, v in state.items() if not k.endswith("0.mlp.up_proj.weight" + end)}
    safetensors.torch.save_file(state, file, {"format": "pt"})
    with pytest.raises(RuntimeError):
        Llama.from_pretrained(tmp_path)


def test_offloaded_layers_stay_float(tmp_path):
    tiny_model("LlamaForCausalLM").save_pretrained(tmp_path)
    places = {"lm_head": "cpu", "model": "disk"}
    model = Llama.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    expected = model(TOKENS).logits
    assert error(opsmith.quantize_(model, "int8")(TOKENS).logits, expected) < 0.01
    assert quantized_names(model) == ["lm_head"]


def test_a_new_layer_that_is_tied_to_a_quantized_weight_is_saved(tmp_path):
    model = llama("int8")
    model.set_output_embeddings(nn.Linear(64, 200, bias=False))
    model.tie_weights()
    model.save_pretrained(tmp_path)
    assert torch.equal(Llama.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_resizing_the_vocabulary(tmp_path):
    model = llama("int8")
    expected = model(TOKENS).logits
    model.resize_token_embeddings(210)
    assert error(model(TOKENS).logits[..., :200], expected) < 1e-5
    model.save_pretrained(tmp_path)
    assert error(Llama.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits) < 1e-5
    assert "lm_head" in quantized_names(opsmith.quantize_(model, "int8"))
    assert model(TOKENS + 170).logits.shape == (1, 5, 210)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_way_of_running_experts(implementation):
    model = tiny_model("MixtralForCausalLM")
    expected = model(TOKENS).logits
    opsmith.quantize_(model, "float32").set_experts_implementation(implementation)
    (out := model(TOKENS).logits).sum().backward()
    assert error(out, expected) < 1e-5
