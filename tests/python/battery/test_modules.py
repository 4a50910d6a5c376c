"""Every module that can be copied gives the same results afterwards."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import opsmith
from support.bags import random_bags
from support.quantized import mixed_module


def trained():
    module = opsmith.nn.TableBatchedEmbedding({"a": (9, 5)}, optimizer=opsmith.optim.Adagrad(lr=1))
    module(*(batch := random_bags([9], 4))).sum().backward()
    return module, batch


def network(weights, **options):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)]
    return opsmith.quantize_(nn.Sequential(*layers).eval(), weights, **options), IMAGES


IMAGES = [torch.linspace(-1, 1, 150).view(2, 3, 5, 5)]
MODULES = {
    "training": trained,
    "serving": lambda: (mixed_module(), random_bags([50] * 7, 3)),
    "packed": lambda: network("bfloat16"),
    "dynamic": lambda: network("int8", activations="int8"),
    "calibrated": lambda: network("int8", calibration=IMAGES),
    "sparse": lambda: (opsmith.nn.SparseConv2d.from_float(nn.Conv2d(3, 4, 1)), IMAGES),
}


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_equal_and_its_own(name, duplicate):
    module, inputs = MODULES[name]()
    twin, expected = duplicate(module), module(*inputs)
    for _ in range(2):
        actual = twin(*inputs)
        assert torch.equal(actual, expected)
        if name == "training":
            actual.sum().backward()
            assert torch.equal(module(*inputs), expected)
            expected.sum().backward()
            expected = module(*inputs)


@pytest.mark.parametrize("name", MODULES)
def test_it_compiles_as_one_graph(name):
    module, inputs = MODULES[name]()
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), module(*inputs))
