"""How far each library's predictions are from the float32 model's, and from each other's."""

import random
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

from opsmith.bench import harness
from opsmith.bench.language import files, peer, texts, timing
from opsmith.bench.language.ours import Ours
from opsmith.bench.language.timing import Engine, Job
from opsmith.bench.report import Table

_WINDOW_TOKENS, _WINDOWS = 512, 6
_CALIBRATED = ("int5", "int4")
_CHECKED_TOKENS = 64
# On the same weights, engines differ only in their rounding, which gives up to 0.01 on SmolLM2.
MOST_DIVERGENCE = 0.05


def divergence(expected: Tensor, found: Tensor) -> float:
    """The mean KL divergence, in nats, between two sets of logits."""
    pair = found.log_softmax(1), expected.log_softmax(1)
    return float(torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True))


def require_agreement(what: str, ours: Engine, others: Sequence[Engine]) -> None:
    """Refuses to time engines that disagree on the same weights."""
    ids = timing.random_ids(_CHECKED_TOKENS, ours.vocabulary_size, random.Random(1))
    expected = ours.logits(ids)
    for other in others:
        found = divergence(expected, other.logits(ids))
        harness.progress(f"  KL divergence of {what}: {found:.2g}")
        if not found <= MOST_DIVERGENCE:
            raise RuntimeError(
                f"{what} has a KL divergence of {found:.2g} from opsmith, which is more than "
                f"{MOST_DIVERGENCE}, so their times cannot be compared"
            )


def reference_logits(checkpoint: Path) -> list[tuple[list[int], Tensor]]:
    """Each window of the text, with its logits in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer(texts.for_measuring(), add_special_tokens=False, verbose=False).input_ids
    windows = torch.tensor(ids[: _WINDOWS * _WINDOW_TOKENS]).view(_WINDOWS, _WINDOW_TOKENS)
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return [(window.tolist(), stock(window[None]).logits[0]) for window in windows]


def mean_divergence(reference: list[tuple[list[int], Tensor]], engine: Engine) -> float:
    return statistics.mean(divergence(logits, engine.logits(ids)) for ids, logits in reference)


def table(model: files.Model, settings: harness.Settings) -> Table:
    reference = reference_logits(model.checkpoint)
    result = Table(
        f"{model.name}: mean KL divergence from float32 transformers, "
        f"in {_WINDOWS} windows of {_WINDOW_TOKENS} tokens",
        name="language accuracy",
    )

    def add(library: str, weights: str, path: Path, engine: Engine) -> None:
        mean = mean_divergence(reference, engine)
        harness.progress(f"  {library}, {weights}: {mean:.3g}")
        result.rows.append(
            {"library": library, "weights": weights, "file MB": files.megabytes(path), "KL": mean}
        )

    for form, kind in model.rivals.items():
        with peer.opened(
            path := model.gguf(kind), Job(_WINDOW_TOKENS, 0), settings.threads
        ) as peers:
            add("llama.cpp", kind, path, peers[0])
        add("opsmith", kind, path, Ours(model.saved(kind)))
        add("opsmith", form, path := model.saved(form), Ours(path))
        if form in _CALIBRATED:
            path = model.saved(form, calibrated=True)
            add("opsmith", f"{form}, calibrated", path, Ours(path))
    return result
