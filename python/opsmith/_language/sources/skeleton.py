"""A `transformers` model without its weights, and the weights that it needs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def build_skeleton(config: Any) -> tuple[Any, set[str]]:
    """The model as `Checkpoint` describes it, and the weights that were `Conv1D`'s."""
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except KeyError as error:  # Activations and rotary forms are looked up by name.
        raise ValueError(f"its config names {error}, which transformers does not know") from None
    _compute_buffers(model)
    model.tie_weights()
    transposed = set()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            inputs, outputs = layer.weight.shape
            linear = nn.Linear(inputs, outputs, device="meta", dtype=torch.float32)
            model.set_submodule(name, linear)
            transposed.add(f"{name}.weight")
    return model.eval(), transposed


def _compute_buffers(model: Any) -> None:
    """Gives values to the buffers that no checkpoint holds, in the way `from_pretrained` does."""
    saved = model.state_dict(keep_vars=True)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in saved:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    # This mark skips them. Even on the meta device, drawing their values would take seconds.
    for tensor in saved.values():
        tensor._is_hf_initialized = True
    with torch.device("cpu"):
        model.initialize_weights()


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each of the model's parameters and persistent buffers."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def weight_shape(name: str, like: Tensor) -> tuple[int, ...]:
    """The shape of the `Weight` for one of the model's tensors."""
    if like.dim() == 3 and "experts" in name:
        return like.size(0) * like.size(1), like.size(2)
    return tuple(like.shape)


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, got {list(found)}")
