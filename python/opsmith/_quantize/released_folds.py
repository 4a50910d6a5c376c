"""Loads checkpoints that lack a batch norm which this model has kept."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from opsmith._quantize.calibrated import CalibratedForward
from opsmith._weights import checkpoint
from opsmith._weights.products import has_codes
from opsmith.nn._packed import frozen_copy


class FoldsOfOtherCheckpoints:
    """A hook for loading. Version 0.1.0 folded some batch norms that cannot be proved safe to fold,
    and its checkpoints lack them. Such a checkpoint makes the model fold them too."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        """`pairs` has the name of each convolution's norm."""
        self.pairs = pairs

    def __call__(self, model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        folded = {
            name: norm
            for name, norm in self.pairs.items()
            if not any(key.startswith(f"{prefix}{norm}.") for key in state)
            and checkpoint.may_be_folded(state, f"{prefix}{name}.")
            and has_codes(model.get_submodule(name).weight)
        }
        for name, norm in folded.items():
            layer: Any = model.get_submodule(name)
            model.set_submodule(norm, nn.Identity().eval())
            layer.bias = frozen_copy(torch.zeros(layer.out_channels, dtype=layer.weight.dtype))
            contents, note = layer.weight._contents, checkpoint.notes_of(layer)["weight"]
            contents.layout = dataclasses.replace(contents.layout, folded=True)
            note.released = note.released and dataclasses.replace(note.released, folded=True)
        if folded and isinstance(forward := vars(model).get("forward"), CalibratedForward):
            forward.forget_traces()
