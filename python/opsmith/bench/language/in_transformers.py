"""`quantize_` on a model that `transformers` goes on running, beside the model as it was."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import opsmith
from opsmith.bench import harness
from opsmith.bench.language import accuracy, files, timing
from opsmith.bench.language.timing import Job, Stopwatch
from opsmith.bench.report import Row, Table

_FORMS: dict[str, dict[str, Any]] = {
    "int8": {"weights": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
}


class _Decoder:
    def __init__(self, checkpoint: Path, dtype: torch.dtype = torch.float32) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        self.vocabulary_size: int = self.model.config.vocab_size

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        ids, cache, laps = torch.tensor(prompts), None, []
        (watch := Stopwatch()).lap()
        for _ in range(1 + new_tokens):
            result = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = result.logits.argmax(-1), result.past_key_values
            laps.append(watch.lap())
        return laps[0], sum(laps[1:])

    def logits(self, ids: list[int]) -> Tensor:
        logits: Tensor = self.model(torch.tensor([ids])).logits[0]
        return logits.float()


@torch.no_grad()
def table(model: files.Model, settings: harness.Settings) -> Table:
    stock = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    decoders = {f"stock {name}": _Decoder(model.checkpoint, dtype) for name, dtype in stock.items()}
    for name, options in _FORMS.items():
        decoders[name] = _Decoder(model.checkpoint)
        opsmith.quantize_(decoders[name].model, **options)
    job, rounds = Job(timing.PROMPT_TOKENS, model.new_tokens), timing.rounds_of(5, settings)
    rates = timing.median_rates(list(decoders.values()), job, rounds)
    prompt, new = (max(each) for each in zip(*rates[: len(stock)], strict=True))
    windows = accuracy.reference_logits(model.checkpoint)
    rows: list[Row] = [
        {
            "weights": name,
            "prompt": own.prompt,
            "prompt: x stock": own.prompt / prompt,
            "new": own.new,
            "new: x stock": own.new / new,
            "KL": accuracy.mean_divergence(windows, decoder),
        }
        for (name, decoder), own in zip(decoders.items(), rates, strict=True)
    ]
    return Table(f"{model.name}: tokens/s inside transformers", rows, name="inside transformers")
