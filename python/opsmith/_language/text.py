"""From text to tokens and back, with a tokenizer that is saved in the model's file."""

import base64
import contextlib
import functools
import itertools
import json
import operator
import re
import zlib
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

from torch import Tensor

Chat = Sequence[Mapping[str, Any]]
"""Messages, each with a role and its content."""

_VERSION = 1
_CONTEXT_TOKENS = 4
"""How a token is spelled may depend on those before it, as its leading space does."""


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


class Text:
    """`record` is empty for a model with no tokenizer. It is unpacked only when text is used."""

    def __init__(self, record: str) -> None:
        self.record = record

    @classmethod
    def of(cls, tokenizer: Any) -> "Text":
        """From a `transformers` tokenizer, or None."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            return cls("")
        parts = {
            "tokenizer": json.loads(tokenizer.backend_tokenizer.to_str()),
            "chat_template": tokenizer.chat_template,
            "special_tokens": tokenizer.special_tokens_map,
        }
        packed = zlib.compress(json.dumps(parts, separators=(",", ":")).encode())
        return cls(json.dumps({"version": _VERSION, "text": base64.b64encode(packed).decode()}))

    def _parts(self) -> dict[str, Any]:
        if not self.record:
            raise ValueError("this model has no tokenizer, so it takes and gives only token ids")
        record = json.loads(self.record)
        if record["version"] != _VERSION:
            raise ValueError(
                f"its tokenizer has version {record['version']}, and this release reads {_VERSION}"
            )
        parts: dict[str, Any] = json.loads(zlib.decompress(base64.b64decode(record["text"])))
        return parts

    @functools.cached_property
    def _backend(self) -> Any:
        """Plain text needs only `tokenizers`, which is imported far sooner than `transformers`."""
        text = json.dumps(self._parts()["tokenizer"])
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(text)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def tokenizer(self) -> Any:
        parts = self._parts()
        import transformers

        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=self._backend,
            chat_template=parts["chat_template"],
            **parts["special_tokens"],
        )

    def ids_of(self, prompt: Any) -> list[int]:
        if is_chat(prompt):
            if self.tokenizer.chat_template is None:
                raise ValueError("this model has no chat template, so it takes no messages")
            return self._encode(self._rendered(prompt), add_special_tokens=False)
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        given = prompt.tolist() if isinstance(prompt, Tensor) else prompt
        # These would pass for integers, but nobody means them as ids.
        if not isinstance(given, bytes | bytearray | Mapping | AbstractSet):
            with contextlib.suppress(TypeError):
                items = list(given)
                ids = [*map(operator.index, items)]
                if bool not in map(type, items) and max(map(abs, ids), default=0) < 2**63:
                    return ids
        raise TypeError(
            f"a prompt is a string, a list of messages or a list of token ids, got {prompt!r:.80}"
        )

    def _rendered(self, chat: Chat) -> str:
        for message in chat:
            if not isinstance(message, Mapping) or "role" not in message:
                raise ValueError(f"a message has a role and its content, got {message!r:.80}")
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(chat), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # The template is the model's own code.
            raise ValueError(f"the chat template refuses these messages: {error}") from error
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The tokenizer would only say that this is no string.
        if found := re.search("[\ud800-\udfff]", text):
            raise ValueError(
                f"the text has the lone surrogate {found[0]!r}, as when its bytes were not UTF-8"
            )
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def split_stops(self, stops: Sequence[str]) -> tuple[list[str], list[int]]:
        """An answer's text leaves out special tokens, so a stop that is one must go by its id."""
        special = self._special_ids if stops else {}
        strings = [stop for stop in stops if stop not in special]
        for stop, token in itertools.product(strings, special):
            if token in stop:
                raise ValueError(
                    f"stop has {stop!r}, but the special token {token!r} is never part of the "
                    "text. Give that token alone"
                )
        return strings, [special[stop] for stop in stops if stop in special]

    def context_of(self, prompt: Sequence[int]) -> list[int]:
        """Its last few tokens, from the start of a character. Some tokenizers spoil a whole run of
        byte tokens if it starts inside one."""
        # The core refuses a prompt with other ids, in better words than the tokenizer.
        last = [token for token in prompt[-2 * _CONTEXT_TOKENS :] if 0 <= token < 2**32]
        ends = [last[-count:] for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS)]
        return next((end for end in ends if not self.decode(end).startswith("\ufffd")), ends[0])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=True))


class Spelling:
    """The text of one answer as its tokens come, up to the first stop string."""

    def __init__(self, text: Text, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._text, self._stops = text, stops
        self._spelled = text.context_of(prompt)
        self._waiting: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """Returns the text that is now certain. Half a character waits for its other tokens, and so
        does what may be the start of a stop string."""
        self._waiting += tokens
        before, after = map(self._text.decode, (self._spelled, self._spelled + self._waiting))
        if is_last or not after.endswith("\ufffd"):
            self._held += (
                after[len(before.rstrip("\ufffd")) :]
                if not after.startswith(before)
                else after[len(before) :]
            )
            if after != before:
                self._spelled, self._waiting = self._waiting, []
        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        end = min(found, default=len(self._held) if is_last else self._start_of_a_stop())
        certain, self._held = self._held[:end], self._held[end:]
        return certain

    def _start_of_a_stop(self) -> int:
        held = self._held
        starts = (
            at for at in range(len(held)) if any(s.startswith(held[at:]) for s in self._stops)
        )
        return next(starts, len(held))
