"""Opens the checkpoints of language models, and reads no weight until it is asked for."""

import os
from pathlib import Path

from opsmith._language.sources.checkpoint import Checkpoint
from opsmith._language.sources.gguf import open_gguf
from opsmith._language.sources.pretrained import open_pretrained

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Opens a Hugging Face name, a folder that `save_pretrained` wrote, or a GGUF file.

    Raises:
        FileNotFoundError: The source, or one of the files that it needs, does not exist.
        ValueError: It is damaged, is not a causal language model, or has an unknown format.
    """
    path = Path(source).expanduser()
    try:
        return open_gguf(path.absolute()) if path.is_file() else open_pretrained(source)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(source)}: {error}") from error
