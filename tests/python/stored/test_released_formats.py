"""What each release stored still opens, whole. A release's folder is never recorded again."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import opsmith
from support import stored

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, name, kind):
    tensors = safetensors.torch.load_file(release / "state_dicts.safetensors")
    prefix = f"{name}/{kind}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def assert_recorded_result(release, name, result):
    assert_close(result, recorded(release, name, "result")[""], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", stored.MODULES)
def test_a_state_dict(release, name):
    build, use = stored.MODULES[name]
    (module := build()).load_state_dict(recorded(release, name, "state"))
    assert_recorded_result(release, name, use(module))


@pytest.mark.parametrize("name", stored.TABLES)
def test_pickled_tables(release, name):
    module = torch.load(release / "pickles.pt", weights_only=False)[name]
    assert_recorded_result(release, name, stored.TABLES[name][1](module))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", stored.QUANTIZED)
def test_a_quantized_model_whose_defaults_have_changed(release, name, device):
    state, result = torch.load(release / "quantized.pt", weights_only=False)[name]
    build, use = stored.QUANTIZED[name]
    if (name, device) == ("two ways", "meta"):
        pytest.skip("calibration runs the model")
    # Its own checkpoint must then load too, although it holds the formats of the old one.
    for _ in range(2):
        with torch.device(device):
            model = build()
        model.load_state_dict(state, assign=device == "meta")
        assert_close(use(model), result, rtol=1e-5, atol=1e-5)
        state = model.state_dict()


@pytest.mark.parametrize("name", stored.PICKLED_LAYERS)
def test_pickled_layers(release, name):
    model, result = torch.load(release / "quantized.pt", weights_only=False)[name]
    model.load_state_dict(model.state_dict())
    assert_close(stored.PICKLED_LAYERS[name][1](model), result, rtol=1e-5, atol=1e-5)


def test_an_optimizers_state_dict(release):
    module = stored.tables(opsmith.optim.Adagrad(99), deferred=True)
    module.load_state_dict(recorded(release, "adagrad", "state"))
    pickles = torch.load(release / "pickles.pt", weights_only=False)
    module.optimizer.load_state_dict(pickles["optimizer_state_dict"])
    assert_recorded_result(release, "adagrad", stored.train(module))


def test_a_fused_collection(release):
    pytest.importorskip("torchrec")
    (model := stored.collection()).load_state_dict(recorded(release, "fuse", "state"))
    opsmith.torchrec.load_optimizer_state(model, recorded(release, "fuse", "optimizer"))
    for each in (model, torch.load(release / "collection.pt", weights_only=False)):
        assert_recorded_result(release, "fuse", stored.train_collection(each))


def test_a_dense_optimizer_resumes_as_the_changelog_says(release):
    pytest.importorskip("torchrec")
    checkpoint = torch.load(release / "whole_model.pt")
    (model := stored.whole_model()).load_state_dict(checkpoint["model"])
    opsmith.torchrec.load_optimizer_state(model, checkpoint["fused"])
    changelog = (Path(__file__).parents[3] / "CHANGELOG.md").read_text()
    upgrade = re.search(r"# Resuming a dense optimizer.*?```python(.*?)```", changelog, re.S)[1]
    names = {"torch": torch, "opsmith": opsmith, "model": model, "saved": checkpoint["dense"]}
    exec(upgrade, names)
    result = stored.train_whole_model(model, names["dense"])
    assert_close(result, checkpoint["result"], rtol=1e-5, atol=1e-5)


def test_an_embeddings_file(release):
    path = release / "embeddings.safetensors"
    mapped = opsmith.nn.QuantizedTableBatchedEmbedding.open(path)
    for module in (mapped, opsmith.nn.DiskEmbedding(path, 1000)):
        assert_recorded_result(release, "served", stored.serve(module))


def test_generator_states(release):
    for entry in json.loads((release / "generators.json").read_text()):
        (generator := opsmith.random.Generator(0)).load_state_dict(entry["state"])
        assert stored.draw(generator) == entry["next"]
