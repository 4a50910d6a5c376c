"""Quantizes a pretrained image model, and prints its latency and agreement with the float model.

    pip install timm scikit-image
    python examples/quantize_vision.py [--model NAME] [PICTURE ...]

Half of the pictures calibrate the model, and crops of the others test it.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import skimage.data
import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

import opsmith


def sample_pictures() -> list[Image.Image]:
    """Photographs that come with scikit-image."""
    data = skimage.data
    arrays = [
        data.astronaut(),
        data.chelsea(),
        data.coffee(),
        data.stereo_motorcycle()[0],
        data.camera(),
        data.rocket(),
    ]
    return [Image.fromarray(array) for array in arrays]


def crops(pictures: Sequence[Image.Image], count: int, model: torch.nn.Module) -> list[Tensor]:
    config = timm.data.resolve_model_data_config(model)
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(config["input_size"][1:], scale=(0.3, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    images = (crop(pictures[i % len(pictures)].convert("RGB"))[None] for i in range(count))
    return [image.contiguous(memory_format=torch.channels_last) for image in images]


def run(model: torch.nn.Module, images: Sequence[Tensor]) -> tuple[Tensor, float]:
    """The logits, and the median time for an image."""
    logits, seconds = [], []
    for image in images:
        start = time.perf_counter()
        logits.append(model(image))
        seconds.append(time.perf_counter() - start)
    return torch.cat(logits), statistics.median(seconds)


def megabytes(model: torch.nn.Module) -> float:
    return opsmith.quantization_report(model).bytes_after / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pictures", nargs="*", type=Path, metavar="PICTURE", help="two or more")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a model of timm")
    parser.add_argument("--crops", type=int, default=200, help="how many to test on")
    arguments = parser.parse_args()
    if len(arguments.pictures) == 1 or arguments.crops < 1:
        parser.error("it takes at least two pictures, and one crop")
    try:
        pictures = [
            Image.open(path).convert("RGB") for path in arguments.pictures
        ] or sample_pictures()
    except OSError as fault:
        parser.error(str(fault))

    torch.manual_seed(0)
    model = timm.create_model(arguments.model, pretrained=True).eval()
    model.to(memory_format=torch.channels_last)
    samples, images = crops(pictures[::2], 24, model), crops(pictures[1::2], arguments.crops, model)
    variants: dict[str, tuple[str, dict[str, Any]]] = {
        "opsmith float32": ("float32", {}),
        "int8": ("int8", {}),
        "int4": ("int4", {}),
        "int8, dynamic": ("int8", {"activations": "int8"}),
        "int8, calibrated": ("int8", {"calibration": samples}),
    }
    print(f"{'':18}{'MB':>7}{'ms':>7}{'speed-up':>10}{'same top 1':>12}{'error of logits':>17}")
    with torch.inference_mode():
        expected, stock = run(model, images)
        print(f"{'PyTorch float32':18}{megabytes(model):7.1f}{1e3 * stock:7.2f}")
        for name, (weights, options) in variants.items():
            quantized = opsmith.quantize_(copy.deepcopy(model), weights, **options)
            logits, seconds = run(quantized, images)
            same = (logits.argmax(1) == expected.argmax(1)).float().mean()
            error = (logits - expected).norm() / expected.norm()
            print(f"{name:18}{megabytes(quantized):7.1f}{1e3 * seconds:7.2f}", end="")
            print(f"{stock / seconds:9.1f}x{same:12.1%}{error:17.1%}")


if __name__ == "__main__":
    main()
