"""Fake kernels of the operators that encode and decode number formats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.library import fake, gives_integers, returns_nothing

returns_nothing("quantize_into", "_quantize_with_feedback")
gives_integers("convert_qs16_to_qs8")


@fake("dequantize")
def _dequantized(
    codes: Tensor, scales: Any, offsets: Any, format: str, layout: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((codes.size(0), layout[0]), dtype=dtype)


@fake("quantize_rows_dynamically")
def _quantized_rows(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        values.new_empty(values.shape, dtype=torch.int8),
        values.new_empty(values.size(0), dtype=torch.float32),
        values.new_empty(values.size(0), dtype=torch.int32),
    )


@fake("convert_qs16_to_qs8")
def _narrowed(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int8)
