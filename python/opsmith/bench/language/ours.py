"""`opsmith.LanguageModel` as an engine to time."""

from pathlib import Path

from torch import Tensor

import opsmith
from opsmith.bench.language.timing import Stopwatch


class Ours:
    def __init__(self, path: Path, communicator: opsmith.Communicator | None = None) -> None:
        self._model = opsmith.LanguageModel.load(path, communicator=communicator)
        self.vocabulary_size = self._model.vocabulary_size

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        if len(prompts) > 1:
            return self._seconds_together(prompts, new_tokens)
        (watch := Stopwatch()).lap()
        laps = [watch.lap() for _ in self._model.stream(prompts[0], 1 + new_tokens, stop_tokens=[])]
        return laps[0], sum(laps[1:])

    def _seconds_together(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        """One call would mix early requests' new tokens with later ones' prompts. So the first
        call leaves the prompts in the cache, and the second goes on from there."""
        (watch := Stopwatch()).lap()
        firsts = self._model.generate(prompts, 1, stop_tokens=[])
        prompt_seconds = watch.lap()
        longer = [prompt + first for prompt, first in zip(prompts, firsts, strict=True)]
        before = self._model.statistics().computed_tokens
        watch.lap()
        self._model.generate(longer, new_tokens, stop_tokens=[])
        new_seconds = watch.lap()
        computed = self._model.statistics().computed_tokens - before
        if computed != (expected := len(prompts) * new_tokens):
            raise RuntimeError(f"the time for {expected} new tokens would include {computed}")
        return prompt_seconds, new_seconds

    def logits(self, ids: list[int]) -> Tensor:
        return self._model.logits(ids)
