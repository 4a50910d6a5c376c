"""Chooses the format of each weight, and quantizes it when it is read."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opsmith._language.weights import Coding, Weight
from opsmith._number_formats import FLOAT_FORMATS, FORMATS, INTEGER_FORMATS
from opsmith._ops.library import ops
from opsmith._quantize.request import matches
from opsmith.formats import ScaledMatrix

Held = torch.dtype | Coding

_ROUTERS = ("gate", "router", "shared_expert_gate")
"""These small layers choose experts, where an error would cost far more than their bytes."""

_FOR_THE_VOCABULARY = {4: "int6", 5: "int8", 6: "int8"}
"""By the other layers' bits. An error in the output layer goes straight into the logits."""

_CHUNK_WEIGHTS = 1 << 24


def held_as(name: str, group_size: int) -> Held:
    if name in FLOAT_FORMATS:
        return FORMATS[name].dtype
    if name in INTEGER_FORMATS:
        middle = FORMATS[name].middle_code
        return Coding(name, block_columns=group_size, offsets=middle != 0, zero_point=middle)
    try:
        like = ScaledMatrix.empty((1, 1), name)
    except ValueError as error:
        raise ValueError(str(error).replace("format", "weights", 1)) from None
    assert like.scales is not None
    return Coding(like.format, 1, like.block[1] or 0, like.scales.dtype)


def holds_experts(module: nn.Module) -> bool:
    """`transformers` gives this method to each module that stacks a mixture's experts."""
    return hasattr(module, "_apply_gate")


def choose_formats(
    model: Any,
    weights: Mapping[str, Weight],
    wanted: str | None,
    group_size: int,
    overrides: Mapping[str, str | None],
) -> dict[str, Held]:
    """For the weights that are to change, under each of their names."""
    vocabulary = (model.get_input_embeddings(), model.get_output_embeddings())
    names: dict[str, str | None] = {}
    for name, weight in weights.items():
        path = name.rpartition(".")[0]
        module = model.get_submodule(path)
        if len(weight.shape) != 2:
            continue
        is_layer = isinstance(module, nn.Linear) or holds_experts(module)
        if wanted in INTEGER_FORMATS and module in vocabulary:
            names[name] = _FOR_THE_VOCABULARY.get(FORMATS[wanted].bits, wanted)
        elif module in vocabulary or (is_layer and path.rpartition(".")[2] not in _ROUTERS):
            names[name] = wanted
        else:
            names[name] = wanted if wanted == "float32" else None
    by_weight = {id(weights[name]): own for name, own in names.items()}
    for name, pattern in matches("overrides", overrides, names).items():
        by_weight[id(weights[name])] = overrides[pattern]
    chosen = {name: by_weight[id(weights[name])] for name in names}
    return {name: held_as(own, group_size) for name, own in chosen.items() if own is not None}


def layout_of(coding: Coding, columns: int) -> list[int]:
    """As the operators take it."""
    return [columns, coding.block_rows, coding.block_columns, coding.zero_point]


def decoded(coding: Coding, arrays: list[Tensor], columns: int) -> Tensor:
    """As float32."""
    codes, scales, offsets = arrays[0], arrays[1], arrays[2] if coding.offsets else None
    if coding.factor_columns:
        blocks = coding.factor_columns // coding.block_columns
        factors = arrays[-1].float().unflatten(1, (-1, 1 + coding.offsets))
        factors = factors.repeat_interleave(blocks, 1)[:, : scales.size(1)]
        scales = scales * factors[..., 0]
        offsets = None if offsets is None else offsets * factors[..., 1]
    inner = None if coding.adds_offsets else offsets
    layout = layout_of(coding, columns)
    values: Tensor = ops.dequantize(codes, scales, inner, coding.format, layout, torch.float32)
    if coding.adds_offsets and offsets is not None:
        values += offsets.repeat_interleave(coding.block_columns or columns, 1)[:, :columns]
    return values


def floats_of(weight: Weight) -> Tensor:
    """Its values, in the type that they have if they are not codes."""
    arrays = weight.read()
    if isinstance(weight.held_as, Coding):
        return decoded(weight.held_as, arrays, weight.shape[1])
    return arrays[0]


def as_arguments(coding: Coding, arrays: list[Tensor], columns: int) -> tuple[Any, ...]:
    offsets = arrays[2] if coding.offsets else None
    return arrays[0], arrays[1], offsets, coding.format, layout_of(coding, columns)


def _convert(name: str, weight: Weight, held: Held) -> list[Tensor]:
    values = floats_of(weight)
    if not isinstance(held, Coding):
        rounded = values.to(held)
        if held == torch.float16 and rounded.isinf().any() and not values.isinf().any():
            raise ValueError(
                f"{name} has a weight of {float(values.abs().max())}, which overflows float16"
            )
        return [rounded]
    rows, columns = weight.shape
    arrays, step = held.empty(rows, columns), max(_CHUNK_WEIGHTS // max(columns, 1), 1)
    for first in range(0, rows, step):
        some = [array[first : first + step] for array in arrays]
        try:
            ops.quantize_into(
                values[first : first + step],
                *as_arguments(held, some, columns),
                True,
                "inverse_variance",
            )
        except RuntimeError as error:
            raise ValueError(f"{name} cannot be quantized, from row {first} on: {error}") from None
    return arrays


def converted(weights: Mapping[str, Weight], formats: Mapping[str, Held]) -> dict[str, Weight]:
    """Tied weights stay one."""
    made: dict[int, Weight] = {}
    for name, held in formats.items():
        if (weight := weights[name]).held_as != held:
            read = functools.partial(_convert, name, weight, held)
            made[id(weight)] = dataclasses.replace(weight, held_as=held, read=read)
    return {name: made.get(id(weight), weight) for name, weight in weights.items()}
