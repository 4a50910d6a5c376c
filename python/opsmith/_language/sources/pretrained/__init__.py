"""Opens checkpoints in the layout of `save_pretrained`, from a folder or the Hugging Face Hub."""

import os

from opsmith._language.sources.checkpoint import Checkpoint
from opsmith._language.sources.pretrained.config import read_config, stop_tokens_of
from opsmith._language.sources.pretrained.files import stored_tensors
from opsmith._language.sources.pretrained.matching import match_weights
from opsmith._language.sources.pretrained.quantization import reader_for
from opsmith._language.sources.pretrained.repository import Repository
from opsmith._language.sources.skeleton import build_skeleton


def open_pretrained(source: str | os.PathLike[str]) -> Checkpoint:
    repository = Repository(source)
    # Whatever can be refused from the config is refused before any weights are downloaded.
    config, settings = read_config(repository)
    reader = reader_for(settings)
    model, transposed = build_skeleton(config)
    weights = match_weights(model, transposed, stored_tensors(repository), reader)
    stop_tokens = stop_tokens_of(repository, settings, config)
    return Checkpoint(model, weights, stop_tokens, repository.tokenizer)
