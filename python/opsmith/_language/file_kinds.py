"""Tells a file that `save` wrote from a checkpoint, by its first bytes."""

from pathlib import Path
from typing import Literal

_HEADER_LIMIT = 1 << 27


def file_kind(path: Path) -> Literal["GGUF", "program", "safetensors"] | None:
    """A program's file is a safetensors file too: the length of a header, and then its JSON."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        if (start := file.read(9)).startswith(b"GGUF"):
            return "GGUF"
        if start[8:] != b"{":
            return None
        header = file.read(min(int.from_bytes(start[:8], "little"), _HEADER_LIMIT))
    return "program" if b'"opsmith.program"' in header else "safetensors"
