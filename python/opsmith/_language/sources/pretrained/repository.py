"""The files of a folder, or of a model on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from transformers import AutoTokenizer

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Repository:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(source).expanduser()
        self.is_local = path.is_dir()
        names_a_file = path.suffix in (".gguf", ".safetensors")
        is_name = isinstance(source, str) and _NAME.fullmatch(source) and not names_a_file
        if not (self.is_local or is_name):
            raise FileNotFoundError(f"there is no file or folder {os.fspath(source)!r}")
        self.name = str(path.absolute() if self.is_local else source)

    def find(self, file: str) -> Path | None:
        """The file's path, once it is on this machine, or None if there is no such file."""
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file))
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its terms on the Hugging Face Hub, and log in"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name!r} is not a file, a folder, or a model on the Hugging Face Hub that "
                "you have access to"
            ) from error

    def missing(self, what: str) -> FileNotFoundError:
        if self.is_local:
            return FileNotFoundError(f"the folder {self.name} has no {what}")
        return FileNotFoundError(
            f"{self.name!r} is not a file or a folder, and no {what} for it is cached or can be "
            "fetched from the Hugging Face Hub"
        )

    def json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"{file} must hold a JSON object")
        return contents

    def tokenizer(self) -> Any:
        # Without any of these files, `transformers` would make up an empty tokenizer.
        if not any(map(self.find, _TOKENIZER_FILES)):
            return None
        return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
