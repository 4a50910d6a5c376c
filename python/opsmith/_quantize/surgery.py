"""Carries out a plan: quantizes the weights first, and only then changes the model."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from opsmith import _torch_private as private
from opsmith._quantize import encoder, policy
from opsmith._quantize.plan import Decision, layout_of
from opsmith._quantize.references import Held
from opsmith._quantize.request import Request
from opsmith._quantize.survey import Site, is_plain
from opsmith._weights import checkpoint, derived
from opsmith._weights.contents import Contents
from opsmith._weights.layout import Layout
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight
from opsmith.nn import conv
from opsmith.nn._packed import PackedLayer, frozen_copy
from opsmith.nn.quantized_linear import QuantizedLinear, is_conv1d


class Surgery:
    """Holds a changed copy of each module that needs one."""

    def __init__(
        self,
        model: nn.Module,
        request: Request,
        decisions: Sequence[Decision],
        norms: Mapping[nn.Module, nn.BatchNorm2d],
    ) -> None:
        """`norms` has the batch norm to fold into each convolution."""
        self._model, self._request, self._norms = model, request, norms
        self._holders = Counter(
            id(tensor) for module in model.modules() for tensor in module._parameters.values()
        )
        self._held = Held(model)
        self._tied_biases: list[Tensor] = []
        self.twins: dict[nn.Module, nn.Module] = {
            norm: nn.Identity().train(norm.training) for norm in norms.values()
        }
        for decision in decisions:
            try:
                self._prepare(decision)
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"layer {decision.sites[0].layer!r}: {error}") from None

    def commit(self) -> None:
        """A layer that changes its class is replaced, so the float one stays whole for any other
        model that has it. Other modules are changed in place, and so are layers that the model
        could still reach after they were replaced."""
        for name, module in list(self._model.named_modules(remove_duplicate=False)):
            if (twin := self.twins.get(module)) is None:
                continue
            if name and type(twin) is not type(module) and module not in self._held.modules:
                self._model.set_submodule(name, twin)
            else:
                private.overwrite(module, twin)
        for module in self._model.modules():
            if isinstance(module, nn.TransformerEncoder) and any(
                map(has_codes, module.parameters())
            ):
                encoder.leave_fused_path(module)
        for bias in self._tied_biases:
            bias.requires_grad_(False)

    def _twin(self, module: nn.Module) -> Any:
        if module not in self.twins:
            self.twins[module] = private.shallow_copy(module)
        return self.twins[module]

    def _prepare(self, decision: Decision) -> None:
        first = decision.sites[0]
        weight = first.parameter
        if has_codes(weight):
            # An earlier call quantized it, or a loader did, which leaves the layer to this one.
            sites = [
                site
                for site in decision.sites
                if not isinstance(site.module, PackedLayer)
                and site.attribute not in checkpoint.notes_of(site.module)
            ]
        else:
            sites = decision.sites
            weight = decision.layout and self._quantized(first, decision.layout)
        for site in sites:
            if weight is None and site.kind == "other":
                continue
            twin = self._twin(site.module)
            if weight is not None:
                self._install(site, twin, weight)
            checkpoint.manage(
                twin, {site.attribute: self._note(site, decision, weight is not None)}
            )

    def _quantized(self, site: Site, layout: Layout) -> Tensor:
        values = site.weight
        dtype = values.dtype
        if site.module in self._norms:
            values = conv.folded(site.module, self._norms[site.module])[0]
        was_folded = type(site.parameter) is QuantizedWeight and values._contents.layout.folded  # type: ignore[attr-defined]
        layout = dataclasses.replace(layout, folded=site.module in self._norms or was_folded)
        weight: Tensor = QuantizedWeight._parameter(Contents.quantized(values, layout), dtype)
        return weight

    def _note(self, site: Site, decision: Decision, quantized: bool) -> checkpoint.Note:
        layer = site.module
        note = checkpoint.Note(quantized, decision.reason, decision.request, None)
        if parametrize.is_parametrized(layer):
            if decision.layout is not None and site.parameter is None:
                note.parametrization = copy.deepcopy(layer.parametrizations["weight"]).to("meta")
            return note
        earlier = checkpoint.notes_of(layer).get(site.attribute)
        left_out = decision.skipped or (site.obstacle and site.parameter is not None)
        if earlier and earlier.released:
            note.released = earlier.released
        elif site.attribute == "weight" and is_plain(layer) and not left_out:
            released = layout_of(site, policy.released_scheme(site, self._request), note.request)
            note.released = dataclasses.replace(released, folded=layer in self._norms)
        return note

    def _install(self, site: Site, twin: Any, weight: Tensor) -> None:
        layer = site.module
        if site.parameter is None:
            derived.forget_derivation(twin)
        twin._parameters[site.attribute] = weight
        if site.attribute != "weight" or not is_plain(layer):
            return
        twin.__class__ = _class_for(layer)
        if is_conv1d(layer):
            twin.in_features, twin.out_features = weight.shape
        if layer in self._norms:
            bias = conv.folded(layer, self._norms[layer])[1].to(weight.dtype)
            twin._parameters["bias"] = frozen_copy(bias)
        elif (bias := twin._parameters.get("bias")) is None:
            return
        elif bias.requires_grad and site.parameter is not None and not site.parameter.requires_grad:
            # A bias that trains beside a frozen weight was chosen to, as PEFT can.
            return
        elif self._holders[id(bias)] == 1 and not self._held.shares_memory(bias):
            twin._parameters["bias"] = frozen_copy(bias)
        else:
            self._tied_biases.append(bias)


@contextmanager
def undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Gives every module its class and members back, if the block raises."""
    modules = {module: private.shallow_copy(module) for module in model.modules()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        yield
    except BaseException:
        for module, before in modules.items():
            private.overwrite(module, before)
        for parameter in trained:
            parameter.requires_grad_()
        raise


def _class_for(layer: nn.Module) -> type:
    if is_conv1d(layer):
        from opsmith.nn._conv1d import QuantizedConv1D

        return QuantizedConv1D
    if isinstance(layer, nn.Linear):
        return QuantizedLinear
    return conv.ConvTranspose2d if layer.transposed else conv.Conv2d
