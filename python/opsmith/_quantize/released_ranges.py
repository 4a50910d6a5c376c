"""Reads the ranges of a model that version 0.1.0 calibrated.

That version stored them without names, in the order in which it rounded values to codes. This goes
through a trace by the same rules, and puts a rounding in each of those places.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from opsmith._compile.builder import Builder, Value
from opsmith._compile.lowered import Part
from opsmith._compile.lowering.table import LOWERINGS
from opsmith._compile.traced import Traced

_CLAMPS = {"relu", "relu6", "hardtanh"}
_TAKE_A_CLAMP = {"linear", "convolution", "add", "sub", "mul"}
# These gave their results a range of their own, and the next kept that of their operand.
_COMPUTING = _CLAMPS | _TAKE_A_CLAMP | {
    "elu", "hardsigmoid", "hardswish", "leaky_relu", "sigmoid", "silu", "tanh", "cat", "mean",
    "avg_pool2d", "adaptive_avg_pool2d",
}  # fmt: skip
_KEEPING = {
    "clone", "view", "squeeze", "unsqueeze", "permute", "max_pool2d", "upsample_bilinear2d",
    "constant_pad_nd",
}  # fmt: skip


def _rounded(g: Builder, x: Value, scale: float, zero_point: int) -> Value:
    codes = {"scale": scale, "zero_point": zero_point + 128}
    return g.add("map", [x], x.dtype, x.shape, steps=[{"operands": [0]}], codes=codes)


def _as_floats(g: Builder, x: Value) -> Value:
    """A layer that gave floats quantized its input on the fly, even if that had been codes."""
    return g.apply("clamp", x)


LOWERINGS.update({_rounded: _rounded, _as_floats: _as_floats})


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_float(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, Tensor) and example.is_floating_point()


class _Placing:
    def __init__(self, traced: Traced, tensors: Mapping[str, Tensor], table: Tensor) -> None:
        self._traced, self._tensors, self._graph = traced, tensors, traced.module.graph
        self._ranges = [(scale, int(zero)) for scale, zero in table.view(torch.float32).tolist()]
        self._used = 0
        self._codes: dict[fx.Node, fx.Node] = {}

    def _is_layer(self, node: fx.Node) -> bool:
        if _kind(node) not in ("linear", "convolution"):
            return False
        weight = self._tensors.get(self._traced.tensors.get(node.all_input_nodes[1], ""))
        layout = Part.layout_of(weight)
        return layout is not None and layout.activations is not None and layout.per_output

    def _can_give_codes(self, node: fx.Node) -> bool:
        kind, example = _kind(node), node.meta.get("val")
        if kind in ("linear", "convolution"):
            return self._is_layer(node)
        excluded = (
            "alpha" in node.kwargs
            or (kind == "adaptive_avg_pool2d" and list(example.shape[-2:]) != [1, 1])  # type: ignore[union-attr]
            or (kind == "constant_pad_nd" and any(node.args[2:]))
        )
        return kind in _COMPUTING | _KEEPING and _is_float(node) and not excluded

    def _next_range(self) -> tuple[float, int]:
        self._used += 1
        return self._ranges[self._used - 1] if self._used <= len(self._ranges) else (1.0, 0)

    def _after(self, node: fx.Node, step: Any, *settings: Any) -> fx.Node:
        inputs = self._graph.find_nodes(op="placeholder")
        with self._graph.inserting_after(inputs[-1] if node in inputs else node):
            added = self._graph.call_function(step, (node, *settings))
        added.meta["val"] = node.meta["val"]
        return added

    def _read_as_codes(self, reader: fx.Node, operand: fx.Node) -> fx.Node:
        if operand not in self._codes:
            self._codes[operand] = self._after(operand, _rounded, *self._next_range())
        reader.replace_input_with(operand, self._codes[operand])
        return self._codes[operand]

    def place(self) -> None:
        nodes = list(self._graph.nodes)
        coded: set[fx.Node] = set()
        for node in reversed(nodes):
            if any(u in coded or self._is_layer(u) for u in node.users) and self._can_give_codes(
                node
            ):
                coded.add(node)
        fused: set[fx.Node] = set()
        for node in nodes:
            is_layer = self._is_layer(node)
            operands = (
                node.all_input_nodes[:1]
                if is_layer
                else list(filter(_is_float, node.all_input_nodes))
            )
            if node not in coded:
                if is_layer:
                    node.replace_input_with(operands[0], self._after(operands[0], _as_floats))
            elif node not in fused and (is_layer or any(x in self._codes for x in operands)):
                first, *_ = [self._read_as_codes(node, operand) for operand in operands]
                reader = next(iter(node.users))
                takes = len(node.users) == 1 and _kind(node) in _TAKE_A_CLAMP and reader in coded
                last = reader if takes and _kind(reader) in _CLAMPS else node
                fused.add(last)
                chosen = first.args[1:] if _kind(node) in _KEEPING else self._next_range()
                result = self._after(last, _rounded, *chosen)
                last.replace_all_uses_with(result, lambda user, own=result: user is not own)
                self._codes[result] = result
        if self._used != len(self._ranges):
            raise RuntimeError(
                f"the checkpoint has {len(self._ranges)} ranges from opsmith 0.1.0, but this model "
                f"would have had {self._used}: calibrate it again"
            )


def insert(traced: Traced, tensors: Mapping[str, Tensor], table: Tensor) -> None:
    """`table` has the bits of a float32 scale and an int8 zero point in each row."""
    _Placing(traced, tensors, table).place()
