"""Lists the tensors in a checkpoint's safetensors files, or else in its pickles."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from opsmith._language.sources.pretrained.repository import Repository
from opsmith._language.sources.stored import Stored

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LONGEST_HEADER = 100_000_000
"""The limit that the format sets."""


def stored_tensors(repository: Repository) -> dict[str, Stored]:
    for name, read in (("model.safetensors", _safetensors), ("pytorch_model.bin", _pickled)):
        if path := repository.find(name):
            return read(path)
        if (index := repository.json(f"{name}.index.json")) is not None:
            if not isinstance(shards := index.get("weight_map"), dict):
                raise ValueError(f"{name}.index.json has no weight_map")
            tensors: dict[str, Stored] = {}
            for shard in sorted(set(shards.values())):
                if (path := repository.find(shard)) is None:
                    raise repository.missing(shard)
                tensors |= read(path)
            return tensors
    raise repository.missing("model.safetensors or pytorch_model.bin")


def _safetensors(path: Path) -> dict[str, Stored]:
    """The `safetensors` package would map the file, whose pages would then stay resident."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _LONGEST_HEADER else b""
    entries = []
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                start, end = map(int, entry["data_offsets"])
                entries.append((name, entry["dtype"], tuple(map(int, entry["shape"])), start, end))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"the header of {path.name} is truncated or damaged") from None
    tensors = {}
    for name, kind, shape, start, end in entries:
        if (dtype := _DTYPES.get(kind)) is None:
            raise ValueError(f"{name} has the type {kind}, which is not supported")
        if min((start, *shape)) < 0 or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{path.name} is damaged: the size of {name} does not fit its shape")
        tensors[name] = Stored.at(path, 8 + length + start, name, dtype, shape)
    return tensors


def _pickled(path: Path) -> dict[str, Stored]:
    # Files from before PyTorch 1.6 are not archives, and cannot be mapped.
    mapped = zipfile.is_zipfile(path)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path.name} is damaged, or holds more than tensors: {error}") from error

    def reader(tensor: Tensor) -> Callable[[slice], Tensor]:
        return lambda rows: torch.atleast_1d(tensor.detach())[rows].clone()

    return {
        name: Stored(name, tensor.dtype, tuple(tensor.shape), reader(tensor))
        for name, tensor in state.items()
        if isinstance(tensor, Tensor)
    }
