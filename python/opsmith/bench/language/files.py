"""Each model's files, which take minutes to make and so are kept between runs."""

import ast
import functools
import hashlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

import huggingface_hub

import opsmith
from opsmith.bench import harness
from opsmith.bench.language import conversion, random_llama, texts

GGUF_KINDS = ("Q8_0", "Q4_K_M", "Q4_0")


def folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "opsmith" / "bench" / "language"


def megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


@dataclass(frozen=True)
class Model:
    name: str
    source: str | Mapping[str, Any]
    """A Hugging Face name, or the shape of a Llama with random weights."""
    new_tokens: int
    """How many are timed after a prompt."""
    rivals: Mapping[str, str]
    """Each of our formats that is timed, and the kind of GGUF file that it is set beside."""

    @functools.cached_property
    def checkpoint(self) -> Path:
        if not isinstance(self.source, str):
            write = functools.partial(random_llama.write, self.source)
            return self._kept("checkpoint", write, self.source, _code_of(random_llama))
        wanted = ["*.json", "merges.txt", "model.safetensors"]
        return Path(huggingface_hub.snapshot_download(self.source, allow_patterns=wanted))

    def gguf(self, kind: str) -> Path:
        write = functools.partial(conversion.write_floats, self.checkpoint)
        makers = _code_of(conversion), version("gguf")
        floats = self._kept("BF16.gguf", write, _identity(self.checkpoint), *makers)
        write = functools.partial(conversion.quantize, floats, kind)
        return self._kept(f"{kind}.gguf", write, _identity(floats), version("llama-cpp-python"))

    def saved(self, form: str, calibrated: bool = False) -> Path:
        """Our own file, with the weights of a kind of GGUF file or in one of our formats."""
        source, weights = (self.gguf(form), None) if form in GGUF_KINDS else (self.checkpoint, form)
        text = texts.for_calibrating() if calibrated else None

        def write(path: Path) -> None:
            opsmith.LanguageModel.load(source, weights, calibration=text).save(path)

        name = f"{form}{'-calibrated' * calibrated}.opsmith"
        return self._kept(name, write, _identity(source), text, _our_build())

    def _kept(self, name: str, write: Callable[[Path], None], *inputs: object) -> Path:
        """Writes the file or folder again, unless it was made from the same inputs."""
        path = folder() / self.name / name
        stamp, key = (
            path.with_name(f"{name}.key"),
            hashlib.sha256(repr(inputs).encode()).hexdigest(),
        )
        if path.exists() and stamp.exists() and stamp.read_text() == key:
            return path
        harness.progress(f"language: making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        # The old file is replaced and not overwritten, because another process may have it mapped.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(new := Path(scratch, name))
            stamp.unlink(missing_ok=True)
            if path.is_dir():
                shutil.rmtree(path)
            new.replace(path)
        stamp.write_text(key)
        return path


def _identity(path: Path) -> tuple[str, int]:
    """A download's path holds its revision, and a file that is made again has a new time."""
    return str(path), path.stat().st_mtime_ns


def _code_of(module: ModuleType) -> str:
    return ast.dump(ast.parse(inspect.getsource(module)))


@functools.cache
def _our_build() -> str:
    """A digest of the code that decides what a saved file holds."""
    package = Path(opsmith.__file__).parent
    sources = [
        path for part in ("_compile", "_language") for path in (package / part).rglob("*.py")
    ]
    digest = hashlib.sha256(version("transformers").encode())
    digest.update((files("opsmith") / "libopsmith_torch.so").read_bytes())
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()


SMOLLM2 = Model(
    "smollm2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    64,
    {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "Q4_0"},
)
# At these widths Q4_K_M really has 4 bits in most layers, so it is smaller than int5.
LLAMA_1B = Model("1b", random_llama.LLAMA_1B, 32, {"int8": "Q8_0", "int4": "Q4_0"})
