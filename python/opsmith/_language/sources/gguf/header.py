"""Parses a GGUF file's metadata and its list of tensors.

The `gguf` package's reader makes two arrays of each string, which takes seconds for a vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
"""The `struct` format of each type of value that is a number."""
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# No model's layers are nearly so wide, and a product of three such sizes still fits in 64 bits.
_MOST_WIDTH = 1 << 19


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file has it, which is far smaller than a list of them."""

    data: bytes

    def __iter__(self) -> Iterator[bytes]:
        end = 0
        while end < len(self.data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end]


_TYPE_WORDS = {
    bool: "a flag",
    int: "an integer",
    float: "a float",
    str: "a string",
    np.ndarray: "an array of numbers",
    Strings: "an array of strings",
}


@dataclass(frozen=True)
class Entry:
    """Where a tensor is. Its shape is in PyTorch's order, which is the reverse of the file's."""

    name: str
    type: int
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.entry("general.architecture", str))

    def entry(self, key: str, *kinds: type, default: Any = None) -> Any:
        """An entry of the metadata, which must be of one of these types if it is there."""
        value = self.metadata.get(key, default)
        if key in self.metadata and type(value) not in kinds:
            wanted = " or ".join(_TYPE_WORDS[kind] for kind in kinds)
            raise ValueError(f"{key} must be {wanted}, and is {_TYPE_WORDS[type(value)]}")
        return value

    def get(self, key: str, *kinds: type, default: Any = None) -> Any:
        """One of the architecture's settings. No number among those is negative or infinite."""
        value = self.entry(name := f"{self.architecture}.{key}", *kinds, default=default)
        if type(value) in (int, float) and not 0 <= value < 2**63:
            raise ValueError(f"{name} must be finite and not negative, got {value}")
        return value

    def real(self, key: str, default: float | None = None) -> Any:
        value = self.get(key, float, int, default=default)
        return None if value is None else float(value)

    def count(self, key: str, default: int | None = None, most: int = _MOST_WIDTH) -> int:
        """A setting that must be one positive integer."""
        value: int | None = self.get(key, int, default=default)
        if value is None or not 1 <= value <= most:
            found = "it is missing" if value is None else f"got {value}"
            raise ValueError(
                f"{self.architecture}.{key} must be a positive integer up to {most}, but {found}"
            )
        return value

    def tensor(self, name: str) -> Entry:
        if name not in self.tensors:
            raise ValueError(f"the tensor {name} is missing")
        return self.tensors[name]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.position = data, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise EOFError
        return self.data[start : self.position]

    def number(self, format: str) -> Any:
        return struct.unpack(f"<{format}", self.take(struct.calcsize(f"<{format}")))[0]

    def count(self) -> int:
        """A number of items that take at least 8 bytes each."""
        if (count := int(self.number("Q"))) * 8 > len(self.data) - self.position:
            raise EOFError
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self) -> Strings:
        count, end = self.count(), self.position
        for _ in range(count):
            end += _LENGTH.size + _LENGTH.unpack_from(self.data, end)[0]
        return Strings(self.take(end - self.position))

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if is_array := kind == _ARRAY:
            kind = self.number("I")
        if kind == _STRING:
            return self.strings() if is_array else self.string()
        if kind not in _NUMBERS:
            raise ValueError(f"its header is damaged: {key[:80]!r} has the unknown type {kind}")
        if not is_array:
            return self.number(_NUMBERS[kind])
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)


def read_header(path: Path) -> Header:
    """The header of a file, with the tensors of the other parts if it is the first of several."""
    header = _read_part(path)
    if (parts := header.entry("split.count", int, default=1)) <= 1:
        return header
    if not (match := re.fullmatch(rf"(.*)-00001(-of-{parts:05}\.gguf)", path.name)):
        raise ValueError(
            f"it is one of {parts} parts; give the first, whose name must end in "
            f"-00001-of-{parts:05}.gguf"
        )
    for number in range(2, parts + 1):
        header.tensors.update(
            _read_part(path.with_name(f"{match[1]}-{number:05}{match[2]}")).tensors
        )
    return header


def _read_part(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(
                f"{path.name} is not a GGUF file or a saved model. For a Hugging Face checkpoint, "
                "give its folder"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_Cursor(data), path)
            except (EOFError, OverflowError, struct.error):
                raise ValueError(f"the header of {path.name} is truncated or damaged") from None


def _parse(cursor: _Cursor, path: Path) -> Header:
    cursor.take(len(_MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
        raise ValueError(f"it {found}, and only little-endian GGUF of version 2 or 3 is supported")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {}
    for _ in range(key_count):
        if not (key := cursor.string()):
            raise ValueError("its header is damaged: a key has no name")
        metadata[key] = cursor.value(key)
    listed = []
    for _ in range(tensor_count):
        name, axes = cursor.string(), cursor.number("I")
        if not 1 <= axes <= 4:
            raise ValueError(f"its header is damaged: {name[:80]!r} has {axes} axes")
        shape = tuple(cursor.number("Q") for _ in range(axes))[::-1]
        if not 1 <= math.prod(shape) < 2**48:
            raise ValueError(f"its header is damaged: {name[:80]!r} has the shape {list(shape)}")
        listed.append((name, cursor.number("I"), shape, cursor.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its header is damaged: general.alignment is {alignment}")
    start = cursor.position + -cursor.position % alignment
    tensors = {name: Entry(name, kind, shape, path, start + at) for name, kind, shape, at in listed}
    return Header(metadata, tensors)
