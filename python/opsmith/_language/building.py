"""Makes the core's language model from a checkpoint, whose weights it reads one at a time."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._compile.builder import name_of
from opsmith._compile.following import compiling
from opsmith._compile.progress import progress
from opsmith._language import calibration, quantizing
from opsmith._language.callbacks import Callback
from opsmith._language.ranks import Ranks
from opsmith._language.sources import Checkpoint, open_checkpoint
from opsmith._language.stand_ins import Mask, layers_with_state
from opsmith._language.text import Text
from opsmith._language.tracing import Decoder, trace_decoder
from opsmith._language.weights import Coding, Weight
from opsmith._ops.library import ops

Samples = str | Iterable[str | Sequence[int] | Tensor]


@dataclass(frozen=True)
class Quantization:
    """The options of `LanguageModel.load` that decide the weights."""

    weights: str | None
    group_size: int
    overrides: Mapping[str, str | None]
    calibration: Samples | None
    quantizes_inputs: bool


class _Arrays:
    """The arrays that a graph names. The core asks for those of one weight after one another."""

    def __init__(self, stage: Callable[[str], None]) -> None:
        self.dtypes: list[str] = []
        self.shapes: list[int] = []
        self._stage = stage
        self._sources: list[tuple[Callable[[], list[Tensor]], int]] = []
        self._unread: set[Callable[[], list[Tensor]]] = set()
        self._count = 0
        self._current: dict[int, Tensor] = {}

    def describe(self, tensor: Weight | Tensor) -> dict[str, Any]:
        """Returns the field `constant` of its node."""
        if isinstance(tensor, Tensor):
            return self._add(lambda: [tensor], [(tensor.dtype, (0, 0))])
        held = tensor.held_as
        if len(tensor.shape) != 2 or not (isinstance(held, Coding) or held.is_floating_point):
            return self._add(lambda: [_widened(tensor.read()[0])], [(torch.float32, (0, 0))])
        rows, columns = tensor.shape
        if not isinstance(held, Coding):
            described = self._add(tensor.read, [(held, (rows, columns))])
            return described | {"matrix": {"format": name_of(held)}}
        names = "format block_rows block_columns zero_point adds_offsets factor_columns"
        matrix = {name: getattr(held, name) for name in names.split()} | {"columns": columns}
        return self._add(tensor.read, held.arrays(rows, columns)) | {"matrix": matrix}

    def _add(
        self, read: Callable[[], list[Tensor]], arrays: list[tuple[torch.dtype, tuple[int, int]]]
    ) -> dict[str, Any]:
        first = len(self._sources)
        for dtype, shape in arrays:
            self._sources.append((read, first))
            self.dtypes.append(name_of(dtype))
            self.shapes += shape
        if any(arrays[0][1]):
            self._unread.add(read)
            self._count += 1
        return {"arrays": [str(number) for number in range(first, len(self._sources))]}

    def read(self, number: int, _: Tensor | None) -> Tensor:
        if number not in self._current:
            read, first = self._sources[number]
            self._unread.discard(read)
            self._stage(f"reading matrix {self._count - len(self._unread)} of {self._count}")
            self._current = dict(enumerate(read(), first))
        return self._current.pop(number).detach()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _with_weights(decoder: Decoder, arrays: _Arrays, quantizes_inputs: bool) -> dict[str, Any]:
    first_nodes: dict[int, int] = {}
    for number, node in enumerate(nodes := decoder.graph["nodes"]):
        if node["op"] in ("linear", "experts"):
            node |= {"quantize_input": quantizes_inputs, "scales_by_block": quantizes_inputs}
        if "arrays" not in node.get("constant", ()):
            continue
        tensor = decoder.tensors[int(node["constant"]["arrays"][0])]
        if (first := first_nodes.setdefault(id(tensor), number)) == number:
            node["constant"] = arrays.describe(tensor)
        else:
            # The core drops a view that changes nothing, so tied weights are held once.
            nodes[number] = {"op": "reshape", "inputs": [first], "sizes": list(tensor.shape)}
    return decoder.graph


def _quantized(
    checkpoint: Checkpoint, text: Text, options: Quantization, stage: Callable[[str], None]
) -> dict[str, Weight]:
    model, weights, given = checkpoint.model, checkpoint.weights, options.calibration
    formats = quantizing.choose_formats(
        model, weights, options.weights, options.group_size, options.overrides
    )
    if given is None:
        return quantizing.converted(weights, formats)
    samples = [text.ids_of(sample) for sample in ([given] if isinstance(given, str) else given)]
    limit = getattr(model.config, "max_position_embeddings", None) or calibration.WINDOW_TOKENS
    windows = calibration.windows_of(samples, limit)
    return calibration.calibrated(model, weights, formats, windows, stage)


def _cause_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, AttributeError | TypeError) and Mask.__name__ in first_line:
        return "its attention reads the mask itself, so it cannot be given the cache"
    return first_line if isinstance(error, ValueError) else f"{type(error).__name__}: {first_line}"


def build(source: str, options: Quantization, ranks: Ranks) -> Tensor:
    """Returns the core's handle."""
    with (
        progress() as stage,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        stage(f"opening {source}")
        checkpoint = open_checkpoint(source)
        refusal = f"{source} is a {type(checkpoint.model).__name__}, which opsmith cannot run"
        if kinds := layers_with_state(checkpoint.model):
            raise ValueError(f"{refusal}: its {kinds[0]} layers keep a state from token to token")
        text = Text.of(checkpoint.tokenizer())
        weights = _quantized(checkpoint, text, options, stage)
        stage("tracing the model")
        try:
            with compiling:
                decoder = trace_decoder(checkpoint.model, weights)
        except Exception as error:  # The model's own code may fail in any way.
            raise ValueError(f"{refusal}: {_cause_of(error)}") from error
        arrays = _Arrays(stage)
        graph = _with_weights(decoder, arrays, options.quantizes_inputs)
        graph["properties"]["stop_tokens"] = checkpoint.stop_tokens
        graph["notes"] = text.record
        reader = Callback(arrays.read)
        described = json.dumps(graph), arrays.dtypes, arrays.shapes, reader.number
        try:
            handle: Tensor = ranks.call(ops._make_language_model, *described, *ranks.arguments)
        except RuntimeError as error:
            if not str(error).startswith("LanguageModel: "):
                raise
            raise ValueError(refusal + str(error).removeprefix("LanguageModel")) from None
        return handle
