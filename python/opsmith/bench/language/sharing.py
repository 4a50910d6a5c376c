"""Two ranks of one thread that each hold a share of a model, beside one process of two threads."""

from pathlib import Path

from torch import Tensor, distributed

import opsmith
from opsmith.bench import harness, ranks
from opsmith.bench.language import accuracy, files, timing
from opsmith.bench.language.ours import Ours
from opsmith.bench.language.timing import Job, Rates
from opsmith.bench.report import Row, Table


class _Alone:
    """Rank 0 runs the whole model on two threads, while the other rank waits for its times."""

    def __init__(self, path: Path) -> None:
        with harness.threads(2):
            self._whole = Ours(path)
        self.vocabulary_size = self._whole.vocabulary_size

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        times = [(0.0, 0.0)]
        if distributed.get_rank() == 0:
            with harness.threads(2), harness.others_asleep():
                times = [self._whole.seconds(prompts, new_tokens)]
        distributed.broadcast_object_list(times, 0)
        return times[0]

    def logits(self, ids: list[int]) -> Tensor:
        return self._whole.logits(ids)


def _on_each_rank(path: Path, job: Job, rounds: int) -> list[Rates]:
    shared, alone = Ours(path, opsmith.Communicator()), _Alone(path)
    accuracy.require_agreement("a pair of ranks", alone, [shared])
    return timing.median_rates([shared, alone], job, rounds)


def table(model: files.Model, settings: harness.Settings) -> Table:
    job, rounds = Job(timing.PROMPT_TOKENS, model.new_tokens), timing.rounds_of(7, settings)
    result = Table(
        f"{model.name}: tokens/s on two ranks of one thread, and one process of two",
        name="language ranks",
    )
    for form in model.rivals:
        rates = ranks.on_two_ranks(1, _on_each_rank, model.saved(form), job, rounds)
        row: Row = {"weights": form}
        for what, shared, alone in zip(Rates._fields, *rates, strict=True):
            row |= {f"{what}: ranks": shared, f"{what}: alone": alone, f"{what}: x": shared / alone}
        result.rows.append(row)
    return result
