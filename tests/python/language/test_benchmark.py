"""`opsmith bench language`, on a tiny random model."""

import json

import pytest
import torch

pytest.importorskip("llama_cpp")

import llama_cpp
import tokenizers
import transformers

from opsmith.bench import harness
from opsmith.bench.language import accuracy, files, peer, random_llama, speed, texts
from opsmith.bench.language.ours import Ours
from opsmith.bench.language.timing import Job
from opsmith.cli import main

SHAPE = {
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 256,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        peer.start()
        model = files.Model("tiny", SHAPE, 4, {"int4": "Q4_K_M"})
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator([texts.for_measuring()], 320, show_progress=False)
        tokenizer = tokenizers.Tokenizer.from_str(trained.to_str())
        transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(model.checkpoint)
        yield model


def test_every_table_has_its_figures(tiny, monkeypatch, capsys):
    monkeypatch.setattr(files, "SMOLLM2", tiny)
    monkeypatch.setattr(files, "LLAMA_1B", tiny)
    monkeypatch.setattr(files, "GGUF_KINDS", ("Q4_K_M",))
    monkeypatch.setattr(speed, "_LONG_CONTEXT", 300)
    threads = str(torch.get_num_threads())
    assert main(["bench", "language", "--seconds", "0", "--json", "--threads", threads]) == 0
    _, *tables = json.loads(capsys.readouterr().out)["tables"]
    assert [len(table["rows"]) for table in tables] == [2, 2, 1, 1, 4, 1, 2, 5]
    cells = [cell for table in tables[:-1] for row in table["rows"] for cell in row.values()]
    assert all(isinstance(cell, str) or cell > 0 for cell in cells)
    assert all(row["KL"] < 0.1 for row in tables[4]["rows"] + tables[-1]["rows"])


def test_the_peer_continues_each_of_several_prompts(tiny):
    prompts = torch.randint(320, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
    with peer.opened(tiny.gguf("Q4_K_M"), Job(20, 4, 3), 1) as contexts:
        for context in contexts:
            answers = zip(*context.steps(prompts, 4), strict=True)
            for prompt, answer in zip(prompts, answers, strict=True):
                logits = context.logits([*prompt, *answer])[19:-1]
                assert (logits.amax(1) - logits[range(4), answer]).max() < 0.1


def test_engines_that_disagree_are_refused(tiny):
    class Shifted(Ours):
        def logits(self, ids):
            return super().logits(ids).roll(1, 0)

    path = tiny.saved("int4")
    with pytest.raises(RuntimeError, match="cannot be compared"):
        accuracy.require_agreement("it", Ours(path), [Shifted(path)])


def test_a_peer_without_vector_instructions_is_refused(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: b"CPU : SSE3 = 1 | ")
    with pytest.raises(RuntimeError, match="without AVX2"):
        peer.start()


def test_a_missing_peer_comes_with_the_way_to_get_it(monkeypatch, capsys):
    monkeypatch.setattr(harness, "has_package", lambda name: name != "llama_cpp")
    assert main(["bench", "language"]) == 1
    assert "pip install --no-binary llama-cpp-python" in capsys.readouterr().err


def test_files_are_made_again_only_when_their_inputs_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    written = []
    monkeypatch.setattr(random_llama, "write", lambda _, path: written.append(path.mkdir()))
    for layers, count in ((1, 1), (1, 1), (2, 2)):
        assert files.Model("m", SHAPE | {"num_hidden_layers": layers}, 1, {}).checkpoint.is_dir()
        assert len(written) == count
