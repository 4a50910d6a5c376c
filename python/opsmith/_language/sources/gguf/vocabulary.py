"""The tokenizer and the stop tokens of a GGUF file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as conversion

from opsmith._language.sources.gguf.header import Header, Strings, read_header

_CONTROL, _USER_DEFINED = 3, 4
_ENDS = {
    *(b"<|eot_id|>", b"<|eom_id|>", b"<|end_of_text|>"),  # Llama 3
    *(b"<|im_end|>", b"<|end|>", b"<|endoftext|>"),  # Qwen and Phi
    *(b"<end_of_turn>", b"<eos>"),  # Gemma
}
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
"""The vocabularies that take a word whole if they have it, and by default begin a text with BOS."""
_SPLIT_AT_DIGITS = ("smollm", "starcoder", "refact", "command-r")
"""The vocabularies that split text as GPT-2's does, after setting each digit apart."""


def stop_tokens_of(header: Header) -> list[int]:
    stated = [
        header.entry(f"tokenizer.ggml.{kind}_token_id", int) for kind in ("eos", "eot", "eom")
    ]
    # Most files state only one of their stop tokens, and llama.cpp knows the rest by their text.
    tokens = header.entry("tokenizer.ggml.tokens", Strings, default=())
    kinds = header.entry("tokenizer.ggml.token_type", np.ndarray, default=())
    known = [
        number
        for number, (text, kind) in enumerate(zip(tokens, kinds, strict=False))
        if text in _ENDS and kind in (_CONTROL, _USER_DEFINED)
    ]
    count = header.tensor("token_embd.weight").rows
    return [n for n in dict.fromkeys(stated + known) if n is not None and 0 <= n < count]


def tokenizer_of(path: Path) -> Any:
    metadata = read_header(path).metadata
    needed = {"gpt2": "merges", "llama": "scores"}.get(metadata.get("tokenizer.ggml.model", ""))
    if not {"tokenizer.ggml.tokens", f"tokenizer.ggml.{needed}"} <= metadata.keys():
        return None
    architecture, vocabulary, options = conversion.get_gguf_tokenizer(str(path))
    backend, _ = conversion.convert_gguf_tokenizer(architecture, vocabulary)
    if vocabulary["tokenizer_type"] == "gpt2":
        rule = vocabulary.get("pre_tokenizer_type", "default")
        # `transformers` splits text as GPT-2 does for each rule that it does not know.
        if rule in _SPLIT_AT_DIGITS:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        elif rule not in ("default", "gpt-2", *conversion.GGUF_PRE_TOKENIZER_SPLITS):
            warnings.warn(
                f"the pre-tokenizer {rule!r} is unknown, so this model takes only token ids",
                stacklevel=2,
            )
            return None
        if rule in _LIKE_LLAMA3:
            backend.model.ignore_merges = True
            options.setdefault("add_bos_token", True)
    elif architecture == "llama" and not vocabulary.get("add_prefix_space", True):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
