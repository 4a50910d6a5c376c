"""Quantizes a `transformers` language model, and compares each format with the stock model.

python examples/quantize_llm.py openai-community/gpt2 --formats int8 int4+qd8
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import opsmith

FORMATS = [
    *("float32", "bfloat16", "float16"),
    *("int8", "int8+qd8", "int4", "int4+qd8"),
    *("fp8_e4m3", "fp8_e5m2", "hifloat8", "mxfp8", "mxfp4"),
]
WINDOW = 512
MANUAL = " ".join(topics["types"].split())


class Result(NamedTuple):
    perplexity: float
    divergence: float
    """The mean KL divergence of its predictions from the stock model's."""
    megabytes: float
    prompt_rate: float
    generation_rate: float


def quantized(stock: Any, name: str) -> Any:
    """A copy in one of FORMATS. "+qd8" also quantizes each layer's input on the fly."""
    weights, _, dynamic = name.partition("+")
    return opsmith.quantize_(copy.deepcopy(stock), weights, activations="int8" if dynamic else None)


@torch.inference_mode()
def measure(model: Any, stock: Any, tokens: torch.Tensor, new_tokens: int) -> Result:
    loss, divergence, predicted, rates = 0.0, 0.0, 0, []
    for window in tokens.split(WINDOW):
        start = time.perf_counter()
        logits = model(window[None]).logits[0, :-1]
        rates.append(len(window) / (time.perf_counter() - start))
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        expected = stock(window[None]).logits[0, :-1].log_softmax(-1)
        divergence += (expected.exp() * (expected - logits.log_softmax(-1))).sum().item()
        predicted += len(logits)

    start = time.perf_counter()
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(
        tokens[None, :2],
        attention_mask=torch.ones(1, 2),
        do_sample=False,
        pad_token_id=0,
        **lengths,
    )
    rate = new_tokens / (time.perf_counter() - start)
    megabytes = opsmith.quantization_report(model).bytes_after / 1e6
    return Result(
        math.exp(loss / predicted),
        max(divergence / predicted, 0.0),  # Rounding can take a tiny one below zero.
        megabytes,
        statistics.median(rates),
        rate,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model",
        nargs="?",
        default="openai-community/gpt2",
        help="a name on the model hub, or a folder",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS,
        default=FORMATS,
        metavar="FORMAT",
        help=", ".join(FORMATS),
    )
    parser.add_argument(
        "--text",
        type=Path,
        help="a UTF-8 file for the perplexity (default: Python's reference manual)",
    )
    parser.add_argument("--tokens", type=int, default=2048, help="how much of the text to use")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else MANUAL
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        stock = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    tokens = torch.tensor(
        tokenizer(text, truncation=True, max_length=max(arguments.tokens, 1)).input_ids
    )
    if len(tokens) < 2:
        parser.error(f"a perplexity needs at least two tokens, got {len(tokens)}")

    print(
        f"{'format':<10}{'perplexity':>12}{'KL':>9}{'MB':>8}"
        f"{'prompt tokens/s':>18}{'new tokens/s':>15}"
    )
    for name in ["stock", *arguments.formats]:
        result = measure(stock if name == "stock" else quantized(stock, name), stock, tokens, 64)
        print("{:<10}{:>12.2f}{:>9.4f}{:>8.0f}{:>18.0f}{:>15.1f}".format(name, *result), flush=True)


if __name__ == "__main__":
    main()
