"""Tokens a second, beside llama.cpp with its fastest settings for each figure."""

from collections.abc import Sequence

from opsmith.bench import harness
from opsmith.bench.language import accuracy, files, peer, timing
from opsmith.bench.language.ours import Ours
from opsmith.bench.language.timing import PROMPT_TOKENS, Job, Rates
from opsmith.bench.report import Row, Table

_LONG_CONTEXT, _REQUESTS = 2048, 8


def _race(
    model: files.Model, kind: str, forms: Sequence[str], job: Job, rounds: int, threads: int
) -> tuple[list[Rates], Rates]:
    """Returns our rates in each form, the first of which is `kind`, and llama.cpp's best."""
    harness.progress(f"language: {model.name}, {kind}")
    ours = [Ours(model.saved(form)) for form in forms]
    with peer.opened(model.gguf(kind), job, threads) as contexts:
        accuracy.require_agreement(f"llama.cpp on {kind}", ours[0], contexts)
        rates = timing.median_rates([*ours, *contexts], job, rounds)
    names = [f"opsmith, {form}" for form in forms] + [f"llama.cpp, {c.settings}" for c in contexts]
    for name, each in zip(names, rates, strict=True):
        harness.progress(f"  {name}: {each.prompt:.0f} prompt tokens/s, {each.new:.1f} new")
    theirs = rates[len(ours) :]
    return rates[: len(ours)], Rates(max(r.prompt for r in theirs), max(r.new for r in theirs))


def _columns(what: str, ours: float, theirs: float) -> Row:
    return {f"{what}: opsmith": ours, f"{what}: llama.cpp": theirs, f"{what}: x": ours / theirs}


def one_request(model: files.Model, settings: harness.Settings) -> Table:
    job, rounds = Job(PROMPT_TOKENS, model.new_tokens), timing.rounds_of(7, settings)
    table = Table(
        f"{model.name}: tokens/s for a prompt of {job.prompt_tokens} and {job.new_tokens} new ones",
        name=f"{model.name} speed",
        charted={
            "prompt: x": f"{model.name} prompts / llama.cpp",
            "new: x": f"{model.name} new tokens / llama.cpp",
        },
    )
    for kind in files.GGUF_KINDS:
        forms = [kind, *(form for form, rival in model.rivals.items() if rival == kind)]
        ours, theirs = _race(model, kind, forms, job, rounds, settings.threads)
        for form, rates in zip(forms, ours, strict=True):
            row: Row = {
                "opsmith": form,
                "llama.cpp": kind,
                "opsmith MB": files.megabytes(model.saved(form)),
                "llama.cpp MB": files.megabytes(model.gguf(kind)),
            }
            row |= _columns("prompt", rates.prompt, theirs.prompt)
            table.rows.append(row | _columns("new", rates.new, theirs.new))
    return table


def _new_tokens(model: files.Model, case: str, job: Job, rounds: int, threads: int) -> Table:
    table = Table(
        f"{model.name}: new tokens/s {case}",
        name=f"{model.name} {case}",
        charted={"new: x": f"{model.name} {case} / llama.cpp"},
    )
    for kind in files.GGUF_KINDS:
        (ours,), theirs = _race(model, kind, [kind], job, rounds, threads)
        table.rows.append({"weights": kind, **_columns("new", ours.new, theirs.new)})
    return table


def long_context(model: files.Model, settings: harness.Settings) -> Table:
    job, rounds = Job(_LONG_CONTEXT, model.new_tokens), timing.rounds_of(3, settings)
    return _new_tokens(model, f"at a context of {_LONG_CONTEXT}", job, rounds, settings.threads)


def many_requests(model: files.Model, settings: harness.Settings) -> Table:
    job, rounds = Job(PROMPT_TOKENS, model.new_tokens, _REQUESTS), timing.rounds_of(5, settings)
    return _new_tokens(model, f"for {_REQUESTS} requests together", job, rounds, settings.threads)
