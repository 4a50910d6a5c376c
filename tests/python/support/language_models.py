"""Saved language models that tests share, and what `transformers` says that they should give."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from opsmith import LanguageModel

EXACT = {"activations": None, "cache": "float32"}
"""With these options only the weights are rounded."""

CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('there are no tools') }}{% endif %}"
    "<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


@dataclass
class Saved:
    oracle: Any
    folder: Path
    file: Path

    @classmethod
    def of(cls, model, folder, weights=None, tokenizer=None, **options):
        model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        LanguageModel.load(folder, weights, **options).save(folder / "saved")
        return cls(model, folder, folder / "saved")

    def open(self, **options):
        return LanguageModel.load(self.file, **options)


def random_ids(count, seed=0):
    return torch.randint(3, 160, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def stock_logits(model, ids):
    # A copy, since dynamic rotary embeddings remember the longest sequence that they have seen.
    with torch.no_grad():
        return copy.deepcopy(model)(torch.tensor([ids]), use_cache=False).logits[0]


def stock_answers(model, prompt, count, stop_tokens=(), **options):
    """The new ids of each sequence that `generate` returns, up to its stop token."""
    rows = copy.deepcopy(model)
    rows.generation_config.eos_token_id = list(stop_tokens) or None
    rows = rows.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )[:, len(prompt) :].tolist()
    return [
        row[: next((i + 1 for i, t in enumerate(row) if t in stop_tokens), None)] for row in rows
    ]


def error_of_logits(lm, model, ids):
    """Relative to the size of the logits."""
    expected = stock_logits(model, ids)
    return float((lm.logits(ids) - expected).norm() / expected.norm())


def assert_logits_match(lm, model, ids):
    torch.testing.assert_close(lm.logits(ids), stock_logits(model, ids), rtol=0, atol=5e-4)


def constant_bytes(lm):
    return int(re.search(r"constants of (\d+) bytes", lm.describe())[1])


def formats_of(lm, layer=""):
    """Those of the weights of the products and lookups whose names have `layer` in them."""
    lines = [line for line in lm.describe().splitlines() if layer in line]
    nodes = [line for line in lines if re.search(r"= (linear|experts|lookup)", line)]
    return {re.search(r"(\w+) \[\d+, \d+\]", node)[1] for node in nodes}


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """As GPT-2's, with 259 tokens: three special ones and the bytes. Text starts with <s>."""
    names = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _wrapped(backend, chat_template)


def piece_tokenizer():
    """As Llama 2's: a word's token holds the space before it, and rare characters become bytes."""
    letters = list("▁abcdefghijklmnopqrstuvwxyz")
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *letters, "▁a", "▁t"]
    vocabulary = {name: n for n, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "t")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return _wrapped(backend, None)


def _wrapped(backend, chat_template):
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special)
