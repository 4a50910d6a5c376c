"""Each architecture is quantized, run, saved and loaded, beside its float model."""

import copy

import pytest
import safetensors.torch
import timm
import torch

import opsmith
from support.architectures import error, first_floats, inputs_for, tiny_model
from support.models import calls_of, dequantized_twin

STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
TRANSFORMERS = {
    **{
        f"{name}ForCausalLM": {}
        for name in (
            *("Llama", "Qwen3", "Gemma2", "Phi3", "Falcon", "OPT", "Bloom", "GPTNeoX", "GPTJ"),
            *("Mixtral", "Qwen2Moe", "DeepseekV3", "GptOss", "Llama4", "GraniteMoe", "Laguna"),
        )
    },
    **{f"{name}ForMaskedLM": {} for name in ("Bert", "DistilBert", "DebertaV2", "ModernBert")},
    **{f"{name}ForConditionalGeneration": {} for name in ("Bart", "Whisper")},
    "T5ForConditionalGeneration": {"decoder_start_token_id": 2},
    **{f"{name}ForImageClassification": {} for name in ("ViT", "DeiT", "Dinov2", "Siglip")},
    "GPT2LMHeadModel": {},
    "CLIPModel": {},
    "MambaForCausalLM": {},
    "FalconH1ForCausalLM": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_chunk_size": 8},
    "ResNetForImageClassification": {**STAGES, "embedding_size": 16},
    "ConvNextForImageClassification": {**STAGES, "num_stages": 2, "patch_size": 4},
}
TIMM = {
    **{f"test_{name}": {} for name in ("resnet", "efficientnet", "byobnet", "convnext", "nfnet")},
    "test_vit": {"img_size": 64},
    "mobilenetv3_small_050": {},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "embed_dim": 24, "depths": (2, 2, 1, 1)},
    "eva02_tiny_patch14_224": {"img_size": 64, "patch_size": 16, "depth": 2},
}
# These compute with their weights in ways that no kernel serves.
DEQUANTIZE = ("MambaForCausalLM", "test_nfnet")


def assert_faithful(model, original, run, name):
    report = opsmith.quantization_report(model)
    eligible = [weight for weight in report if "positions" not in weight.reason]
    assert sum(w.bytes_after for w in eligible) < 0.4 * sum(w.bytes_before for w in eligible)
    assert error(run(model), run(original)) < 0.05
    if not any("batch norm" in weight.reason for weight in report):
        assert error(run(model), run(dequantized_twin(model, original))) < 1e-4
    lookups = []
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and hasattr(module.weight, "format"):
            module.register_forward_hook(lambda *_: lookups.append(1))
    decoded = calls_of(lambda: run(model)).get("gather_weights", 0)
    assert (decoded > len(lookups)) == (name in DEQUANTIZE)


@pytest.mark.parametrize("name", TRANSFORMERS)
@torch.no_grad()
def test_transformers(name, tmp_path):
    original = tiny_model(name, **TRANSFORMERS[name])
    model, inputs = opsmith.quantize_(copy.deepcopy(original), "int8"), inputs_for(original)

    def run(each):
        return first_floats(each(**inputs))

    assert_faithful(model, original, run, name)
    if model.can_generate():
        prompt = {model.main_input_name: inputs[model.main_input_name]}
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        twin = dequantized_twin(model, original)
        assert torch.equal(model.generate(**prompt, **options), twin.generate(**prompt, **options))

    model.save_pretrained(tmp_path / "quantized")
    original.save_pretrained(tmp_path / "float")
    loaded, faults = type(model).from_pretrained(tmp_path / "quantized", output_loading_info=True)
    assert not any(faults.values())
    config = opsmith.QuantizationConfig("int8")
    converted = type(model).from_pretrained(tmp_path / "float", quantization_config=config)
    built = opsmith.quantize_(tiny_model(name, "meta", **TRANSFORMERS[name]), "int8")
    built.load_state_dict(model.state_dict(), assign=True)
    for each in (loaded, converted, built):
        assert error(run(each), run(model)) < 1e-6
        sizes = [opsmith.quantization_report(m).weights for m in (each, model)]
        assert [w.bytes_after for w in sizes[0]] == [w.bytes_after for w in sizes[1]]


@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_timm(name, tmp_path):
    def build():
        return timm.create_model(name, num_classes=40, **TIMM[name]).eval()

    original, images = build(), torch.randn(2, 3, 64, 64)
    model = opsmith.quantize_(copy.deepcopy(original), "int8")
    assert_faithful(model, original, lambda each: each(images), name)
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded = opsmith.quantize_(build(), "int8")
    loaded.load_state_dict(safetensors.torch.load_file(file), assign=True)
    assert torch.equal(loaded(images), model(images))
