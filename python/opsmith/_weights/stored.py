"""The entries of a `state_dict` that hold one quantized weight."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opsmith._weights.contents import Contents
from opsmith._weights.layout import Layout

_ARRAY_SUFFIXES = {"codes": "", "scales": "_scale", "offsets": "_offset"}
FORMAT, ZERO_POINT = "_format", "_zero_point"
SUFFIXES = (FORMAT, ZERO_POINT, *reversed(_ARRAY_SUFFIXES.values()))
"""What follows the weight's own key in each entry's."""


def entries_of(key: str, layout: Layout, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    entries = {key + _ARRAY_SUFFIXES[name]: array for name, array in arrays.items()}
    if layout.zero_point or layout.format.startswith("uint"):
        entries[key + ZERO_POINT] = torch.tensor(layout.zero_point, device="cpu")
    # The record is a tensor, because safetensors and distributed checkpoints drop the metadata.
    record = bytearray(layout.record().encode())
    return {**entries, key + FORMAT: torch.frombuffer(record, dtype=torch.uint8).clone()}


def keys_of(key: str, layout: Layout) -> list[str]:
    """Those of the arrays."""
    return [key + _ARRAY_SUFFIXES[name] for name in layout.empty("meta")._arrays()]


def recorded_layout(record: Tensor) -> Layout:
    return Layout.from_record(bytes(record.flatten().to(torch.uint8).tolist()))


def contents_of(key: str, layout: Layout, entries: Mapping[str, Tensor]) -> Contents:
    """Checks the arrays against the layout, and packs them."""
    arrays = {}
    for name, like in layout.empty("meta")._arrays().items():
        if (given := entries.get(entry := key + _ARRAY_SUFFIXES[name])) is None:
            raise ValueError(f"{entry} is missing")
        # Scales and offsets may be any float, or else any byte, as e8m0.
        same_kind = (
            given.dtype == like.dtype
            if name == "codes"
            else (given.dtype.itemsize == 1) == (like.dtype.itemsize == 1)
        )
        if given.shape[-2:] != like.shape or given.numel() != like.numel() or not same_kind:
            raise ValueError(
                f"{entry} must be {like.dtype} {list(like.shape)} for {layout}, "
                f"got {given.dtype} {list(given.shape)}"
            )
        arrays[name] = given.detach().reshape(like.shape)
    if arrays["codes"].is_meta:
        return Contents(layout)
    return Contents.packing(layout.matrix({n: array.cpu() for n, array in arrays.items()}), layout)
