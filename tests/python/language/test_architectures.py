"""Each architecture gives the logits and the tokens of `transformers`, or is refused."""

import pytest
import torch

from opsmith import LanguageModel
from support.checkpoints import KINDS, tiny_model
from support.language_models import (
    Saved,
    assert_logits_match,
    random_ids,
    stock_answers,
    stock_logits,
)
from support.other_decoders import tiny_decoder

pytestmark = pytest.mark.usefixtures("one_thread")

ORIGINAL = 48
"""The length beyond which the scaled rotary forms change."""


def assert_tokens_match(lm, model, lengths, count=12):
    prompts = [random_ids(length, seed=length) for length in lengths]
    expected = [stock_answers(model, prompt, count)[0] for prompt in prompts]
    assert lm.generate(prompts, count, stop_tokens=[]) == expected
    assert len({token for answer in expected for token in answer}) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_greedy_tokens(saved, kind):
    lm, model = saved(kind).open(), saved(kind).oracle
    assert (lm.vocabulary_size, lm.context_length, lm.stop_tokens) == (160, 512, (2,))
    for length in (1, 2, 300):
        assert_logits_match(lm, model, random_ids(length))
    assert_tokens_match(lm, model, (1, 27, 250))


@pytest.mark.parametrize(
    ("rotary", "context"),
    [
        ({"rope_type": "linear", "factor": 3.0}, 3 * 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}, 192),
    ],
    ids=["linear", "yarn"],
)
def test_fixed_rotary_scaling_extends_the_context(tmp_path, rotary, context):
    rotary = rotary | {"rope_theta": 500.0}
    model = tiny_model(
        "llama", rope_parameters=rotary, max_position_embeddings=128, num_hidden_layers=1
    )
    lm = Saved.of(model, tmp_path).open()
    assert lm.context_length == context
    assert_logits_match(lm, model, random_ids(context))
    assert_tokens_match(lm, model, (5, 42, 150))


def test_dynamic_rotary_follows_each_sequences_length(tmp_path):
    """Cached keys keep the angles that they had when they came, as in `generate`. So beyond the
    original length, tokens differ from those of a fresh forward pass."""
    rotary = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    model = tiny_model("llama", rope_parameters=rotary, max_position_embeddings=ORIGINAL)
    made = Saved.of(model, tmp_path)
    lm = made.open()
    for length in (ORIGINAL, ORIGINAL + 1, 300):
        assert_logits_match(lm, model, random_ids(length))
    assert_tokens_match(lm, model, (5, 42, 100))
    assert_tokens_match(made.open(step_tokens=16, cache_bytes=5 * 16384), model, (30, 42, 60), 40)
    for length in (40, 70, 110):
        prompt = random_ids(length)
        assert [lm.generate(prompt, 8, stop_tokens=[])] == stock_answers(model, prompt, 8)


@pytest.mark.parametrize(("kind", "share"), [("llama", 1.0), ("phi3", 0.75)])
def test_longrope_switches_at_the_original_length(tmp_path, kind, share):
    """A sequence that crosses the length is computed again, so it equals a fresh forward pass.
    The cache of Llama's `generate` would keep keys that were turned by the short factors."""
    pairs = int(8 * share)
    rotary = {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "factor": 512 / ORIGINAL,
        "partial_rotary_factor": share,
        "original_max_position_embeddings": ORIGINAL,
        "short_factor": torch.linspace(1, 1.5, pairs).tolist(),
        "long_factor": torch.linspace(2, 9, pairs).tolist(),
    }
    own = {"original_max_position_embeddings": ORIGINAL} if kind == "phi3" else {}
    model = tiny_model(kind, rope_parameters=rotary, **own)
    lm = Saved.of(model, tmp_path).open()
    for length in (ORIGINAL, ORIGINAL + 1, 300):
        assert_logits_match(lm, model, random_ids(length))
    prompts = [random_ids(length) for length in (5, 42, ORIGINAL, ORIGINAL + 1, 100)]
    for prompt, answer in zip(prompts, lm.generate(prompts, 10, stop_tokens=[]), strict=True):
        fresh = [int(stock_logits(model, prompt + answer[:n])[-1].argmax()) for n in range(10)]
        assert answer == fresh
    assert_tokens_match(lm, model, (5,))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        ("olmo2", {}),
        ("gpt_neox", {}),
        ("phi", {}),
        ("cohere", {}),
        (
            "granite",
            {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 3.0},
        ),
        ("starcoder2", {}),
        ("opt", {}),
        ("gptj", {}),
        ("deepseek_v3", {}),
    ],
)
def test_other_decoders(tmp_path, model_type, settings):
    model = tiny_decoder(model_type, **settings)
    lm = Saved.of(model, tmp_path).open()
    assert_logits_match(lm, model, random_ids(70))
    assert_tokens_match(lm, model, (3, 14, 40), 6)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("bloom", {}, "reads the mask"),
        ("mamba", {}, "keep a state"),
        ("qwen3_next", {}, "keep a state"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "keep a state"),
        ("falcon", {"alibi": True}, "mask"),
        ("gemma", {"use_bidirectional_attention": True}, "not causal"),
        ("gpt_oss", {}, "sink"),
        ("llama4_text", {"moe_layers": []}, "mask"),
        ("bert", {}, "causal"),
        ("roberta", {"is_decoder": True}, "positions"),
    ],
)
def test_a_model_that_the_cache_cannot_serve_is_refused(tmp_path, model_type, settings, cause):
    model = tiny_decoder(model_type, **settings)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{type(model).__name__}, which opsmith .*{cause}"):
        LanguageModel.load(tmp_path)
