import functools

import pytest
import torch

from support.checkpoints import tiny_model
from support.language_models import Saved, byte_tokenizer


@pytest.fixture(scope="module")
def one_thread():
    """On a busy machine, a tiny model's threads mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Tracing takes seconds and opening a file does not, so each model is traced once."""

    @functools.cache
    def make(kind, weights=None):
        return Saved.of(tiny_model(kind), tmp_path_factory.mktemp(kind), weights)

    return make


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A model with a tokenizer and a chat template."""
    model = tiny_model("llama", vocab_size=259, num_hidden_layers=1)
    return Saved.of(model, tmp_path_factory.mktemp("talker"), tokenizer=byte_tokenizer())
