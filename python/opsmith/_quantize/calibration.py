"""The range of each of a model's activations, over sample inputs."""

import inspect
import itertools
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from opsmith import functional
from opsmith._quantize import dataflow
from opsmith._quantize.references import preserved
from opsmith._torch_private import tree_leaves, tree_map_only, version_of

Sample = Tensor | tuple[Any, ...]

# A range may shrink to these shares of the extremes, which trades rare clipping for finer steps.
_SHARES = torch.linspace(1, 0.25, 16)
_KEPT_PER_SAMPLE = 1 << 14
_LIBRARIES = tuple(
    f"{Path(file).parents[up]}/" for file, up in ((torch.__file__, 0), (__file__, 1))
)


class Activation:
    """What is known of one float tensor of the model."""

    def __init__(self, value: Tensor) -> None:
        self.shape, self.dtype, self.contiguous = value.shape, value.dtype, value.is_contiguous()
        self._low, self._high = torch.zeros(()), torch.zeros(())
        self._values, self._weights = torch.zeros(0), torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)
        self.aliased = False
        """Whether it shares memory with another tensor, while one of them is changed in place."""

    def record(self, value: Tensor) -> None:
        flat = value.flatten().float()
        self._low, self._high = self._low.minimum(flat.min()), self._high.maximum(flat.max())
        # The rare large values are kept exactly, and a draw from the others stands for them.
        large = flat.abs() > _SHARES[-1] * torch.maximum(-self._low, self._high)
        parts = [
            self._drawn(part, torch.ones_like(part), _KEPT_PER_SAMPLE)
            for part in (flat[large], flat[~large])
        ]
        values, weights = (
            torch.cat(x) for x in zip((self._values, self._weights), *parts, strict=True)
        )
        self._values, self._weights = self._drawn(values, weights, 16 * _KEPT_PER_SAMPLE)

    def _drawn(self, values: Tensor, weights: Tensor, most: int) -> tuple[Tensor, Tensor]:
        if len(values) <= most:
            return values, weights
        chosen = torch.randint(len(values), (most,), generator=self._generator)
        return values[chosen], weights[chosen] * (len(values) / most)

    @property
    def may_be_codes(self) -> bool:
        # Codes are a copy, which a write through another view would miss.
        return not self.aliased and bool((self._high - self._low).isfinite())

    def quantization(self) -> tuple[float, int]:
        """The one with the least squared error."""

        def error(quantization: tuple[float, int]) -> float:
            restored = functional.quantize(self._values, *quantization).dequantize()
            return float((restored - self._values).double().square() @ self._weights.double())

        ranges = [(float(self._low * share), float(self._high * share)) for share in _SHARES]
        return min((functional.quantization_for(*bounds) for bounds in ranges), key=error)


@dataclass
class Observed:
    traced: fx.GraphModule
    activations: dict[fx.Node, Activation]
    sizes: dict[fx.Node, Any]
    """Numbers and shapes that the model works out, as they were for the first sample."""


class _Recorder(fx.Interpreter):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed.traced)
        self.activations, self.sizes = observed.activations, observed.sizes
        self._sharers: WeakKeyDictionary[Any, list[fx.Node]] = WeakKeyDictionary()
        self._written: list[list[fx.Node]] = []

    def run(self, *args: Any, **kwargs: Any) -> None:
        super().run(*args, **kwargs)
        for node in itertools.chain.from_iterable(self._written):
            if node in self.activations:
                self.activations[node].aliased = True

    def run_node(self, n: fx.Node) -> Any:
        # The interpreter keeps only the values that some later node reads.
        live = [(node, x) for node, v in self.env.items() for x in _writable_tensors(v)]
        versions = [version_of(x) for _, x in live]
        value = super().run_node(n)
        followed = n.all_input_nodes[:1] if dataflow.works_in_place(self.module, n) else []
        for (node, x), version in zip(live, versions, strict=True):
            if version_of(x) != version and (node not in followed or node.op == "get_attr"):
                self._written.append(self._sharers[x.untyped_storage()])
        for x in _writable_tensors(value):
            self._sharers.setdefault(x.untyped_storage(), []).append(n)
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            if n not in self.activations:
                self.activations[n] = Activation(value)
            self.activations[n].record(value)
        elif isinstance(value, int | float | torch.Size):
            self.sizes.setdefault(n, value)
        return value


def _writable_tensors(value: Any) -> list[Tensor]:
    plain = (x for x in tree_leaves(value) if type(x) in (Tensor, torch.nn.Parameter))
    return [x for x in plain if not x.is_inference() and x.layout == torch.strided]


# Outside inference mode, every write to a tensor advances its version.
@torch.inference_mode(False)
@torch.no_grad()
def observe(model: torch.nn.Module, samples: Iterable[Sample]) -> Observed:
    if isinstance(samples, Tensor):
        samples = [samples]
    if any(module.training for module in model.modules()):
        raise ValueError("calibration needs the model in eval mode")
    batches = ((sample,) if isinstance(sample, Tensor) else sample for sample in samples)
    if (first := next(batches, None)) is None:
        raise ValueError("calibration has no samples")
    with preserved(model):
        observed = Observed(_faithful_trace(model, first), {}, {})
        for number, batch in enumerate(itertools.chain([first], batches)):
            if any(isinstance(x, Tensor) and x.isnan().any() for x in batch):
                raise ValueError(f"calibration sample {number} holds a NaN")
            _Recorder(observed).run(*_copied(batch))
    return observed


def _faithful_trace(model: torch.nn.Module, sample: tuple[Any, ...]) -> fx.GraphModule:
    try:
        inspect.signature(model.forward).bind(*sample)
    except TypeError as error:
        raise TypeError(
            f"a calibration sample must be just the model's arguments, with no labels: {error}"
        ) from None
    expected = _copied(model(*_copied(sample)))
    try:
        try:
            torch.testing.assert_close(model(*_copied(sample)), expected, equal_nan=True)
        except AssertionError:
            raise ValueError("its result changes from call to call") from None
        traced = dataflow.trace(model, len(sample))
        torch.testing.assert_close(traced(*_copied(sample)), expected, equal_nan=True)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(_LIBRARIES)]
        place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise ValueError(
            f"calibration needs a model that torch.fx can trace faithfully ({error}{place}); "
            "calibrate its parts one by one, or do without calibration"
        ) from error
    return traced


def _copied(arguments: tuple[Any, ...]) -> Any:
    """A model may change its input in place."""
    return tree_map_only(Tensor, torch.clone, arguments)
