"""Ranks that each hold a share of a model give what one process does."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opsmith import LanguageModel
from support.checkpoints import KINDS, save_gguf, save_gptq, tiny_model
from support.language_models import EXACT, Saved, constant_bytes, random_ids
from support.language_scenarios import across_hosts
from support.ranks import error_of, on_processes, on_threads

pytestmark = pytest.mark.usefixtures("one_thread")

IDS = random_ids(45)
PROMPTS = [IDS, IDS[:3], IDS[:40]]


def assert_ranks_match(path, size, rounds_inputs=False, **options):
    """Returns the share of the model's bytes that each rank holds."""

    def results(communicator):
        lm = LanguageModel.load(path, communicator=communicator, **options)
        tokens = lm.generate(PROMPTS, 6), lm.generate(IDS, 5, beams=3)
        return lm.logits(IDS), tokens, constant_bytes(lm)

    (logits, tokens, whole), ranks = results(None), on_threads(size, results)
    assert (ranks[0][0] - logits).norm() < (0.05 if rounds_inputs else 2e-5) * logits.norm()
    assert all(torch.equal(own[0], ranks[0][0]) and own[1] == ranks[0][1] for own in ranks)
    assert ranks[0][1] == tokens or rounds_inputs
    return [own[2] / whole for own in ranks]


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture(saved, kind, size):
    """Three ranks are more than the heads of keys. Five are more than those of queries, and so
    each holds all of attention."""
    shares = assert_ranks_match(saved(kind).file, size)
    assert max(shares) < {2: 0.56, 3: 0.52, 5: 0.95}[size]


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (7, 7), (6, 1)])
def test_uneven_heads(tmp_path, heads, key_heads):
    settings = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    model = tiny_model("qwen2", width=32 * heads, num_hidden_layers=1, **settings)
    made = Saved.of(model, tmp_path)
    for size in (2, 3, 5):
        assert max(assert_ranks_match(made.file, size)) < 1 / size + 0.18


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_integer_weights_with_rounded_inputs(saved, kind, size):
    """A share may start inside a block of inputs, which then get other scales."""
    assert max(assert_ranks_match(saved(kind, "int4").file, size, rounds_inputs=True)) < 0.75


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
def test_blocks_of_256_weights(tmp_path, type_name):
    source = tmp_path / "model.gguf"
    save_gguf(tiny_model("llama", width=256, num_hidden_layers=1), source, type_name)
    LanguageModel.load(source, **EXACT).save(tmp_path / "saved")
    for size in (2, 3, 5):
        assert max(assert_ranks_match(tmp_path / "saved", size, cache="float32")) < 0.7


def test_from_a_checkpoint_with_reordered_columns(tmp_path):
    save_gptq(tiny_model("llama", width=128, num_hidden_layers=1), tmp_path, desc_act=True)
    assert max(assert_ranks_match(tmp_path, 2, **EXACT)) < 0.9


def test_ranks_agree_on_draws_and_on_refusals(saved, tmp_path):
    path = saved("llama").file

    def run(communicator):
        lm, rank = LanguageModel.load(path, communicator=communicator), communicator.rank
        errors = [
            error_of(lambda: lm.generate([5, 5 + (rank == 2)])),
            error_of(lambda: lm.generate([5], temperature=1.0, seed=rank)),
            error_of(lambda: lm.generate([5], stop="ab"[: 1 + rank])),
            error_of(lambda: lm.generate([5], temperature=rank)),
            error_of(lambda: lm.logits([5] * (1 + rank))),
            error_of(lambda: lm.save(tmp_path / "share")),
        ]
        return errors, lm.generate([IDS] * 2, 20, 1.0)

    ranks = on_threads(3, run)
    errors, drawn = ranks[0]
    assert ranks == [ranks[0]] * 3
    assert all("all ranks must give the same" in error for error in errors[:-1])
    assert "only a share" in errors[-1]
    assert drawn[0] != drawn[1]
    assert not list(tmp_path.iterdir())


def test_across_hosts(saved):
    made = saved("qwen2_moe")
    ranks = on_processes(3, across_hosts, "aab", made.file, IDS)
    for logits, greedy, drawn, refusal in ranks:
        torch.testing.assert_close(logits, made.open().logits(IDS), rtol=0, atol=2e-4)
        assert (greedy, drawn) == (made.open().generate(IDS, 8), ranks[0][2])
        assert "all ranks must give the same" in refusal


def test_the_example_under_torchrun(talker):
    script = Path(__file__).parents[3] / "examples" / "tensor_parallel_generation.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [f"--model={talker.file}", "--prompt=Hello", "--tokens=12"]
    done = subprocess.run([*launcher, script, *arguments], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode().startswith(talker.open().generate("Hello", 12) + "\n\n2 ranks: ")
