"""Keeps packed bytes out of the programs that `torch.jit.trace` and `torch.export` save."""

import functools
from typing import Any

import torch

from opsmith import _torch_private as private
from opsmith._weights.contents import Contents
from opsmith._weights.stored import entries_of


@functools.cache
def keep_packed_bytes_out(kind: Any) -> None:
    """`kind` is the class of quantized weights. Nothing is changed until the first one is made."""

    def with_portable_weights(module: torch.nn.Module) -> torch.nn.Module:
        # TorchScript saves a parameter's storage, and a quantized weight has none.
        weights = {name: p for name, p in module._parameters.items() if type(p) is kind}
        if not weights:
            return module
        twin: torch.nn.Module = private.shallow_copy(module)
        for name, weight in weights.items():
            del twin._parameters[name]
            contents: Contents = weight._contents  # type: ignore[union-attr]
            floats = contents.tensors.get("floats")
            twin._buffers |= (
                entries_of(name, contents.layout, contents.portable())
                if floats is None
                else {name: floats}
            )
        return twin

    def portable(tensor: Any) -> Any:
        # Decomposing an exported program makes parameters of the tensors inside a subclass.
        if type(tensor) is not kind or not tensor._has_codes:
            return tensor
        contents = Contents(tensor._contents.layout, tensor._contents.portable())
        return kind(contents, tensor.dtype, tensor._geometry)

    private.before_tracing_a_module(with_portable_weights)
    private.before_unwrapping_a_parameter(portable)
