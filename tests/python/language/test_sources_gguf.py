"""Reading GGUF files."""

import random
import re
import struct

import gguf
import numpy as np
import pytest
import torch

from opsmith._language.sources import open_checkpoint
from opsmith._language.weights import Coding
from support.checkpoints import GGUF_TYPES, KINDS, save_gguf, tiny_model
from support.damaged_gguf import open_damaged
from support.decoded_weights import assert_same_logits, decoded


@pytest.fixture
def path(tmp_path):
    """A name with no suffix, since a file is known by its first bytes."""
    return tmp_path / "model"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("type_name", ["F32", "Q4_1"])
def test_each_architecture_gives_the_original_logits(path, kind, type_name):
    model = tiny_model(kind)
    oracle = save_gguf(model, path, type_name)
    checkpoint = open_checkpoint(path)
    assert type(checkpoint.model) is type(model)
    assert checkpoint.stop_tokens == [2]
    assert checkpoint.tokenizer() is None
    assert_same_logits(checkpoint, model if type_name == "F32" else oracle)


def _longrope(original):
    factors = {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [*range(2, 8)]}
    rotary = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
    return {"rope_parameters": rotary | factors, "original_max_position_embeddings": original}


def _scaled(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **more}}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", _scaled("linear")),
        ("qwen2", _scaled("yarn", original_max_position_embeddings=128)),
        ("mixtral", {"sliding_window": 8}),
        ("phi3", _longrope(32)),
        ("phi3", _longrope(64) | {"sliding_window": 8}),
        ("gemma3", {"num_hidden_layers": 7, "layer_types": None, "final_logit_softcapping": 2.0}),
    ],
)
def test_settings_that_change_the_logits_are_read(path, kind, settings):
    oracle = save_gguf(tiny_model(kind, **settings), path)
    assert_same_logits(open_checkpoint(path), oracle)


@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_each_type_decodes_to_what_the_gguf_package_gives(path, type_name):
    # The embedding is long enough to be read in two chunks, and a row of `down_proj` has two
    # stretches with their own factors.
    model = tiny_model("llama", width=256, num_hidden_layers=1, vocab_size=1100)
    expected = save_gguf(model, path, type_name).state_dict()
    weights = open_checkpoint(path).weights
    assert isinstance(weights["lm_head.weight"].held_as, Coding) == type_name.startswith("Q")
    for name, weight in weights.items():
        assert torch.equal(decoded(weight), expected[name]), name


def test_a_file_with_no_output_layer_is_tied(path):
    save_gguf(tiny_model("qwen2"), path, "Q8_0")
    checkpoint = open_checkpoint(path)
    assert checkpoint.weights["lm_head.weight"] is checkpoint.weights["model.embed_tokens.weight"]
    assert checkpoint.model.lm_head.weight is checkpoint.model.model.embed_tokens.weight


def test_a_split_file_is_opened_by_its_first_part(tmp_path):
    oracle = save_gguf(tiny_model("llama"), tmp_path / "m.gguf", "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_logits(open_checkpoint(first), oracle)
    with pytest.raises(ValueError, match="one of 3 parts; give the first"):
        open_checkpoint(second)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        open_checkpoint(first)


def _add_vocabulary(rule):
    def edit(writer):
        special = ["<pad>", "<s>", "</s>", "<|im_end|>"]
        plain = ["a", "b", "1", "2", "Ġ", "ab", "12", "ba", "<eos>"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_list(special + plain)
        writer.add_token_types([3] * len(special) + [1] * len(plain))
        writer.add_token_merges(["a b", "1 2"])
        writer.add_bos_token_id(1)
        writer.add_eot_token_id(0)
        writer.add_chat_template("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")

    return edit


@pytest.mark.parametrize(
    ("rule", "tokens"),
    [
        ("gpt-2", ["b", "a", "12", "ab"]),
        ("smollm", ["b", "a", "1", "2", "ab"]),
        ("llama-bpe", ["<s>", "ba", "12", "ab"]),
    ],
)
def test_the_tokenizer_and_the_stop_tokens_come_from_the_file(path, rule, tokens):
    save_gguf(tiny_model("llama"), path, edit=_add_vocabulary(rule))
    checkpoint = open_checkpoint(path)
    assert checkpoint.stop_tokens == [2, 0, 3]
    tokenizer = checkpoint.tokenizer()
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("ba12ab")) == tokens
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], return_dict=False)
    assert chat == [9, 3]


def test_an_unknown_rule_for_splitting_text_gives_a_warning_and_no_tokenizer(path):
    save_gguf(tiny_model("llama"), path, edit=_add_vocabulary("novel"))
    with pytest.warns(UserWarning, match="pre-tokenizer 'novel' is unknown"):
        assert open_checkpoint(path).tokenizer() is None


def _retype(writer):
    writer.tensors[0]["blk.1.ffn_up.weight"].dtype = gguf.GGMLQuantizationType.IQ4_NL


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_retype, "blk.1.ffn_up.weight has the type IQ4_NL"),
        (lambda w: w.add_string("general.architecture", "mamba"), "architecture is 'mamba'"),
        (lambda w: w.add_type("adapter"), "general.type is 'adapter'"),
        (lambda w: w.add_causal_attention(False), "not a causal language model"),
        (lambda w: w.add_block_count(2**30), "blk.1073741823.attn_norm.weight is missing"),
        (lambda w: w.add_head_count(0), "llama.attention.head_count must be a positive integer"),
        (lambda w: w.add_key_length(2**31), "key_length must be a positive integer up to 524288"),
        (lambda w: w.add_rope_freq_base(np.nan), "freq_base must be finite and not negative"),
        (
            lambda w: w.add_string("split.count", "2"),
            "split.count must be an integer, and is a string",
        ),
        (lambda w: w.add_rope_dimension_count(8), "rotating 8 of a head's 16 values"),
        (lambda w: w.tensors[0].pop("blk.0.attn_v.weight"), "blk.0.attn_v.weight is missing"),
        (
            lambda w: w.add_feed_forward_length(96),
            "blk.0.ffn_gate.weight must have shape [96, 64], got [128, 64]",
        ),
        (
            lambda w: w.add_tensor("output.bias", np.zeros(160, np.float32)),
            "output.bias has no place",
        ),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(path, edit, message):
    save_gguf(tiny_model("llama"), path, "Q4_0", edit=edit)
    with pytest.raises(ValueError, match=re.escape(message)):
        open_checkpoint(path)


def test_a_truncated_file_is_refused_when_it_is_opened_or_read(path):
    save_gguf(tiny_model("llama"), path, "Q8_0", edit=_add_vocabulary("gpt-2"))
    whole, checkpoint = path.read_bytes(), open_checkpoint(path)
    for length in (*range(4, 2400, 61), len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            open_checkpoint(path)
    with pytest.raises(ValueError, match=r"truncated within output\.weight"):
        checkpoint.weights["lm_head.weight"].read()


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (0, b"GGML", "not a GGUF file"),
        (4, struct.pack("<I", 1), "has version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, b"\xff" * 8, "damaged"),
        (16, b"\xff" * 8, "damaged"),
        (24, b"\xff" * 8, "damaged"),
        (24, bytes(1000), "damaged"),
    ],
    ids=["magic", "version", "order", "tensors", "keys", "length", "zeros"],
)
def test_a_damaged_header_is_refused(path, position, replacement, message):
    save_gguf(tiny_model("llama"), path)
    with path.open("r+b") as file:
        file.seek(position)
        file.write(replacement)
    with pytest.raises(ValueError, match=message):
        open_checkpoint(path)


def test_a_file_that_is_damaged_at_random_opens_or_is_refused(path):
    assert open_damaged(b"", path)
    opened = [open_damaged(random.Random(seed).randbytes(20), path) for seed in range(100)]
    assert 20 < sum(opened) < 80
