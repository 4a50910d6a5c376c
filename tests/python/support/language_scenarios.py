"""What ranks do with a language model. Their processes start without importing `transformers`."""

import torch

import opsmith
from support.ranks import error_of


def across_hosts(rank, labels, path, ids):
    communicator = opsmith.Communicator(host=labels[rank], timeout=60)
    lm = opsmith.LanguageModel.load(path, communicator=communicator)
    torch.manual_seed(rank)
    refusal = error_of(lambda: lm.generate([5, 5 + rank]))
    return lm.logits(ids), lm.generate(ids, 8), lm.generate(ids, 8, 1.0), refusal
