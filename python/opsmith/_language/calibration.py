"""Quantizes each layer so that its output changes least on sample texts.

The texts go through the model once, all together. A layer's weights are read just before it runs
and dropped just after. It runs with them quantized, so the later layers are fitted to its errors.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsmith._language import quantizing
from opsmith._language.quantizing import Held, holds_experts
from opsmith._language.weights import Coding, Weight
from opsmith._number_formats import INTEGER_FORMATS
from opsmith._ops.library import ops

WINDOW_TOKENS = 512
MOST_WINDOWS = 32

_DAMPING = 0.03
"""This share of the mean square input is added to each, so that few samples are not overfitted."""


class _LastLayerReachedError(Exception):
    """The logits of all the samples would take gigabytes, and nothing reads them."""


def windows_of(samples: Sequence[Sequence[int]], context_length: int) -> Tensor:
    """Rows of equal length, spread evenly over the samples if those have too many tokens."""
    tokens = torch.tensor([token for sample in samples for token in sample], device="cpu")
    if len(tokens) == 0:
        raise ValueError("calibration has no tokens")
    length = min(WINDOW_TOKENS, context_length, len(tokens))
    count = min(-(-len(tokens) // length), MOST_WINDOWS)
    starts = [n * (len(tokens) - length) // max(count - 1, 1) for n in range(count)]
    return torch.stack([tokens[start : start + length] for start in starts])


def _feedback_of(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments of the core's `quantize_with_feedback`. The largest inputs go first, since
    they have the most columns left to make up for them."""
    x = inputs.flatten(0, -2)
    moments = (x.T @ x).double()
    if not moments.isfinite().all():
        raise ValueError("its inputs on the calibration texts are not finite")
    order = moments.diagonal().argsort(descending=True, stable=True)
    moments = moments[order][:, order] / (moments.diagonal().mean() or 1)
    moments.diagonal().add_(_DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments))
    return order, torch.linalg.cholesky(inverse, upper=True).float()


class _Calibrator:
    def __init__(
        self,
        model: Any,
        weights: Mapping[str, Weight],
        formats: Mapping[str, Held],
        stage: Callable[[str], None],
    ) -> None:
        self._model, self._weights, self._stage = model, weights, stage
        self._rounded = quantizing.converted(weights, formats)
        # A matrix that is also looked up would pass errors on that only a product cancels.
        looked_up = model.get_input_embeddings().weight
        self._codings = {
            name: held
            for name, held in formats.items()
            if isinstance(held, Coding)
            and held.format in INTEGER_FORMATS
            and model.get_parameter(name) is not looked_up
        }
        self._fitted: dict[int, Weight] = {}
        self._last: tuple[Tensor, tuple[Tensor, Tensor]] | None = None

    def _fit(self, coding: Coding, values: Tensor, inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        # Query, key and value read one tensor.
        if self._last is None or self._last[0] is not inputs:
            self._last = inputs, _feedback_of(inputs)
        rows, columns = values.shape
        arrays = coding.empty(rows, columns)
        arguments = quantizing.as_arguments(coding, arrays, columns)
        ops._quantize_with_feedback(values, *self._last[1], *arguments)
        return arrays, quantizing.decoded(coding, arrays, columns)

    def _values(self, name: str, inputs: Sequence[Tensor] | None) -> Tensor:
        """`inputs` has those of each expert, or of the one layer."""
        weight = self._weights[name]
        if id(weight) in self._fitted or name not in self._codings or inputs is None:
            values = quantizing.floats_of(self._fitted.get(id(weight), self._rounded[name]))
        else:
            self._stage(f"calibrating {name}")
            if weight.column_order is not None:
                inputs = [x.index_select(-1, weight.column_order) for x in inputs]
            parts = zip(quantizing.floats_of(weight).chunk(len(inputs)), inputs, strict=True)
            try:
                fits = [self._fit(self._codings[name], *part) for part in parts]
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{name} cannot be calibrated: {error}") from None
            arrays = [torch.cat(each) for each in zip(*(fit[0] for fit in fits), strict=True)]
            self._fitted[id(weight)] = dataclasses.replace(self._rounded[name], read=arrays.copy)
            values = torch.cat([fit[1] for fit in fits])
        return values if weight.column_order is None else values[:, weight.column_order.argsort()]

    def _put(self, name: str, inputs: Sequence[Tensor] | None = None) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(path)
        old = getattr(module, attribute)
        values = self._values(name, inputs).to(old.dtype).reshape(old.shape)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(module, attribute, nn.Parameter(values, False) if is_parameter else values)
        return values

    def _before(self, names: Sequence[str], module: Any, arguments: Sequence[Tensor]) -> None:
        if holds_experts(module):
            hidden, choices = arguments[:2]
            inputs = [hidden[(choices == expert).any(1)] for expert in range(module.num_experts)]
            path = names[0].rpartition(".")[0]
            first = self._put(f"{path}.gate_up_proj", inputs)
            inner = [module._apply_gate(x @ own.T) for x, own in zip(inputs, first, strict=True)]
            self._put(f"{path}.down_proj", inner)
            return
        is_last = module is self._model.get_output_embeddings()
        for name in names:
            if not is_last or name in self._codings:
                self._put(name, arguments[:1])
        if is_last:
            raise _LastLayerReachedError

    def _after(self, names: Sequence[str], module: Any, *_: Any) -> None:
        for attribute in (name.rpartition(".")[2] for name in names):
            setattr(module, attribute, nn.Parameter(getattr(module, attribute).to("meta"), False))

    def run(self, windows: Tensor) -> dict[str, Weight]:
        streamed: dict[Any, list[str]] = {}
        for name, weight in self._weights.items():
            module = self._model.get_submodule(name.rpartition(".")[0])
            is_layer = isinstance(module, nn.Linear | nn.Embedding) or holds_experts(module)
            if is_layer and len(weight.shape) == 2:
                streamed.setdefault(module, []).append(name)
            else:
                self._put(name)
        self._model.config._experts_implementation = "eager"
        with contextlib.ExitStack() as hooks, contextlib.suppress(_LastLayerReachedError):
            for module, names in streamed.items():
                before, after = (functools.partial(f, names) for f in (self._before, self._after))
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
            self._model(input_ids=windows, use_cache=False)
        return {
            name: self._fitted.get(id(weight), self._rounded[name])
            for name, weight in self._weights.items()
        }


def calibrated(
    model: Any,
    weights: Mapping[str, Weight],
    formats: Mapping[str, Held],
    windows: Tensor,
    stage: Callable[[str], None],
) -> dict[str, Weight]:
    """The weights in those formats. The ones that are fitted are held in memory, as codes."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if (bad := windows[(windows < 0) | (windows >= vocabulary)]).numel():
        raise ValueError(
            f"calibration has token {int(bad[0])}, but the vocabulary has {vocabulary}"
        )
    with torch.no_grad():
        return _Calibrator(model, weights, formats, stage).run(windows)
