"""Pretrained models, with real text or photographs for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import skimage.data
import timm
import torch
import transformers
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]


@dataclass
class Workload:
    model: nn.Module
    """It takes its inputs by position, and gives one tensor."""
    samples: list[Inputs]
    """For calibration."""
    inputs: list[Inputs]
    is_transformer: bool


class _FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)[0]


def _sentences(name: str, batch: int, length: int) -> Workload:
    """The text is Python's own reference manual. No sequence is padded."""
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = " ".join(text for _, text in sorted(topics.items())).split()
    count = max(64 // batch, 4)
    texts = [" ".join(words[200 * i : 200 * i + length]) for i in range(2 * count * batch)]
    tokens = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
    calls: list[Inputs] = list(
        zip(tokens["input_ids"].split(batch), tokens["attention_mask"].split(batch), strict=True)
    )
    return Workload(_FirstResult(model).eval(), calls[::2], calls[1::2], True)


def _crops(names: str, mean: Any, deviation: Any) -> list[Inputs]:
    generator = torch.Generator().manual_seed(0)
    crops: list[Inputs] = []
    for name in names.split() * 8:
        picture = getattr(skimage.data, name)()
        pixels = torch.from_numpy(picture[0] if isinstance(picture, tuple) else picture) / 255
        pixels = pixels.permute(2, 0, 1) if pixels.dim() == 3 else pixels.expand(3, -1, -1)
        side = int(torch.randint(200, min(pixels.shape[1:]), (), generator=generator))
        top, left = (
            int(torch.randint(n - side, (), generator=generator)) for n in pixels.shape[1:]
        )
        crop = pixels[None, :, top : top + side, left : left + side]
        crop = nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True)
        crop = (crop - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(deviation).view(-1, 1, 1)
        crops.append((crop.contiguous(),))
    return crops


def _photographs(model: nn.Module, mean: Any, deviation: Any, is_transformer: bool) -> Workload:
    samples = _crops("astronaut coffee camera", mean, deviation)
    inputs = _crops("chelsea stereo_motorcycle rocket", mean, deviation)
    return Workload(model.eval(), samples, inputs, is_transformer)


def _timm(name: str) -> Workload:
    model = timm.create_model(name, pretrained=True)
    return _photographs(model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"], False)


def _vit(name: str) -> Workload:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _photographs(_FirstResult(model), 0.5, 0.5, True)


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "minilm-1x32": functools.partial(_sentences, _MINILM, 1, 32),
    "minilm-16x128": functools.partial(_sentences, _MINILM, 16, 128),
    "resnet-50": functools.partial(_timm, "resnet50.a1_in1k"),
    "mobilenet-v2": functools.partial(_timm, "mobilenetv2_100.ra_in1k"),
    "vit-base": functools.partial(_vit, "google/vit-base-patch16-224"),
}
