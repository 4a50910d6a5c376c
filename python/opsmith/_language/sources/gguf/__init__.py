"""Opens GGUF files, which llama.cpp writes.

`transformers` can also make a config of such a file, but that takes many seconds and leaves out
settings that change the results, such as the scaling of rotary frequencies.
"""

import functools
from pathlib import Path

from opsmith._language.sources.checkpoint import Checkpoint
from opsmith._language.sources.gguf.config import config_of, scale_frequencies
from opsmith._language.sources.gguf.header import read_header
from opsmith._language.sources.gguf.tensors import weights_of
from opsmith._language.sources.gguf.vocabulary import stop_tokens_of, tokenizer_of
from opsmith._language.sources.skeleton import build_skeleton


def open_gguf(path: Path) -> Checkpoint:
    header = read_header(path)
    model, _ = build_skeleton(config_of(header))
    weights = weights_of(header, model)
    scale_frequencies(header, model)
    tokenizer = functools.partial(tokenizer_of, path)
    return Checkpoint(model, weights, stop_tokens_of(header), tokenizer)
