"""Times engines in turns. A turn is a whole answer, whose prompt and new tokens count apart."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from opsmith.bench import harness

PROMPT_TOKENS = 128


class Job(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    requests: int = 1


class Rates(NamedTuple):
    """Tokens a second, over all requests."""

    prompt: float
    new: float


class Engine(Protocol):
    vocabulary_size: int

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        """The time until each prompt has its first token, and then that of `new_tokens` more."""

    def logits(self, ids: list[int]) -> Tensor:
        """Those that follow each token."""


@dataclass
class Stopwatch:
    last: float = 0

    def lap(self) -> float:
        before, self.last = self.last, time.perf_counter()
        return self.last - before


def random_ids(count: int, vocabulary_size: int, generator: random.Random) -> list[int]:
    return generator.choices(range(vocabulary_size), k=count)


def median_rates(engines: Sequence[Engine], job: Job, rounds: int) -> list[Rates]:
    """Each round has new prompts, so that no engine finds them in its cache."""
    generator, size = random.Random(0), engines[0].vocabulary_size

    def round_of(length: int, new_tokens: int) -> list[tuple[float, float]]:
        prompts = [random_ids(length, size, generator) for _ in range(job.requests)]
        times = []
        for engine in engines:
            with harness.others_asleep():
                times.append(engine.seconds(prompts, new_tokens))
        return times

    round_of(min(job.prompt_tokens, PROMPT_TOKENS), 2)  # This pages the weights in.
    samples = [round_of(job.prompt_tokens, job.new_tokens) for _ in range(rounds)]
    return [
        Rates(
            job.requests * job.prompt_tokens / statistics.median(prompt for prompt, _ in own),
            job.requests * job.new_tokens / statistics.median(new for _, new in own),
        )
        for own in zip(*samples, strict=True)
    ]


def rounds_of(usual: int, settings: harness.Settings) -> int:
    return max(round(usual * settings.seconds), 1)
