"""What all accelerated layers share: their list, and the test of whether a call is ours to make."""

import functools
import platform
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from opsmith import _torch_private as private
from opsmith._info import info

SUBCLASSES: dict[type, type[nn.Module]] = {}
"""Ours, by the class that each stands in for."""

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Faster(nn.Module):
    """The first base of each accelerated class. The second is the `original`."""

    original: ClassVar[type[nn.Module]]

    def __init_subclass__(cls) -> None:
        if cls.__bases__[0] is Faster:
            cls.original = cls.__bases__[1]
            SUBCLASSES[cls.original] = cls

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles the layer as it was written."""
        twin: nn.Module = private.shallow_copy(self)
        twin.__class__ = self.original
        return twin


def are_ours(*tensors: Any) -> bool:
    """Whether our kernels take these tensors, of which None stands for one that is absent.

    A program that is being saved, or compiled for inference, gets PyTorch's own operators, so that
    it runs anywhere. So do transforms that need derivatives other than the backward pass.
    """
    if torch.compiler.is_compiling():
        if private.is_exporting() or not torch.is_grad_enabled():
            return False
    elif private.is_tracing():
        return False
    for t in tensors:
        if t is not None and not (
            type(t) in (Tensor, nn.Parameter)
            and t.is_cpu
            and t.dtype in _FLOATS
            and t.layout == torch.strided
            and not t.is_nested
        ):
            return False
    return not private.tangents_are_possible()


def dtype_of_products(*tensors: Tensor | None) -> torch.dtype | None:
    """What PyTorch would multiply these in. None if it would refuse them, or is as fast as we are
    because the CPU has instructions for that type."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    else:
        dtype, *others = (t.dtype for t in tensors if t is not None)
        if any(other != dtype for other in others):
            return None
    return None if dtype != torch.float32 and _pytorch_has_instructions(dtype) else dtype


@private.has_constant_result
def _pytorch_has_instructions(dtype: torch.dtype) -> bool:
    return _has_instructions(dtype)


@functools.cache
def _has_instructions(dtype: torch.dtype) -> bool:
    # On x86, oneDNN also takes bfloat16 on any CPU with AVX-512, and then emulates it.
    emulates = dtype == torch.bfloat16 and platform.machine() == "x86_64"
    return private.onednn_takes(dtype) and (
        not emulates or "avx512bf16" in info()["available_isas"]
    )
