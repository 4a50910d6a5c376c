"""Real models as programs. These download 400 MB, so they need --pretrained."""

import pytest
import timm
import torch
import transformers

import opsmith
import search_sentences
from support.programs import assert_same_results, error

SENTENCES = "The cat sleeps on the sofa.\r\n\r\nShares fell sharply today.\r\nRain is expected.\r\n"


@pytest.mark.parametrize(("options", "most_error"), [([], 1e-5), (["--int8"], 0.1)])
def test_the_example_finds_the_nearest_sentence(options, most_error, download, tmp_path, capsys):
    text, saved = tmp_path / "sentences.txt", tmp_path / "minilm.safetensors"
    text.write_text(SENTENCES, "utf-8-sig", newline="")
    command = ["How is the stock market?", "--text", str(text), "--save", str(saved), *options]
    download(search_sentences.main, command)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Embedded 3 sentences")
    assert float(lines[1].split()[5]) < most_error
    assert lines[3].endswith("  Shares fell sharply today.")
    inputs = [torch.tensor([list(map(int, each.split(",")))]) for each in lines[-1].split()[-2:]]
    assert f"begins {opsmith.load(saved)(*inputs)[0, 0]:.6g} " in lines[-2]


@torch.no_grad()
def test_whispers_encoder(download):
    model = download(transformers.AutoModel.from_pretrained, "openai/whisper-tiny").encoder.eval()
    program = opsmith.compile(model, torch.randn(1, 80, 3000))
    features = torch.randn(1, 80, 3000) / 4
    assert program.fallbacks == []
    assert_same_results(program(features), model(features), 1e-3)


@torch.no_grad()
def test_resnet_50_in_float32_and_calibrated(download):
    pytest.importorskip("skimage")
    from quantize_vision import crops, sample_pictures

    model = download(timm.create_model, "resnet50.a1_in1k", pretrained=True).eval()
    images = crops(sample_pictures(), 48, model)
    samples, unseen = images[:16], images[16:]
    expected = torch.cat([model(x) for x in unseen])
    for options, most_error in [({}, 1e-5), ({"weights": "int8", "calibration": samples}, 0.1)]:
        program = opsmith.compile(model, images[0], **options)
        assert program.fallbacks == []
        assert error(torch.cat([program(x) for x in unseen]), expected) < most_error
