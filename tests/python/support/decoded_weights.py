"""Decodes a checkpoint's weights by the definition in `Coding`, with none of the library's code."""

import numpy as np
import torch

from opsmith._language.weights import Coding
from opsmith._number_formats import FORMATS


def decoded(weight):
    """The weight's values in float32, with its columns in the order of the layer's inputs."""
    arrays, coding = weight.read(), weight.held_as
    if not isinstance(coding, Coding):
        assert [(x.dtype, x.shape) for x in arrays] == [(coding, weight.shape)]
        return arrays[0].float()
    assert [(x.dtype, x.shape) for x in arrays] == coding.arrays(*weight.shape)
    rows, columns = weight.shape

    def spread(blocks, height, width):
        tall = blocks.float().repeat_interleave(height or rows, 0)[:rows]
        return tall.repeat_interleave(width or columns, 1)[:, :columns]

    codes = _codes(arrays[0], coding.format)[:, :columns] - coding.zero_point
    count = 1 + coding.offsets
    terms = [spread(x, coding.block_rows, coding.block_columns) for x in arrays[1 : 1 + count]]
    if coding.factor_columns:
        factors = [spread(arrays[-1][:, i::count], 1, coding.factor_columns) for i in range(count)]
        terms = [term * factor for term, factor in zip(terms, factors, strict=True)]
    scales, offsets = terms[0], terms[1] if coding.offsets else 0
    values = codes * scales + offsets if coding.adds_offsets else (codes + offsets) * scales
    return values if weight.column_order is None else values[:, weight.column_order.argsort()]


def _codes(packed, format):
    if format == "fp8_e4m3":
        return packed.view(torch.float8_e4m3fn).float()
    bits = FORMATS[format].bits
    stream = np.unpackbits(packed.numpy(), axis=1, bitorder="little")
    worth = 2.0 ** np.arange(bits, dtype=np.float32)
    if format.startswith("int"):
        worth[-1] *= -1
    return torch.from_numpy(stream.reshape(len(packed), -1, bits) @ worth)


def filled(checkpoint):
    """The checkpoint's model, once it has been given the decoded weights."""
    model = checkpoint.model
    empty = model.state_dict()
    assert checkpoint.weights.keys() == empty.keys()
    assert all(tensor.is_meta for tensor in empty.values())
    state = {name: decoded(x).reshape(empty[name].shape) for name, x in checkpoint.weights.items()}
    model.load_state_dict(state, assign=True)
    return model


@torch.no_grad()
def assert_same_logits(checkpoint, oracle, tokens=40):
    ids = torch.randint(160, (1, tokens), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        filled(checkpoint)(ids).logits, oracle(ids).logits, atol=2e-4, rtol=1e-4
    )
