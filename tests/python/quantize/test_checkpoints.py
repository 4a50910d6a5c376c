"""A checkpoint says what it holds, and loads only where it means the same."""

import copy
import itertools
import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as distributed
from torch import nn

import opsmith
from opsmith.nn import QuantizedLinear
from support.models import Everything, everything_inputs

SCHEMES = [
    *[(name, {}) for name in ("int4", "uint4", "fp4_e2m1", "hifloat8", "uint8", "int8", "float16")],
    ("int4", {"group_size": 96}),
    ("int4", {"group_size": 128}),
    ("int4", {"group_size": 128, "offsets": True}),
    ("fp4_e2m1", {"group_size": 32}),
    ("mxfp4", {}),
]


def test_no_format_loads_into_another():
    source = nn.Linear(191, 16)
    layers = [QuantizedLinear.from_float(source, name, **options) for name, options in SCHEMES]
    # A 4-bit row of 191 codes has as many bytes as one of 192.
    layers.append(QuantizedLinear.from_float(nn.Linear(192, 16), "int4"))
    for saved, target in itertools.permutations([source, *layers], 2):
        before = target.weight + 0
        with pytest.raises(RuntimeError, match=r"weight cannot be loaded|size mismatch for weight"):
            target.load_state_dict(saved.state_dict(), strict=False)
        assert torch.equal(target.weight, before)


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_no_weight_passes_for_a_float_one(weights):
    state = opsmith.quantize_(Everything(), weights).state_dict()
    for key in (key.removesuffix("_format") for key in state if key.endswith("_format")):
        with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
            Everything().load_state_dict({key: state[key]}, strict=False)


def test_the_record_names_the_format_groups_and_shape():
    state = opsmith.quantize_(nn.Sequential(nn.Linear(70, 8)), "int4").state_dict()
    assert list(state) == [
        "0.weight",
        "0.bias",
        "0.weight_scale",
        "0.weight_offset",
        "0.weight_format",
    ]
    record = json.loads(bytes(state["0.weight_format"].tolist()))
    assert (record["format"], record["block"], record["shape"]) == ("int4", [1, 32], [8, 70])

    model = opsmith.quantize_(nn.Sequential(nn.Linear(70, 8)), "int4")
    for change, message in [
        ({"version": 2}, "it has version 2, and this release of opsmith reads 1"),
        ({"format": "int3"}, "format must be one of"),
        ({"block": [1, 16]}, r"weight_scale must be torch.bfloat16 \[8, 5\]"),
        ({"shape": "wide"}, "record cannot be read"),
    ]:
        edited = torch.tensor(list(json.dumps(record | change).encode()), dtype=torch.uint8)
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state | {"0.weight_format": edited})


@pytest.mark.parametrize("way", ["assign", "copy", "to_empty"])
def test_a_model_built_on_the_meta_device(way, tmp_path):
    model, inputs = opsmith.quantize_(Everything().eval(), "int4"), everything_inputs()
    safetensors.torch.save_model(model, file := tmp_path / "model.safetensors")
    with torch.device("meta"):
        fresh = opsmith.quantize_(Everything().eval(), "int4")
    if way == "assign":
        fresh.load_state_dict(model.state_dict(), assign=True)
    elif way == "copy":
        fresh = opsmith.quantize_(Everything().eval(), "int4")
        fresh.load_state_dict(model.state_dict(keep_vars=True))
    else:
        # The file has a tied weight under one of its names.
        fresh.to_empty(device="cpu").load_state_dict(
            safetensors.torch.load_file(file), strict=False
        )
    assert torch.equal(fresh(*inputs), model(*inputs))
    assert fresh.head.weight is fresh.tokens.weight


def test_safetensors_saves_and_loads_a_tied_model(tmp_path):
    model, fresh = (opsmith.quantize_(Everything().eval(), "int4") for _ in "ab")
    safetensors.torch.save_model(model, file := tmp_path / "model.safetensors")
    safetensors.torch.load_model(fresh, file)
    assert torch.equal(fresh(*(inputs := everything_inputs())), model(*inputs))


def test_a_state_dict_is_a_copy_in_which_tied_weights_stand_once():
    model, inputs = opsmith.quantize_(Everything().eval(), "int8"), everything_inputs()
    state, expected = model.state_dict(), model(*inputs)
    assert state["head.weight_scale"] is state["tokens.weight_scale"]
    kept = copy.deepcopy(state)
    state["head.weight"].zero_()
    assert torch.equal(model(*inputs), expected)
    torch.testing.assert_close(model.state_dict(), kept)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(tmp_path):
    model, fresh = (opsmith.quantize_(Everything().eval(), "int4") for _ in "ab")
    distributed.save({"model": model}, checkpoint_id=tmp_path)
    distributed.load({"model": fresh}, checkpoint_id=tmp_path)
    inputs = everything_inputs()
    assert torch.equal(fresh(*inputs), model(*inputs))
