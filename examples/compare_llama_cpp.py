"""Runs a Llama-style model under opsmith and under llama.cpp, in turns, at 8 and 4 bits.

It needs the `gguf` package, and llama.cpp's programs on the PATH.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import opsmith
from quantize_llm import MANUAL, WINDOW, measure, quantized

# Each of llama.cpp's formats also quantizes a layer's input. Q4_1 has offsets, as ours does.
PEERS = {"int8+qd8": ["Q8_0"], "int4+qd8": ["Q4_1", "Q4_0"]}
PROGRAMS = ("llama-bench", "llama-perplexity", "llama-quantize")
NEW_TOKENS, ROUNDS, WINDOWS = 64, 3, 2


def write_gguf(model: Any, tokenizer: Any, pre_tokenizer: str, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    tokenizer.save_pretrained(path.parent)
    gguf.SpecialVocab(path.parent, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def peer_rates(path: Path) -> list[float]:
    sizes = ("-p", WINDOW, "-n", NEW_TOKENS, "-t", torch.get_num_threads(), "-r", 1)
    results = json.loads(run("llama-bench", "-m", path, *sizes, "-o", "json").stdout)
    return [result["avg_ts"] for result in results]


def peer_perplexity(path: Path) -> float:
    (text := path.with_name("text")).write_text(MANUAL)
    sizes = ("-c", WINDOW, "--chunks", WINDOWS, "-t", torch.get_num_threads())
    done = run("llama-perplexity", "-m", path, "-f", text, "--no-escape", *sizes)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[0])


@torch.inference_mode()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """As llama.cpp defines it: over the second half of each window."""
    logits = model(windows).logits[:, WINDOW // 2 : -1]
    return math.exp(torch.nn.functional.cross_entropy(logits.mT, windows[:, WINDOW // 2 + 1 :]))


@torch.inference_mode()
def rate_of_layers(model: Any, rows: int) -> float:
    """Tokens a second, if a model were only its linear layers. The last takes one row."""
    layers = [m for m in model.modules() if isinstance(m, opsmith.nn.QuantizedLinear)]
    inputs = [torch.randn(1 if m is layers[-1] else rows, m.in_features) for m in layers]
    repeats = max(NEW_TOKENS // rows, 1)
    start = time.perf_counter()
    for layer, x in [*zip(layers, inputs, strict=True)] * repeats:
        layer(x)
    return rows * repeats / (time.perf_counter() - start)


def compare(model: Any, stock: Any, name: str, peers: list[Path], windows: torch.Tensor) -> None:
    rounds = [
        [
            *map(peer_rates, peers),
            list(measure(model, stock, windows[0], NEW_TOKENS)[-2:]),
            [rate_of_layers(model, rows) for rows in (WINDOW, 1)],
        ]
        for _ in range(ROUNDS)
    ]
    labels = [
        *((f"llama.cpp {peer.name}", f"{peer_perplexity(peer):.2f}") for peer in peers),
        (f"{name} in transformers", f"{perplexity(model, windows):.2f}"),
        (f"{name}, its layers alone", ""),
    ]
    for (who, quality), rates in zip(labels, zip(*rounds, strict=True), strict=True):
        prompt, new = map(statistics.median, zip(*rates, strict=True))
        print(f"{who:<28}{quality:>12}{prompt:>17.0f}{new:>14.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pre-tokenizer", default="smollm", help="llama.cpp's name for it")
    arguments = parser.parse_args()
    if not all(map(shutil.which, PROGRAMS)):
        parser.error(f"{', '.join(PROGRAMS)} must be on the PATH")
    name = arguments.model
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    if stock.config.model_type != "llama":
        parser.error(f"{name} is a {stock.config.model_type} model, not a llama one")
    tokens = tokenizer(MANUAL, add_special_tokens=False).input_ids
    windows = torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(stock, tokenizer, arguments.pre_tokenizer, floats := Path(folder, "F32"))
        ours, theirs = perplexity(stock, windows), peer_perplexity(floats)
        if not math.isclose(ours, theirs, rel_tol=0.01):
            parser.exit(1, f"the conversion changed the perplexity from {ours:.2f} to {theirs}\n")
        print(f"Perplexity in float32: {ours:.2f} in transformers, {theirs:.2f} in llama.cpp")
        print(f"{'':<28}{'perplexity':>12}{'prompt tokens/s':>17}{'new tokens/s':>14}")
        for form, names in PEERS.items():
            peers = [Path(folder, peer) for peer in names]
            for peer in peers:
                run("llama-quantize", floats, peer, peer.name)
            compare(quantized(stock, form), stock, form, peers, windows)


if __name__ == "__main__":
    main()
