"""Writes GPTQ, AWQ and block FP8 checkpoints, by rounding each weight to its nearest code."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

_LAYERS = re.compile(r"\.(\w+_proj|w[123]|c_attn|c_fc)\.weight$")


def save_gptq(model, folder, *, bits=4, group_size=32, sym=True, desc_act=False, v2=False):
    """Returns a float model with the weights that the folder holds."""
    generator = torch.Generator().manual_seed(0)

    def encode(weight):
        inputs = weight.size(1)
        groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
        if desc_act:
            groups = groups[torch.randperm(inputs, generator=generator)]
        codes, zeros, scales, values = _rounded(weight, groups, bits, sym)
        return values, {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T if v2 else (zeros.T - 1) % 2**bits, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    options["checkpoint_format"] = "gptq_v2" if v2 else "gptq"
    return _save(model, folder, {"quant_method": "gptq", **options}, encode)


def save_awq(model, folder, *, group_size=32):
    """Returns a float model with the weights that the folder holds."""

    def words(codes):
        return _words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight):
        groups = torch.arange(weight.size(1)) // group_size
        codes, zeros, scales, values = _rounded(weight, groups, 4, sym=False)
        return values, {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}

    options = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return _save(model, folder, {"quant_method": "awq", **options}, encode)


def save_fp8(model, folder, *, block=(32, 32)):
    """Returns a float model with the weights that the folder holds."""

    def encode(weight):
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        scales = peaks / torch.finfo(torch.float8_e4m3fn).max
        each = torch.kron(scales, torch.ones(block))[: weight.size(0), : weight.size(1)]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return codes.float() * each, {"weight": codes, "weight_scale_inv": scales}

    options = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(block)}
    return _save(model, folder, {"quant_method": "fp8", **options}, encode)


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, edit):
    """Calls `edit` with the dictionary of a folder's tensors, and saves what it leaves there."""
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt"})


def _rounded(weight, groups, bits, sym):
    """Codes, zeros, scales and the values that they give. `groups` has each input's group."""
    top, parts = 2**bits - 1, [weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    scales = ((2 * high.maximum(-low) if sym else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.long(), zeros.long(), scales, (codes - zeros[:, groups]) * scales[:, groups]


def _words(codes, bits):
    """Each row as a stream of bits, lowest first, in 32-bit words."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1).numpy()
    packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view(np.int32))


def _save(model, folder, options, encode):
    """`save_pretrained` gives the tensors their published names, with each expert apart."""
    copy.deepcopy(model).save_pretrained(folder)
    is_transposed, encoded = model.config.model_type == "gpt2", {}

    def round_weights(tensors):
        for name in filter(_LAYERS.search, sorted(tensors)):
            values, encoded[name] = encode(tensors[name].T if is_transposed else tensors[name])
            tensors[name] = values.T if is_transposed else values

    def put_codes(tensors):
        for name, arrays in encoded.items():
            del tensors[name]
            tensors |= {name.removesuffix("weight") + part: x for part, x in arrays.items()}

    edit_tensors(folder, round_weights)
    # The loaded model's weights are a mapping of the file, which is about to change.
    oracle = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))
    edit_tensors(folder, put_codes)
    edit_json(Path(folder, "config.json"), quantization_config=options)
    return oracle
