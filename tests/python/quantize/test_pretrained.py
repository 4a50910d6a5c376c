"""The plain calls keep real models accurate. These download 800 MB, so they need --pretrained."""

import copy
from pydoc_data.topics import topics

import pytest
import timm
import torch
import transformers

import opsmith


@pytest.mark.parametrize(
    ("name", "most_divergence", "most_megabytes"),
    [
        ("distilbert/distilgpt2", (0.008, 0.06), (95, 80)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (0.015, 0.2), (145, 105)),
    ],
)
@torch.inference_mode()
def test_a_language_model(name, most_divergence, most_megabytes, download, tmp_path):
    stock = download(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    tokenizer = download(transformers.AutoTokenizer.from_pretrained, name)
    text = " ".join(topics["objects"].split() + topics["execmodel"].split())
    windows = torch.tensor(tokenizer(text, truncation=True, max_length=768).input_ids).view(3, 256)
    expected = stock(windows).logits.log_softmax(-1)
    calls = [("int8", "int8"), ("int4", None)]
    for (weights, activations), *most in zip(calls, most_divergence, most_megabytes, strict=True):
        model = opsmith.quantize_(copy.deepcopy(stock), weights, activations=activations)
        model.save_pretrained(tmp_path)
        found = type(model).from_pretrained(tmp_path)(windows).logits.log_softmax(-1)
        assert (expected.exp() * (expected - found)).sum(-1).mean() < most[0]
        assert (tmp_path / "model.safetensors").stat().st_size < 1e6 * most[1]


@torch.inference_mode()
def test_resnet_50_in_four_bits(download):
    pytest.importorskip("skimage")
    from quantize_vision import crops, sample_pictures

    stock = download(timm.create_model, "resnet50.a1_in1k", pretrained=True).eval()
    images = crops(sample_pictures(), 60, stock)
    model = opsmith.quantize_(copy.deepcopy(stock), "int4")
    assert sum(model(x).argmax() == stock(x).argmax() for x in images) >= 0.9 * len(images)
    assert opsmith.quantization_report(model).bytes_after < 21e6
