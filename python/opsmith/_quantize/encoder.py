"""Keeps the result of `nn.TransformerEncoder` at padded positions.

In inference, PyTorch drops those positions and fills them with zeros at the end. That path needs
float weights, and the other one leaves values there, which a sum over positions would include.
"""

from typing import Any

import torch
from torch import Tensor, nn


def leave_fused_path(encoder: nn.TransformerEncoder) -> None:
    if getattr(encoder, "use_nested_tensor", False):
        encoder.use_nested_tensor = False
        encoder.register_forward_hook(_clear_padding, with_kwargs=True, prepend=True)


def _clear_padding(encoder: Any, args: Any, kwargs: Any, out: Tensor) -> Tensor:
    if type(encoder).forward is not nn.TransformerEncoder.forward:
        return out
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    first, padding = encoder.layers[0], given.get("src_key_padding_mask")
    checks_mask = getattr(encoder, "mask_check", True)
    # These are PyTorch's conditions for dropping the positions.
    if (
        padding is None
        or first.training
        or out.dim() != 3
        or given.get("mask") is not None
        or (checks_mask and torch.compiler.is_compiling())
        or not torch.backends.mha.get_fastpath_enabled()
        or (torch.is_grad_enabled() and out.requires_grad)
    ):
        return out
    padding = padding.bool()
    if checks_mask and (padding[:, :-1] & ~padding[:, 1:]).any():
        return out
    zeros = out.new_zeros(1, 1, out.size(2))
    return torch.where(padding[..., None], encoder.norm(zeros) if encoder.norm else zeros, out)
