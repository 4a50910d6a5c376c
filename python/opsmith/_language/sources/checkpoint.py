"""What every kind of source gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opsmith._language.weights import Weight


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    """The `transformers` model, in float32 and in eval mode, with `nn.Linear` for every layer. Its
    parameters and persistent buffers are on the meta device. Its other buffers are real, and are
    what counts: a GGUF file can scale the rotary frequencies in ways that no config describes."""
    weights: dict[str, Weight]
    """By each name in the model's `state_dict`. Tied names have the same object."""
    stop_tokens: list[int]
    tokenizer: Callable[[], Any]
    """Builds the `transformers` tokenizer, or gives None if the source has none."""
