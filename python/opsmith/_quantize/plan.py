"""Decides what becomes of each weight of a model. Nothing here changes the model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from opsmith._quantize.policy import Policy
from opsmith._quantize.request import Request, matches
from opsmith._quantize.survey import Site, is_plain, survey
from opsmith._weights.layout import Layout, Scheme
from opsmith.nn.conv import layout_for


@dataclass(eq=False)
class Decision:
    """For one weight, in all the modules that share it."""

    sites: list[Site]
    reason: str
    request: str
    layout: Layout | None = None
    """None leaves it in float."""
    skipped: bool = False


def decide(model: nn.Module, request: Request, ties: Mapping[str, str] = {}) -> list[Decision]:
    """`ties` gives, by name, the weights that are yet to be tied to others."""
    sites = survey(model)
    if all(site.kind == "other" for site in sites) and not request.overrides:
        raise ValueError("the model contains no linear layer, 2-D convolution or embedding")
    names = [name for site in sites for name in site.names]
    skipped = matches("skip", request.skip, names)
    overridden = matches("overrides", request.overrides, names)
    policy = Policy(sites, request)

    decisions = []
    for group in _sharing(sites, ties, request.calibrated):
        own = [name for site in group for name in site.names]
        overrides = [request.overrides[overridden[name]] for name in own if name in overridden]
        if any(override != overrides[0] for override in overrides):
            raise ValueError(f"overrides gives different formats to {own}, which are one weight")
        override = overrides[0] if overrides else None
        decision = Decision(group, "", request.text(override))
        if kept := [name for name in own if name in skipped]:
            decision.skipped, decision.reason = (
                True,
                f"skip names {kept[0].removesuffix('.weight')}",
            )
        elif overrides and override is None:
            decision.reason = "as overridden"
        else:
            try:
                _choose(decision, request, override, policy)
            except ValueError as error:
                raise ValueError(f"layer {group[0].layer!r}: {error}") from None
        decisions.append(decision)
    return decisions


def _sharing(sites: list[Site], ties: Mapping[str, str], apart: bool) -> list[list[Site]]:
    """The sites of each weight. A calibrated model has a weight of its own in each layer."""
    by_name = {name: site for site in sites for name in site.names}
    groups: dict[Any, list[Site]] = {}
    for site in sites:
        source = by_name.get(ties.get(site.names[0], ""), site)
        key = site if apart or source.parameter is None else id(source.parameter)
        groups.setdefault(key, []).append(site)
    return list(groups.values())


def _choose(
    decision: Decision, request: Request, override: Mapping[str, Any] | None, policy: Policy
) -> None:
    sites = decision.sites
    # The use that needs the most care decides, and a module of unknown kind has no say.
    ranks = ("output", "embedding", "convolution", "linear", "experts", "other")
    site = min(sites, key=lambda site: ranks.index(site.kind))
    obstacle = next((each.obstacle for each in sites if each.obstacle), "")
    if obstacle and override:
        raise ValueError(f"it cannot be quantized, because {obstacle}")
    hazards = [each.hazard for each in sites if each is site or each.kind != "other"]
    if request.calibrated and not is_plain(site.module):
        hazards.append("calibration covers only plain linear layers and convolutions")
    if site.kind == "embedding" and request.weights == "float32":
        hazards.append("packing gains nothing for a lookup")
    decision.reason = obstacle or ("" if override else next(filter(None, hazards), ""))
    if not decision.reason:
        scheme, decision.reason = policy.choose(site, override)
        decision.layout = layout_of(site, scheme, decision.request)


def layout_of(site: Site, scheme: Scheme, request: str) -> Layout:
    if site.kind == "convolution":
        layout = layout_for(site.module, scheme, site.weight.shape)
    else:
        layout = scheme.layout(site.weight.shape, site.order)
    return dataclasses.replace(layout, request=request)
