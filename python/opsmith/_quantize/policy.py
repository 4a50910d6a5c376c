"""The format that each weight gets, where the caller has left that open.

The measurements behind these choices are in docs/performance.md.
"""

from collections.abc import Mapping
from typing import Any

from opsmith._quantize.request import Request
from opsmith._quantize.survey import Site
from opsmith._weights.layout import FLOAT_FORMATS, INTEGER_FORMATS, INTEGER_PRODUCTS, Scheme

GROUP = 32
_FOUR_BITS = ("int4", "uint4", "fp4_e2m1", "mxfp4")
_SMALL_CONVOLUTION = 1 << 18

_NARROW_INPUT = "a small convolution costs few bytes, and its errors reach the most pixels"
_REASONS = {
    "output": "an output layer's errors go straight into the result",
    "embedding": "a token's row is all that the model knows of it",
}


def choose(
    site: Site, request: Request, override: Mapping[str, Any] | None, closes_body: bool
) -> tuple[Scheme, str]:
    """The scheme, and why. `closes_body` says that only the output layer follows this one."""
    options: dict[str, Any] = {
        "weights": request.weights,
        "activations": request.activations,
        "group_size": request.group_size,
        "offsets": request.offsets,
    }
    reason = "as asked"
    sensitive = site.kind in _REASONS and not request.calibrated
    if sensitive and request.weights not in FLOAT_FORMATS:
        options |= {"weights": "int8", "activations": None}
        reason = _REASONS[site.kind]
    elif site.kind == "convolution":
        if request.activations and request.weights != "uint8":
            options["weights"] = "int8"
            if request.weights != "int8":
                reason = "a convolution multiplies int8 activations only by 8-bit weights"
        elif request.weights in _FOUR_BITS and site.weight.numel() <= _SMALL_CONVOLUTION:
            options["weights"], reason = "int8", _NARROW_INPUT
    elif closes_body and request.activations and not request.calibrated:
        options["activations"] = None
        reason = "the input of the body's last layer has the largest outliers"

    if override is not None:
        options = _fitting(options | {"weights": override.get("weights", options["weights"])})
        options, reason = options | dict(override), "as overridden"
    return _completed(site, options, sensitive, reason)


def _fitting(options: dict[str, Any]) -> dict[str, Any]:
    """Without the options of the whole call that one layer's own format cannot take."""
    weights = options["weights"]
    takes = {
        "activations": weights in INTEGER_PRODUCTS,
        "group_size": weights not in FLOAT_FORMATS and not str(weights).startswith("mx"),
        "offsets": weights in INTEGER_FORMATS,
    }
    return options | {name: None for name, taken in takes.items() if not taken}


def _completed(
    site: Site, options: dict[str, Any], sensitive: bool, reason: str
) -> tuple[Scheme, str]:
    weights, activations = options["weights"], options["activations"]
    group_size, offsets = options["group_size"], options["offsets"]
    convolution = site.kind == "convolution"
    if convolution and activations:
        block = group_size if isinstance(group_size, tuple) else (1, group_size)
        if offsets or block[1] is not None or weights not in ("int8", "uint8"):
            activations = None
            reason = "a convolution with groups, offsets or 4 bits takes float activations"
    # A scale for each output serves the 8-bit layers of a body, and lets their sums stay integers.
    fine = weights in INTEGER_FORMATS and (sensitive or convolution) and not activations
    if group_size is None and (fine or weights in _FOUR_BITS) and weights != "mxfp4":
        group_size = GROUP
    if offsets is None:
        offsets = fine or weights in ("int4", "uint4")
    return Scheme(weights, activations, group_size, offsets), reason


def released_scheme(site: Site, request: Request) -> Scheme:
    """What the same call gave a plain layer in version 0.1.0."""
    weights, activations = request.weights, request.activations
    if site.kind != "convolution":
        return Scheme(weights, activations, request.group_size, bool(request.offsets))
    if request.group_size is not None or request.offsets or (activations and weights != "uint8"):
        weights = "int8"
    return Scheme(weights, activations)
