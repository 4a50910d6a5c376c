"""`opsmith.LanguageModel`."""

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor

from opsmith._collective.communicator import Communicator
from opsmith._language.batch import Answer, Batch
from opsmith._language.file_kinds import file_kind
from opsmith._language.ranks import Ranks
from opsmith._language.text import Chat, Spelling, Text, is_text
from opsmith._number_formats import INTEGER_FORMATS
from opsmith._ops.library import ops
from opsmith._seeds import fresh_seed

Prompt = str | Chat | Sequence[int] | Tensor

_CACHE_TYPES = (None, "float32", "float16", "int8")


class GenerationStatistics(NamedTuple):
    """Counts since the model was loaded."""

    cache_tokens: int
    """How many tokens the cache can hold."""
    computed_tokens: int
    """All that have gone through the model."""
    reused_tokens: int
    """Those of prompts that were found in the cache instead."""
    preemptions: int
    """How often a sequence gave up its blocks to an older one, to be computed again."""


@dataclass(frozen=True)
class _Options:
    max_new_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    stop: str | Sequence[str]
    stop_tokens: Sequence[int] | None
    samples: int = 1
    beams: int = 1
    length_penalty: float = 1


def _integer(name: str, value: Any) -> int:
    """The operators would refuse anything else too, but without the option's name."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if abs(number) >= 2**63:
        raise ValueError(f"{name} must be an integer of 64 bits, got {number}")
    return number


def _real(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError):
            return float(value)
    raise TypeError(f"{name} must be a number, got {value!r}")


def _is_several(given: Any) -> TypeGuard[Iterable[Any]]:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0


def _is_one_prompt(prompts: Any) -> bool:
    if is_text(prompts):
        return True
    if hasattr(prompts, "ndim"):
        return bool(prompts.ndim < 2)
    return not isinstance(prompts, list | tuple) or (
        len(prompts) > 0 and not _is_several(prompts[0])
    )


def _samples_of(calibration: Any) -> list[Any]:
    if not _is_several(calibration):
        raise TypeError(f"calibration must be texts or lists of token ids, got {calibration!r}")
    samples = calibration if isinstance(calibration, str) else list(calibration)
    return [samples] if _is_one_prompt(samples) else list(samples)


class LanguageModel:
    """A decoder that generates text on the CPU. docs/language.md is the guide.

    Make one with `load`. Threads may share it, and their requests then run in one batch.

    Attributes:
        context_length: The most tokens that a sequence may have.
        stop_tokens: Those that end an answer, unless a call gives others.
    """

    def __init__(
        self, handle: Tensor, ranks: Ranks, cache: str, cache_bytes: int, step_tokens: int
    ) -> None:
        self._handle, self._ranks, self._cache = handle, ranks, cache
        facts = ops._language_model_facts(handle)
        self.vocabulary_size: int = facts[0]
        self.context_length: int = facts[1]
        # A config may name a stop token that its vocabulary lacks.
        self.stop_tokens: tuple[int, ...] = tuple(t for t in facts[2] if 0 <= t < facts[0])
        self._text = Text(facts[3])
        self._batch = Batch(
            ops._new_token_generator(handle, cache_bytes, cache, step_tokens), ranks
        )

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        weights: str | None = None,
        *,
        calibration: str | Iterable[str | Sequence[int] | Tensor] | None = None,
        communicator: Communicator | None = None,
        group_size: int = 32,
        overrides: Mapping[str, str | None] | None = None,
        activations: Literal["int8"] | None = "int8",
        cache: Literal["float32", "float16", "int8"] | None = None,
        cache_bytes: int = 1 << 30,
        step_tokens: int = 256,
    ) -> "LanguageModel":
        """Reads a model a matrix at a time, so its float weights never have to fit in memory.

        Args:
            source: A Hugging Face name or folder, a GGUF file, or a file that `save` wrote.
            weights: A format, such as "int8", "int4" or "float32". None keeps those of the source.
            calibration: Texts, or lists of ids. Integer weights are then rounded so that each
                layer's output changes least on these.
            communicator: Its ranks each hold a share, and must all make the same calls.
            group_size: How many integer weights share a scale. It is a multiple of 16.
            overrides: Other formats for some layers, by name or wildcard. None keeps the source's.
            activations: What layers with integer weights round their inputs to, with a scale for
                each 32. None leaves them float32, which is slower.
            cache: The type of the cached keys and values. By default it is float32 for a float32
                model, and otherwise float16.
            cache_bytes: The most memory that the cache takes, as it is first used.
            step_tokens: The most tokens that go through the model at once.
        """
        name, ranks = os.fsdecode(source), Ranks(communicator)
        if cache not in _CACHE_TYPES:
            raise ValueError(f"cache must be one of {_CACHE_TYPES}, got {cache!r}")
        if activations not in (None, "int8"):
            raise ValueError(f"activations must be None or 'int8', got {activations!r}")
        for option, value in (("cache_bytes", cache_bytes), ("step_tokens", step_tokens)):
            if not isinstance(value, int) or not 1 <= value < 2**63:
                raise ValueError(f"{option} must be a positive integer, got {value!r}")
        if not isinstance(group_size, int) or group_size < 16 or group_size % 16:
            raise ValueError(f"group_size must be a multiple of 16, got {group_size!r}")
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides must map names of layers to formats, got {overrides!r}")
        for each in (named := [weights, *(overrides or {}).values()]):
            if not isinstance(each, str | None):
                raise TypeError(f"weights are given a format by name, such as 'int8', got {each!r}")
        formats = set(named)
        if calibration is not None and formats.isdisjoint(INTEGER_FORMATS):
            raise ValueError(f"calibration needs weights of an integer format, got {weights!r}")
        if file_kind(path := Path(name).expanduser()) in ("program", "safetensors"):
            if formats != {None} or group_size != 32 or activations is None:
                raise ValueError(
                    f"{name} is a saved model, whose formats are fixed. To change them, load the "
                    "model that it was made from"
                )
            with torch.inference_mode(False):
                handle = ranks.call(ops._load_language_model, os.fsencode(path), *ranks.arguments)
        else:
            from opsmith._language import building, quantizing

            for each in formats - {None}:
                quantizing.held_as(str(each), group_size)
            samples = None if calibration is None else _samples_of(calibration)
            options = (weights, group_size, overrides or {}, samples, activations is not None)
            handle = building.build(name, building.Quantization(*options), ranks)
        return cls(handle, ranks, cache or "auto", cache_bytes, step_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the tokenizer, which `load` and C++ open on any machine."""
        if file_kind(whole := Path(path).expanduser()) in ("GGUF", "safetensors"):
            raise FileExistsError(
                f"{whole} is a checkpoint that opsmith did not save. Choose another path, or "
                "delete it first"
            )
        ops._save_language_model(self._handle, os.fsencode(whole))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int | None = 64,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] | None = None,
        samples: int | None = None,
        beams: int = 1,
        length_penalty: float = 1,
    ) -> Any:
        """Continues one prompt, or a list of them together.

        A string or a list of chat messages gives the new text. Token ids give the new ids, with the
        stop token if one came.

        Args:
            max_new_tokens: None goes on until the context or the cache is full.
            temperature: Zero takes the likeliest token. It and the next four options are as in
                `transformers`.
            seed: The same for every prompt, or one for each. Without it, each prompt gets a seed
                from PyTorch's generator.
            stop: Strings that end an answer. Its text stops before them.
            stop_tokens: In place of the model's own.
            samples: Each prompt then gives a list of so many answers.
            beams: With several it is a beam search, whose samples come best first.
            length_penalty: A beam's score is divided by its length to this power.
        """
        count = 1 if samples is None else samples
        options = _Options(
            *(max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty),
            *(stop, stop_tokens, count, beams, length_penalty),
        )
        is_one = _is_one_prompt(prompts)
        given: list[Any] = [prompts] if is_one else list(prompts)
        seeds: list[Any] = list(seed) if _is_several(seed) else [seed] * len(given)
        if len(seeds) != len(given):
            raise ValueError(f"there are {len(given)} prompts and {len(seeds)} seeds")
        requests = [self._request(*each, options) for each in zip(given, seeds, strict=True)]
        with self._batch.running(requests if max_new_tokens != 0 else []):
            for answer in (answer for _, answers in requests for answer in answers):
                while max_new_tokens != 0 and not self._batch.advance(answer):
                    pass
        results = [
            ["".join(a.texts) if is_text(prompt) else list(a.ids) for a in answers]
            for prompt, (_, answers) in zip(given, requests, strict=True)
        ]
        by_prompt = [own[0] if samples is None else own for own in results]
        return by_prompt[0] if is_one else by_prompt

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = 64,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        repetition_penalty: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] | None = None,
    ) -> Iterator[Any]:
        """Gives one prompt's answer as it comes: each new id, or the text that each token adds.
        That is empty while a character is incomplete. The options are those of `generate`."""
        sampling = (temperature, top_k, top_p, min_p, repetition_penalty)
        options = _Options(max_new_tokens, *sampling, stop, stop_tokens)
        request = self._request(prompt, seed, options)
        return self._pieces(request, is_text(prompt)) if max_new_tokens != 0 else iter(())

    def _pieces(self, request: tuple[list[Any], list[Answer]], as_text: bool) -> Iterator[Any]:
        (answer,) = request[1]
        pieces: Any = answer.texts if as_text else answer.ids
        with self._batch.running([request]):
            is_done = False
            while not is_done:
                is_done = self._batch.advance(answer)
                while pieces:
                    yield pieces.popleft()

    def _request(
        self, prompt: Any, seed: int | None, options: _Options
    ) -> tuple[list[Any], list[Answer]]:
        ids = self._text.ids_of(prompt)
        stop: Any = () if options.stop is None else options.stop
        stops = [stop] if isinstance(stop, str) or not _is_several(stop) else list(stop)
        if not all(isinstance(each, str) and each for each in stops):
            raise ValueError(f"stop takes strings that are not empty, got {options.stop!r}")
        if not 1 <= (samples := _integer("samples", options.samples)) <= 4096:
            raise ValueError(f"samples must be from 1 to 4096, got {options.samples!r}")
        stop_tokens = self.stop_tokens if options.stop_tokens is None else options.stop_tokens
        if not _is_several(stop_tokens):
            raise TypeError(f"stop_tokens must be a list of token ids, got {stop_tokens!r}")
        temperature, most = _real("temperature", options.temperature), options.max_new_tokens
        draws_seed = seed is None and temperature != 0
        self._ranks.require_same("stop, temperature and seed", (stops, draws_seed))
        stops, special_stops = self._text.split_stops(stops)
        beams = _integer("beams", options.beams)
        if stops and beams > 1:
            raise ValueError("a beam search sees no text, so it takes stop_tokens and not stop")
        if seed is None:
            seed = self._ranks.first_of(fresh_seed()) if draws_seed else 0
        elif not hasattr(seed, "__index__"):
            raise TypeError(f"seed must be an integer, got {seed!r}")
        arguments = [
            ids,
            None if most is None else _integer("max_new_tokens", most),
            _real("repetition_penalty", options.repetition_penalty),
            temperature,
            _integer("top_k", options.top_k or 0),
            _real("top_p", options.top_p),
            _real("min_p", options.min_p),
            (operator.index(seed) + 2**63) % 2**64 - 2**63,
            [_integer("each of stop_tokens", token) for token in stop_tokens] + special_stops,
            samples,
            beams,
            _real("length_penalty", options.length_penalty),
        ]
        spells = is_text(prompt) or bool(stops)
        spellings = (Spelling(self._text, ids, stops) if spells else None for _ in range(samples))
        return arguments, [*map(Answer, spellings)]

    def logits(self, ids: Prompt) -> Tensor:
        """The logits that follow each token, as float32 `[len(ids), vocabulary_size]`."""
        tokens = self._text.ids_of(ids)
        out: Tensor = self._ranks.call(ops._language_logits, self._handle, tokens, self._cache)
        return out

    @property
    def tokenizer(self) -> Any:
        """The tokenizer, as `transformers` has it, or None if the source had none."""
        return self._text.tokenizer if self._text.record else None

    def statistics(self) -> GenerationStatistics:
        """How many tokens have been computed and reused, and how many the cache can hold."""
        return GenerationStatistics(*self._batch.statistics())

    def describe(self) -> str:
        """The program's nodes, with the formats and shapes of this rank's weights."""
        return str(ops._describe_language_model(self._handle))

    def __repr__(self) -> str:
        sizes = f"vocabulary_size={self.vocabulary_size}, context_length={self.context_length}"
        return f"LanguageModel({sizes})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a LanguageModel cannot be pickled or copied; save it and load the file")
