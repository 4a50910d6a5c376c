"""TorchRec's DLRM in the two servers that have no Python."""

import re
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import opsmith
from opsmith.bench.serving.recommender import stock_models
from support.cpp_examples import run_example

torchrec = pytest.importorskip("torchrec")

from support import torchrec_models as models  # noqa: E402


def test_a_program_is_served_from_ids_and_lengths(tmp_path):
    publisher = opsmith.Publisher(models.dlrm(), models.request(), tables="int8")
    publisher.save(tmp_path / "base.safetensors")
    publisher.save_delta(tmp_path / "delta-1.safetensors")
    assert re.match(r"Applied delta 1.\n\d+ requests", run_example("serve_recommender", tmp_path))


class FromTensors(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.keys = model, list(models.KEYS)

    def forward(self, dense, ids, lengths):
        return self.model(dense, torchrec.KeyedJaggedTensor(self.keys, ids, lengths=lengths))


@pytest.mark.skipif(
    Path(sys.prefix).name != ".venv", reason="the example is linked to the libtorch in .venv"
)
def test_a_scripted_model_in_libtorch_runs_on_the_plugin(tmp_path):
    torch.jit.script(FromTensors(stock_models(models.dlrm())[1])).save(tmp_path / "model.pt")
    dense, features = models.request(9)
    torch.save((dense, features.values(), features.lengths()), tmp_path / "request.pt")
    output = run_example(
        "serve_scripted",
        tmp_path / "model.pt",
        tmp_path / "request.pt",
        files("opsmith") / "libopsmith_torch.so",
        *sorted(files("fbgemm_gpu").glob("fbgemm_gpu_*.so")),
    )
    calls, difference = re.search(r"(\d+) kernels run, largest difference (\S+)", output).groups()
    assert int(calls) >= 200
    assert float(difference) < 1e-5
