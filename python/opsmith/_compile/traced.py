"""A model's trace, and what is known of it."""

from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import Tensor, fx, nn

from opsmith._compile import sizes
from opsmith._compile.signature import Signature


@dataclass
class Symbol:
    name: str
    least: int
    greatest: int | None


@dataclass
class KeyPart:
    """An input of the trace that a call does not give, since it follows from those of a
    `KeyedJaggedTensor`."""

    whole: fx.Node
    lengths: fx.Node
    keys: int
    key: int | None
    """It is this key's part of `whole`. With None, it only is as long as the batch."""


@dataclass
class Traced:
    module: fx.GraphModule
    signature: Signature
    inputs: list[fx.Node]
    """The tensors and sizes that a call gives, in the signature's order."""
    tensors: dict[fx.Node, str]
    """The names of the model's own tensors, and of those in `constants`."""
    constants: dict[str, Tensor]
    outputs: list[fx.Node]
    """The signature's results, and then the new values of the inputs that the model changes."""
    key_parts: dict[fx.Node, KeyPart] = field(default_factory=dict)
    symbols: dict[sympy.Symbol, Symbol] = field(default_factory=dict)
    requirements: list[Any] = field(default_factory=list)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = (
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return {name: tensor for each in named for name, tensor in each}


def sizes_of(node: fx.Node) -> list[Any]:
    """Those of an input. An input that is itself a size travels as a tensor [size, 0]."""
    example = node.meta["val"]
    shape = example.shape if isinstance(example, Tensor) else (example, 0)
    return [sizes.expression_of(size) for size in shape]
