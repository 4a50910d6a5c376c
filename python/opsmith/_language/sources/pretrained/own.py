"""Reads the weights that opsmith's own `quantize_` saves."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opsmith._language.sources.stored import Stored
from opsmith._language.weights import Coding, Weight
from opsmith._weights import stored as entries


def read(key: str, tensors: Mapping[str, Stored]) -> Weight | None:
    if (record := tensors.get(key + entries.FORMAT)) is None:
        return None
    try:
        layout = entries.recorded_layout(record.read())
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    expected = layout.empty("meta")._arrays().values()
    arrays = []
    for name, like in zip(entries.keys_of(key, layout), expected, strict=True):
        if name not in tensors:
            raise ValueError(f"the tensor {name} is missing")
        arrays.append(tensors[name])
        # Stacked experts' arrays may have an axis for the experts.
        leading = arrays[-1].shape[:-1]
        rows = leading if torch.Size(leading).numel() == len(like) else like.shape[:1]
        arrays[-1].require((like.dtype,), (*rows, like.size(1)))
    codes, *blocks = arrays
    if codes.dtype.itemsize > 1:
        return Weight(layout.matrix_shape, codes.dtype, lambda: [codes.read().flatten(0, -2)])
    shape = layout.matrix_shape

    def read_arrays() -> list[Tensor]:
        scales = [x.read().flatten(0, -2) for x in blocks] or [torch.ones(1, 1, device="cpu")]
        return [codes.read().flatten(0, -2).view(torch.uint8), *scales]

    block_rows, block_columns = layout.block if blocks else (None, None)
    coding = Coding(
        layout.format,
        block_rows or 0,
        block_columns or 0,
        layout.scale_dtype or torch.float32,
        layout.offsets,
        layout.zero_point,
    )
    return Weight(shape, coding, read_arrays)
