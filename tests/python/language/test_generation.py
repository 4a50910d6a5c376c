"""However requests are batched, chunked, shared or interrupted, each gets its own tokens."""

import concurrent.futures
import copy
import gc
import os
import signal
import threading

import numpy as np
import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

from opsmith import LanguageModel
from support.checkpoints import tiny_model
from support.cpp_examples import run_example
from support.language_models import Saved, error_of_logits, random_ids, stock_answers, stock_logits
from support.other_decoders import tiny_decoder

pytestmark = pytest.mark.usefixtures("one_thread")

PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 31, 32, 33, 64, 100, 270)]
PROMPT = PROMPTS[1]
BLOCK_BYTES = 2 * 2 * 32 * 32 * 4
"""Two layers' keys and values, of 32 floats for each of 32 tokens."""


@pytest.fixture
def llama(saved):
    return saved("llama")


@pytest.fixture
def lm(llama):
    return llama.open()


@pytest.fixture(scope="module")
def expected(saved):
    return [stock_answers(saved("llama").oracle, prompt, 40)[0] for prompt in PROMPTS]


def assert_idle(lm):
    before = lm.statistics().computed_tokens
    lm.generate([5], 3, stop_tokens=[])
    assert lm.statistics().computed_tokens == before + 3


@pytest.mark.parametrize("step_tokens", [1, 5, 32, 256, 4096])
def test_a_batch_gives_each_prompts_own_tokens(llama, expected, step_tokens):
    assert llama.open(step_tokens=step_tokens).generate(PROMPTS, 40, stop_tokens=[]) == expected


def test_cpp_runs_the_saved_file(llama, lm):
    printed = run_example(
        "generate_tokens", llama.file, "9", *(" ".join(map(str, p)) for p in PROMPTS)
    )
    answers = [stock_answers(llama.oracle, prompt, 9, lm.stop_tokens)[0] for prompt in PROMPTS]
    assert [list(map(int, line.split())) for line in printed.splitlines()] == answers


def test_a_prefix_is_reused_in_whole_blocks(llama, lm):
    first, second = PROMPTS[6], PROMPTS[6][:70] + PROMPT
    lm.generate(first, 1)
    assert lm.statistics()[1:] == (100, 0, 0)
    assert [lm.generate(second, 5, stop_tokens=[])] == stock_answers(llama.oracle, second, 5)
    assert lm.statistics()[1:] == (100 + 13 + 4, 64, 0)
    lm.generate(first[32:], 1)
    assert lm.statistics().reused_tokens == 64


def test_prompts_share_a_prefix_within_one_step(llama, lm):
    prompts = [PROMPTS[5] + [n] for n in range(3)] + [PROMPTS[5]]
    answers = lm.generate(prompts, 5, stop_tokens=[])
    assert answers == [stock_answers(llama.oracle, prompt, 5)[0] for prompt in prompts]
    assert lm.statistics().reused_tokens == 64 + 64 + 32


def test_samples_share_their_prompt_and_not_their_tokens(llama, lm):
    answers = lm.generate(PROMPTS[4], 40, 1.0, top_k=2, samples=4, seed=1, stop_tokens=[])
    assert lm.statistics().computed_tokens == 33 + 4 * 39
    assert len({tuple(answer) for answer in answers}) == 4
    for answer in answers:
        allowed = stock_logits(llama.oracle, PROMPTS[4] + answer)[32:-1].topk(2).indices
        assert (allowed == torch.tensor(answer)[:, None]).any(1).all()


@pytest.mark.parametrize("stop_tokens", [[], [2], list(range(10, 30))], ids=len)
@pytest.mark.parametrize(
    "options",
    [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0}, {"repetition_penalty": 1.5}],
    ids=str,
)
def test_beams(llama, stop_tokens, options):
    prompts, stock = PROMPTS[1:3], {"num_beams": 4, "num_return_sequences": 3}
    best = [stock_answers(llama.oracle, p, 14, stop_tokens, **stock, **options) for p in prompts]
    for lm in (llama.open(), llama.open(cache_bytes=2 * BLOCK_BYTES, step_tokens=3)):
        assert (
            lm.generate(prompts, 14, beams=4, samples=3, stop_tokens=stop_tokens, **options) == best
        )


def test_a_full_cache_makes_requests_wait_and_give_way(llama, expected):
    lm = llama.open(cache_bytes=5 * BLOCK_BYTES)
    assert lm.generate(PROMPTS[:7], 40, stop_tokens=[]) == expected[:7]
    assert lm.statistics().cache_tokens == 160
    assert lm.statistics().preemptions > 0
    drawn = {"temperature": 1.0, "samples": 5, "seed": 3}
    assert lm.generate(PROMPTS[:4], 40, **drawn) == llama.open().generate(PROMPTS[:4], 40, **drawn)


def test_what_can_never_fit_is_refused(llama):
    lm = llama.open(cache_bytes=2 * BLOCK_BYTES)
    with pytest.raises(RuntimeError, match="can never fit the cache of 64"):
        lm.generate([PROMPT, PROMPTS[5]], 2)
    assert_idle(lm)
    assert len(lm.generate(PROMPT, None, stop_tokens=[])) == 65 - 7
    assert len(llama.open().generate(random_ids(500), None, stop_tokens=[])) == 13
    with pytest.raises(RuntimeError, match="cache_bytes is 100"):
        llama.open(cache_bytes=100)


def test_smaller_cache_types_hold_more_and_round_more(llama):
    lms = [llama.open(cache=c, cache_bytes=1 << 20) for c in ("float32", "float16", "int8")]
    errors = [error_of_logits(lm, llama.oracle, PROMPTS[7]) for lm in lms]
    assert errors[0] < 2e-5 < errors[1] < 2e-3 < errors[2] < 0.04
    tokens = [lm.statistics().cache_tokens for lm in lms]
    assert tokens[:2] == [2048, 4096]
    assert tokens[2] > 6000
    for lm in lms:
        answer = lm.generate(PROMPTS[7], 20, stop_tokens=[])
        assert lm.logits(PROMPTS[7] + answer)[269:-1].argmax(1).tolist() == answer


@pytest.mark.parametrize(
    ("kind", "weights", "cache"),
    [("llama", "int8", "int8"), ("llama", "int4", None), ("mixtral", "int4", None)],
)
def test_integer_weights_give_the_same_bits_however_they_are_run(saved, kind, weights, cache):
    made, before = saved(kind, weights), torch.get_num_threads()
    options = {"temperature": 1.0, "seed": 5, "stop_tokens": []}
    alone = [made.open(cache=cache).generate(prompt, 30, **options) for prompt in PROMPTS]
    logits = made.open(cache=cache).logits(PROMPTS[7])
    try:
        for threads, step_tokens in ((1, 256), (2, 7), (3, 100)):
            torch.set_num_threads(threads)
            lm = made.open(cache=cache, step_tokens=step_tokens)
            assert lm.generate(PROMPTS, 30, **options) == alone
            for length in (1, 2, 33, 257, 270):
                assert torch.equal(lm.logits(PROMPTS[7][:length]), logits[:length])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.5},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"repetition_penalty": 3.0, "top_k": 30},
        {"repetition_penalty": 0.7, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_processors_of_transformers(llama, lm, options):
    prompt, count = PROMPTS[6], 4096
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = stock_logits(llama.oracle, prompt)[-1:]
    for name in filter(options.__contains__, processors):
        scores = processors[name](options[name])(torch.tensor([prompt]), scores)
    means = count * scores[0].softmax(0)
    drawn = lm.generate(prompt, 1, **{"temperature": 1.0} | options, samples=count, seed=0)
    counts = torch.tensor(drawn).flatten().bincount(minlength=160)
    assert ((counts - means).abs() <= 4 * means.sqrt() + 2).all()
    if options.keys() != {"temperature"}:
        assert torch.equal(counts > 0, means > 0)


def test_a_greedy_repetition_penalty(llama, lm, expected):
    answer = lm.generate(PROMPT, 40, repetition_penalty=1.8, stop_tokens=[])
    assert [answer] == stock_answers(llama.oracle, PROMPT, 40, repetition_penalty=1.8)
    assert answer != expected[1]


def test_seeds(lm):
    def draw(prompts, **options):
        return lm.generate(prompts, 12, 1.0, stop_tokens=[], **options)

    seeds = [0, 1, -1, 2**63, 2**32]
    answers = draw([PROMPT] * 5, seed=seeds)
    assert answers == [draw(PROMPT, seed=seed) for seed in seeds]
    assert len({tuple(answer) for answer in answers}) == 5
    assert draw([PROMPT] * 2, seed=torch.tensor(1)) == [answers[1]] * 2
    torch.manual_seed(7)
    first, second = draw([PROMPT] * 2)
    torch.manual_seed(7)
    assert draw(PROMPT) == first != second


def test_stop_tokens(lm, expected):
    answer = expected[1]
    assert lm.generate(PROMPT, 40, stop_tokens=[answer[9]]) == answer[: answer.index(answer[9]) + 1]
    drawn = lm.generate(PROMPT, 400, 100.0, samples=8, seed=0)
    assert all(2 not in each[:-1] and (each[-1] == 2 or len(each) == 400) for each in drawn)
    assert any(len(each) < 400 for each in drawn)
    lm.stop_tokens = (answer[5],)
    assert lm.generate(PROMPT, 40) == answer[: answer.index(answer[5]) + 1]


def test_streams_interleave_with_each_other_and_with_calls(lm, expected):
    streams = [lm.stream(prompt, 40, stop_tokens=[]) for prompt in PROMPTS[:2]]
    starts = [[next(stream)] for stream in streams]
    assert lm.generate(PROMPTS[2], 10, stop_tokens=[]) == expected[2][:10]
    assert [start + list(s) for start, s in zip(starts, streams, strict=True)] == expected[:2]
    assert list(lm.stream(PROMPT, 9, 1.0, seed=4)) == lm.generate(PROMPT, 9, 1.0, seed=4)


def test_a_stream_gives_waiting_tokens_without_a_step(lm):
    stream = lm.stream(PROMPT, 100, stop_tokens=[])
    next(stream)
    lm.generate([5], 10, stop_tokens=[])
    before = lm.statistics()
    for _ in range(10):
        next(stream)
    assert lm.statistics() == before


def test_an_abandoned_stream_leaves_the_batch(lm):
    stream, unstarted = (lm.stream(PROMPT, 400, stop_tokens=[]) for _ in range(2))
    next(stream)
    del stream
    assert_idle(lm)
    assert len(list(unstarted)) == 400


def test_a_stream_may_be_collected_while_something_is_traced(lm):
    stream = lm.stream(PROMPT, 400, stop_tokens=[])
    next(stream)
    with FakeTensorMode():
        stream.close()
    assert_idle(lm)


def test_threads_join_a_running_batch(lm, expected):
    running = lm.stream(PROMPTS[0], 40, stop_tokens=[])
    first = next(running)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda p: lm.generate(p, 40, stop_tokens=[]), PROMPTS * 2))
    assert answers == expected * 2
    before = lm.statistics()
    assert [first, *running] == expected[0]
    assert lm.statistics() == before


@pytest.mark.parametrize("delay", [0.02, 0.05, 0.11])
def test_ctrl_c_ends_a_call_and_spares_the_model(lm, expected, delay):
    def generate_for_seconds():
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        lm.generate(PROMPT, 500, samples=512, stop_tokens=[])

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python drops an interrupt that comes inside a finalizer, and earlier traces leave many.
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            generate_for_seconds()
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, before)
    assert lm.statistics().computed_tokens < 512 * 499
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert other.submit(lm.generate, PROMPT, 40, stop_tokens=[]).result(20) == expected[1]
    assert_idle(lm)


def test_a_nan_fails_only_the_requests_that_meet_it(tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    model.model.embed_tokens.weight.data[0, 3] = torch.nan
    model.save_pretrained(tmp_path)
    lm = LanguageModel.load(tmp_path, cache_bytes=2 * BLOCK_BYTES)
    stream = lm.stream(PROMPT, 8, stop_tokens=[])
    first = next(stream)
    for options in ({}, {"temperature": 1.0, "top_p": 0.5}, {"beams": 2}):
        with pytest.raises(RuntimeError, match="NaN"):
            lm.generate([0] * 30, 4, **options)
    assert [[first, *stream]] == stock_answers(model, PROMPT, 8)
    assert lm.generate([PROMPT] * 4, 8, stop_tokens=[]) == stock_answers(model, PROMPT, 8) * 4
    for calibration in (None, [[0, 5]]):
        with pytest.raises(ValueError, match=r"embed_tokens\.weight cannot be quantized"):
            LanguageModel.load(tmp_path, "int8", calibration=calibration)


def test_logits_that_are_all_negative(tmp_path):
    """An odd vocabulary ends in part of a vector, whose other lanes must not count as zeros."""
    model = tiny_decoder("phi", vocab_size=257)
    model.lm_head.bias.data -= 100
    lm = Saved.of(model, tmp_path).open()
    for options in ({}, {"repetition_penalty": 1.01}):
        answer = lm.generate(PROMPT, 8, stop_tokens=[], **options)
        assert [answer] == stock_answers(model, PROMPT, 8, **options)
    assert lm.generate(PROMPT, 8, 1e-6, stop_tokens=[]) == stock_answers(model, PROMPT, 8)[0]


@pytest.mark.parametrize(("large", "small"), [("k_proj", "q_proj"), ("v_proj", "o_proj")])
def test_what_a_float16_cache_cannot_hold_is_reported(tmp_path, large, small):
    model = tiny_model("llama", num_hidden_layers=1)
    getattr(model.model.layers[0].self_attn, large).weight.data *= 2**20
    getattr(model.model.layers[0].self_attn, small).weight.data /= 2**20
    made = Saved.of(model, tmp_path)
    assert [made.open().generate(PROMPT, 4, stop_tokens=[])] == stock_answers(model, PROMPT, 4)
    with pytest.raises(RuntimeError, match="too large for a float16 cache"):
        made.open(cache="float16").generate(PROMPT, 4)


def test_autocast_does_not_change_a_model(llama, lm):
    with torch.autocast("cpu"):
        logits = LanguageModel.load(llama.folder).logits(PROMPT)
    assert torch.equal(logits, lm.logits(PROMPT))


def test_saving_replaces_a_saved_model_but_no_checkpoint(llama, lm, tmp_path):
    weights = (llama.folder / "model.safetensors").read_bytes()
    for contents in (weights, b"GGUF\3\0\0\0"):
        (tmp_path / "theirs").write_bytes(contents)
        with pytest.raises(FileExistsError, match="did not save"):
            lm.save(tmp_path / "theirs")
        assert (tmp_path / "theirs").read_bytes() == contents
    (tmp_path / "ours").write_bytes(llama.file.read_bytes()[:-9])
    lm.save(tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == llama.file.read_bytes()


def test_the_forms_of_a_prompt(lm):
    answer, tensor = lm.generate(PROMPT, 4), torch.tensor(PROMPT)
    forms = [
        tuple(PROMPT),
        tensor,
        tensor.int(),
        tensor.numpy(),
        list(tensor),
        list(tensor.numpy()),
    ]
    assert [lm.generate(form, np.int64(4)) for form in forms] == [answer] * 6
    for batch in (forms, tuple(forms), tensor.expand(6, -1), np.array([PROMPT] * 6)):
        assert lm.generate(batch, 4) == [answer] * 6
    assert lm.generate(PROMPT, 4, samples=np.int64(1)) == [answer]
    assert lm.generate([], 4) == lm.generate(PROMPT, 0) == list(lm.stream(PROMPT, 0)) == []
    assert lm.logits([]).shape == (0, 160)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [[]]}, "prompt has no tokens"),
        ({"prompts": [5, 160]}, "token 1 of the prompt is 160"),
        ({"prompts": [-1]}, "token 0 of the prompt is -1"),
        ({"prompts": [2**70]}, "token ids"),
        *(
            ({"prompts": bad}, "a prompt is a string")
            for bad in (None, 5, [1.5], b"text", {5, 6}, {5: 6}, torch.ones(3), torch.ones(3) > 0)
        ),
        ({"prompts": "text"}, "no tokenizer"),
        ({"max_new_tokens": -1}, "max_new_tokens must"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must"),
        ({"max_new_tokens": 2**70}, "max_new_tokens must"),
        ({"max_new_tokens": 507}, "context of 512"),
        ({"temperature": -1}, "temperature must"),
        ({"temperature": torch.nan}, "temperature must"),
        ({"temperature": "hot"}, "temperature must"),
        ({"top_k": -1}, "top_k must"),
        ({"top_k": 0.5}, "top_k must"),
        ({"top_p": 1.5}, "top_p must"),
        ({"top_p": None}, "top_p must"),
        ({"min_p": -0.1}, "min_p must"),
        ({"repetition_penalty": 0}, "repetition_penalty must"),
        ({"seed": [1, 2]}, "1 prompts and 2 seeds"),
        ({"seed": 1.5}, "seed must"),
        ({"stop": ""}, "stop takes"),
        ({"stop": 5}, "stop takes"),
        ({"stop": "text"}, "no tokenizer"),
        ({"stop_tokens": [160]}, "stop_tokens is 160"),
        ({"stop_tokens": 2}, "stop_tokens must"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens must"),
        ({"samples": 0}, "samples must"),
        ({"beams": 0}, "beams must"),
        ({"beams": 2.0}, "beams must"),
        ({"beams": 2, "samples": 3}, "beams must be at least samples"),
        ({"beams": 2, "temperature": 1}, "temperature must be 0"),
        ({"beams": 2, "length_penalty": torch.inf}, "length_penalty"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_harms_no_other_request(lm, expected, options, message):
    stream = lm.stream(PROMPT, 5, stop_tokens=[])
    first = next(stream)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        lm.generate(**{"prompts": PROMPT} | options)
    assert [first, *stream] == expected[1][:5]


def test_other_misuses(lm, tmp_path):
    with pytest.raises(RuntimeError, match="context is 512"):
        lm.logits([5] * 513)
    with pytest.raises(RuntimeError, match="vocabulary has 160"):
        lm.logits([160])
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(lm)
    with pytest.raises((OSError, RuntimeError), match="absent"):
        lm.save(tmp_path / "absent" / "model")
