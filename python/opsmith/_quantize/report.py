"""What each weight of a model has become, and why."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from opsmith._quantize.survey import Site, survey
from opsmith._weights import checkpoint
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight


@dataclass(frozen=True)
class WeightReport:
    name: str
    """The layer's, or the parameter's if that is not called `weight`."""
    format: str
    """As `weights=` spells it. For a weight that stayed in float, its dtype."""
    quantized: bool
    scheme: str
    """The format with its groups, offsets and activations, in words."""
    reason: str
    bytes_before: int
    bytes_after: int
    tied_to: str | None = None
    """The earlier weight that this one is. It then counts no bytes."""


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Iterate over it, or index it by name. Printing it joins the rows of repeated blocks."""

    weights: tuple[WeightReport, ...]
    bytes_before: int
    """Both totals also count biases, norms and saved buffers."""
    bytes_after: int

    def __iter__(self) -> Iterator[WeightReport]:
        return iter(self.weights)

    def __getitem__(self, name: str) -> WeightReport:
        return {weight.name: weight for weight in self.weights}[name]

    def __repr__(self) -> str:
        alike: dict[tuple[str, ...], list[WeightReport]] = {}
        for weight in self.weights:
            pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", weight.name)
            reason = f"tied to {weight.tied_to}" if weight.tied_to else weight.reason
            alike.setdefault((pattern, weight.scheme, reason), []).append(weight)
        rows = [["weight", "format", "before", "after", "why"]]
        for (pattern, scheme, reason), group in alike.items():
            name = group[0].name if len(group) == 1 else f"{pattern} ({len(group)})"
            sizes = sum(w.bytes_before for w in group), sum(w.bytes_after for w in group)
            rows.append([name, scheme, *map(_size, sizes), reason])
        rows.append(["whole model", "", _size(self.bytes_before), _size(self.bytes_after), ""])
        a, b, c, d = (max(len(row[column]) for row in rows) for column in range(4))
        return "\n".join(
            f"{name:{a}}  {scheme:{b}}  {before:>{c}}  {after:>{d}}  {why}".rstrip()
            for name, scheme, before, after, why in rows
        )


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _bytes(tensor: Any) -> tuple[int, int]:
    """As floats, and as it is."""
    floats = tensor.numel() * tensor.dtype.itemsize
    return floats, tensor._contents.nbytes if type(tensor) is QuantizedWeight else floats


def _reason(site: Site) -> str:
    note = checkpoint.notes_of(site.module).get(site.attribute)
    if has_codes(site.parameter):
        folded = "; with a batch norm folded in" if site.parameter._contents.layout.folded else ""
        return (note.reason if note and note.quantized else "it came quantized") + folded
    if type(site.parameter) is QuantizedWeight or (note and note.quantized):
        return "it was written to or replaced after it was quantized"
    return note.reason if note else site.obstacle or site.hazard or "it has not been quantized"


def quantization_report(model: nn.Module) -> QuantizationReport:
    """Lists each weight with two axes or more: its format, why it has that one, and its bytes."""
    weights = []
    first_names: dict[Any, str] = {}
    for site in survey(model):
        weight: Any = site.parameter if site.parameter is not None else site.weight
        tied_to = first_names.setdefault(
            id(weight) if site.parameter is not None else site, site.layer
        )
        counted = tied_to == site.layer and not nn.parameter.is_lazy(weight)
        format = weight.format if has_codes(weight) else str(weight.dtype).removeprefix("torch.")
        weights.append(
            WeightReport(
                site.layer,
                format,
                has_codes(weight),
                str(weight._contents.layout) if has_codes(weight) else format,
                _reason(site),
                *(_bytes(weight) if counted else (0, 0)),
                None if tied_to == site.layer else tied_to,
            )
        )
    saved = {id(t): t for t in model.state_dict(keep_vars=True).values() if isinstance(t, Tensor)}
    sizes = [_bytes(tensor) for tensor in saved.values() if not nn.parameter.is_lazy(tensor)]
    return QuantizationReport(tuple(weights), sum(s[0] for s in sizes), sum(s[1] for s in sizes))
