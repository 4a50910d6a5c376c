import copy
import pickle

import pytest
import torch

import opsmith
from support.collective_scenarios import check_collectives
from support.ranks import on_threads


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int32", "int64"])
def test_sums_are_in_rank_order(size, dtype):
    def body(communicator):
        for shape in ((0,), (2, 0), (1,), (7, 3), (1, 129), (3, 70_001)):
            check_collectives(communicator, shape, getattr(torch, dtype))

    on_threads(size, body)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.all_reduce(torch.ones(1).expand(3)), "must not overlap itself"),
        (lambda c: c.all_reduce([1.0]), "expected a tensor, got list"),
        (lambda c: c.all_gather(torch.tensor(1)), "expected 1 to 8 axes"),
        (lambda c: c.on_host("a", 2, 2), "rank must be from 0 to 1"),
        (lambda c: c.on_host("a", 0, 257), "size must be from 1 to 256"),
        (lambda c: c.on_host("a" * 81, 0, 2), "at most 80 bytes"),
        (lambda c: c.on_host("a", 0, 1, timeout=0), "timeout must be above 0"),
        (lambda c: c.on_host("nobody comes", 0, 2, timeout=0.05), "rank 1 did not arrive"),
        (lambda c: c.on_host("nobody hosts", 1, 2, timeout=0.05), "rank 0 did not arrive"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(opsmith.Communicator())


def test_copies_share_the_group_and_pickles_are_refused():
    communicator = opsmith.Communicator()
    assert (communicator.rank, communicator.size) == (0, 1)
    assert copy.deepcopy(communicator) is communicator
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(communicator)
