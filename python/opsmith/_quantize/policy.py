"""The format that each weight gets, where the caller has left that open.

docs/quantize.md lists these rules, and the reason for each.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opsmith._number_formats import (
    BYTE_INTEGER_FORMATS,
    FLOAT_FORMATS,
    INTEGER_FORMATS,
    INTEGER_PRODUCTS,
    MX_FORMATS,
    SUB_BYTE_FORMATS,
)
from opsmith._quantize.request import Request
from opsmith._quantize.survey import Site
from opsmith._weights.layout import Scheme

_GROUP_OF_4_BITS = 32
_GROUPS_OF_8_BITS = {"output": 64, "embedding": 64, "convolution": 128}

# Each exception is bounded by its share of the model's weights, and so of its bytes or its work.
_SHARE_IN_16_BITS, _SHARE_IN_8_BITS, _SHARE_WITH_FLOAT_INPUTS = 0.01, 0.25, 0.04

_ENDS = {
    "output": "an output layer's errors go straight into the result",
    "embedding": "a token's row is all that the model knows of it",
}


class Policy:
    def __init__(self, sites: Sequence[Site], request: Request) -> None:
        self._request = request
        sizes = {site: site.weight.numel() for site in sites if not (site.obstacle or site.hazard)}
        convolutions = [site for site in sizes if site.kind == "convolution"]
        self._tiny = _smallest(convolutions, sizes, _SHARE_IN_16_BITS)
        self._small = _smallest(convolutions, sizes, _SHARE_IN_8_BITS)
        # A filter that reads a few channels has too few weights for its errors to average out.
        self._small |= {s for s in convolutions if s.module.in_channels // s.module.groups <= 4}
        self._closing = _closing_layers(sizes)

    def choose(self, site: Site, override: Mapping[str, Any] | None) -> tuple[Scheme, str]:
        """The scheme, and why."""
        changes, reason = self._exception(site)
        options = self._request.options() | changes
        if override is not None:
            options["weights"] = override.get("weights", options["weights"])
            options, reason = _fitting(options) | dict(override), "as overridden"
        if site.kind == "convolution" and options["activations"] and not _per_output(options):
            options["activations"] = None
            reason = "a convolution with groups, offsets or 4 bits takes float activations"
        return self._completed(site, **options), reason

    def _exception(self, site: Site) -> tuple[dict[str, Any], str]:
        """The options in which this weight departs from the body, and why."""
        request = self._request
        if request.calibrated or request.weights in FLOAT_FORMATS:
            return {}, "as asked"
        if site.kind in _ENDS:
            return {"weights": "int8", "activations": None}, _ENDS[site.kind]
        if site in self._closing and request.activations:
            return {"activations": None}, "the last block's inputs have the largest outliers"
        if site.kind != "convolution":
            return {}, "as asked"
        if request.activations and site.module.in_channels == site.module.groups > 1:
            changes = {"activations": None} | (
                {"weights": "int8"} if request.weights in SUB_BYTE_FORMATS else {}
            )
            return (
                changes,
                "integer activations cost a depthwise convolution accuracy, and save no time",
            )
        open_groups = request.group_size is None and request.offsets is None
        if request.activations and _per_output(request.options() | {"weights": "int8"}):
            if request.weights in SUB_BYTE_FORMATS:
                return {"weights": "int8"}, "a convolution's int8 activations need 8-bit weights"
        elif site in self._tiny and open_groups:
            return {"weights": "float16"}, "the smallest convolutions are the most sensitive"
        elif site in self._small and request.weights in SUB_BYTE_FORMATS:
            return {"weights": "int8"}, "a small convolution needs more than 4 bits"
        return {}, "as asked"

    def _completed(
        self, site: Site, weights: str, activations: Any, group_size: Any, offsets: bool | None
    ) -> Scheme:
        # A scale for each output serves the other 8-bit layers, and keeps their sums in integers.
        if weights in SUB_BYTE_FORMATS:
            group = None if weights in MX_FORMATS else _GROUP_OF_4_BITS
        elif weights in INTEGER_FORMATS and not activations:
            group = _GROUPS_OF_8_BITS.get(site.kind)
        else:
            group = None
        if offsets is None:
            grouped = group is not None and (
                weights in SUB_BYTE_FORMATS or _has_groups(group_size or group)
            )
            offsets = grouped and weights in INTEGER_FORMATS
        return Scheme(weights, activations, group if group_size is None else group_size, offsets)


def _smallest(sites: Sequence[Site], sizes: Mapping[Site, int], share: float) -> set[Site]:
    """As many as fit in a share of all the weights. Those of one size are treated alike."""
    chosen: set[Site] = set()
    room = share * sum(sizes.values())
    for size, alike in itertools.groupby(sorted(sites, key=sizes.__getitem__), sizes.__getitem__):
        group = list(alike)
        if (room := room - size * len(group)) < 0:
            break
        chosen.update(group)
    return chosen


def _closing_layers(sizes: Mapping[Site, int]) -> set[Site]:
    """In a deep language model, the feed-forward layers of the last block."""
    body = [site for site in sizes if site.kind == "linear"]
    if not body or not {"embedding", "output"} <= {site.kind for site in sizes}:
        return set()
    block = body[-1].layer.rpartition(".")[0]
    closing = {site for site in body if site.layer.rpartition(".")[0] == block}
    share = sum(sizes[site] for site in closing) / sum(sizes[site] for site in body)
    return closing if share <= _SHARE_WITH_FLOAT_INPUTS else set()


def _has_groups(group_size: Any) -> bool:
    return (group_size[1] if isinstance(group_size, tuple) else group_size) is not None


def _per_output(options: Mapping[str, Any]) -> bool:
    plain = not (options["offsets"] or _has_groups(options["group_size"]))
    return plain and options["weights"] in BYTE_INTEGER_FORMATS


def _fitting(options: dict[str, Any]) -> dict[str, Any]:
    """Without the options of the whole call that one layer's own format cannot take."""
    weights = options["weights"]
    takes = {
        "activations": weights in INTEGER_PRODUCTS,
        "group_size": weights not in FLOAT_FORMATS and weights not in MX_FORMATS,
        "offsets": weights in INTEGER_FORMATS,
    }
    return options | {name: None for name, taken in takes.items() if not taken}


def released_scheme(site: Site, request: Request) -> Scheme:
    """What the same call gave a plain layer in version 0.1.0."""
    weights, activations = request.weights, request.activations
    if site.kind != "convolution":
        return Scheme(weights, activations, request.group_size, bool(request.offsets))
    if request.group_size is not None or request.offsets or (activations and weights != "uint8"):
        weights = "int8"
    return Scheme(weights, activations)
