"""What a quantized weight is, apart from its values: its number format, groups and shape."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from opsmith._number_formats import (
    FORMATS,
    INTEGER_FORMATS,
    INTEGER_PRODUCTS,
    MX_FORMATS,
    SUB_BYTE_FORMATS,
)
from opsmith.formats import Block, ScaledMatrix

Activations = Literal["int8"] | None

Order = Literal["rows", "columns", "filters", "transposed_filters"]
"""How a float weight holds the matrix that has a row for each output: as `nn.Linear` does, as its
transpose, as `nn.Conv2d` does, or as `nn.ConvTranspose2d` does. With the first two, leading axes
stack matrices, such as a mixture's experts."""

RECORD_VERSION = 1


@dataclass(frozen=True)
class Scheme:
    """How to quantize a weight, in the terms of `QuantizedLinear`'s options."""

    weights: str
    activations: Activations = None
    group_size: int | Block | None = None
    offsets: bool = False

    def layout(self, shape: Sequence[int], order: Order = "rows", groups: int = 1) -> "Layout":
        """Raises if the options do not go together."""
        if self.weights not in (known := [*FORMATS, *MX_FORMATS]):
            raise ValueError(f"weights must be one of {known}, got {self.weights!r}")
        block = self.group_size if isinstance(self.group_size, tuple) else (1, self.group_size)
        # A float32 scale would add a quarter to a group of 32 four-bit codes.
        integer = self.weights in INTEGER_FORMATS
        narrow = integer and self.weights in SUB_BYTE_FORMATS and block[1] is not None
        bare = Layout(tuple(shape), order, groups)
        matrix = ScaledMatrix.empty(
            bare.matrix_shape,
            self.weights,
            block=block,
            scale_dtype=torch.bfloat16 if narrow else torch.float32,
            offsets=self.offsets,
            zero_point=FORMATS[self.weights].middle_code if integer else 0,
            device="meta",
        )
        group = matrix.block[1]
        if group is not None and group < matrix.shape[1] and group % 8:
            raise ValueError(f"group_size must be a multiple of 8, got {group}")
        return bare.holding(matrix).with_activations(self.activations)


@dataclass(frozen=True)
class Layout:
    """The fields from `format` to `zero_point` describe a `ScaledMatrix`."""

    shape: tuple[int, ...]
    """That of the float weight."""
    order: Order = "rows"
    groups: int = 1
    """Those of a transposed convolution, whose order depends on them."""
    format: str = "float32"
    block: Block = (1, None)
    code_dtype: torch.dtype = torch.float32
    scale_dtype: torch.dtype | None = None
    offsets: bool = False
    zero_point: int = 0
    activations: Activations = None
    folded: bool = False
    """Whether the weight includes the batch norm that followed its layer."""
    request: str = ""
    """The options of the `quantize_` call that chose the format, if one did."""

    @property
    def matrix_shape(self) -> tuple[int, int]:
        shape = self.shape
        if self.order == "filters":
            return shape[0], math.prod(shape[1:])
        if self.order == "transposed_filters":
            return shape[1] * self.groups, shape[0] // self.groups * math.prod(shape[2:])
        outputs, inputs = shape[-2:] if self.order == "rows" else (shape[-1], shape[-2])
        return math.prod(shape[:-2]) * outputs, inputs

    def matrix_of(self, weight: Tensor) -> Tensor:
        if self.order == "transposed_filters":
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        if self.order.endswith("filters"):
            return weight.permute(0, 2, 3, 1).flatten(1)
        return (weight if self.order == "rows" else weight.mT).flatten(0, -2)

    def filters_of(self, matrix: Tensor) -> Tensor:
        """For a convolution, the reverse of `matrix_of`, as a contiguous tensor."""
        filters: Tensor = matrix.unflatten(1, (*self.shape[2:], -1)).permute(0, 3, 1, 2)
        if self.order == "transposed_filters":
            filters = filters.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return filters.clone(memory_format=torch.contiguous_format)

    def reshaped(self, shape: Sequence[int]) -> "Layout":
        return dataclasses.replace(self, shape=tuple(shape))

    def holding(self, matrix: ScaledMatrix) -> "Layout":
        """This layout, in the number format of a matrix."""
        scales = matrix._arguments()[1]
        return dataclasses.replace(
            self,
            format=matrix.format,
            block=matrix.block,
            code_dtype=matrix.codes.dtype,
            scale_dtype=None if scales is None else scales.dtype,
            offsets=matrix.offsets is not None,
            zero_point=matrix.zero_point,
        )

    def with_activations(self, activations: Activations) -> "Layout":
        if activations not in (None, "int8"):
            raise ValueError(f"activations must be None or 'int8', got {activations!r}")
        if activations and self.format not in INTEGER_PRODUCTS:
            raise ValueError(
                f"activations='int8' needs integer or mxfp4 weights, got {self.name!r}"
            )
        return dataclasses.replace(self, activations=activations)

    def empty(self, device: str) -> ScaledMatrix:
        matrix = ScaledMatrix.empty(
            self.matrix_shape,
            self.format,
            block=None if self.scale_dtype is None else self.block,
            scale_dtype=self.scale_dtype or torch.float32,
            offsets=self.offsets,
            zero_point=self.zero_point,
            device=device,
        )
        return dataclasses.replace(matrix, codes=matrix.codes.view(self.code_dtype))

    def matrix(self, arrays: dict[str, Tensor]) -> ScaledMatrix:
        rows, columns = self.matrix_shape
        return ScaledMatrix(
            arrays["codes"].view(rows, arrays["codes"].size(-1)),
            self.format,
            arrays.get("scales"),
            arrays.get("offsets"),
            self.block,
            self.zero_point,
            columns,
        )

    @property
    def name(self) -> str:
        """The format as `weights=` spells it."""
        if self.scale_dtype == torch.uint8 and self.block == (1, 32):
            return FORMATS[self.format].mx_name or self.format
        return self.format

    @property
    def per_output(self) -> bool:
        """Whether one scale, with no offset, covers all of an output's weights."""
        return not self.offsets and (self.block[1] or math.inf) >= self.matrix_shape[1]

    def reads_like(self, other: "Layout") -> bool:
        """Whether both have the same format and groups."""

        def traits(layout: Layout) -> tuple[Any, ...]:
            sizes = zip(layout.block, layout.matrix_shape, strict=True)
            block = [min(size or whole, whole) for size, whole in sizes]
            return layout.format, block, layout.offsets, layout.scale_dtype == torch.uint8

        return traits(self) == traits(other)

    def __str__(self) -> str:
        parts = [self.name]
        if self.block != (1, None) and self.name == self.format:
            grouped = self.block[0] == 1
            parts.append(f"groups of {self.block[1]}" if grouped else f"blocks of {self.block}")
        parts += ["offsets"] * self.offsets + ["int8 activations"] * bool(self.activations)
        return ", ".join(parts)

    def record(self) -> str:
        """As JSON, which `from_record` reads in every later release."""
        fields = {"version": RECORD_VERSION, **vars(self)}
        return json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))

    @classmethod
    def from_record(cls, record: str | bytes) -> "Layout":
        try:
            fields = json.loads(record)
            if (version := fields.pop("version")) != RECORD_VERSION:
                raise ValueError(
                    f"it has version {version}, and this release of opsmith reads {RECORD_VERSION}"
                )
            for name in ("code_dtype", "scale_dtype"):
                fields[name] = fields[name] and getattr(torch, fields[name])
            fields = {k: tuple(v) if type(v) is list else v for k, v in fields.items()}
            layout = cls(**fields)
            layout.with_activations(layout.activations).empty("meta")
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(f"its format record cannot be read: {error}") from None
        return layout
