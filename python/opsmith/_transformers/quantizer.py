"""What `from_pretrained` calls. Each weight is packed as it is read, one at a time."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from opsmith import _quantize
from opsmith import _torch_private as private
from opsmith._quantize.plan import decide
from opsmith._quantize.survey import survey
from opsmith._transformers.config import METHOD, QuantizationConfig
from opsmith._weights import derived, stored
from opsmith._weights.contents import Contents
from opsmith._weights.layout import Layout
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight

register_quantization_config(METHOD)(QuantizationConfig)


class _Quantize:
    """Turns each float weight that has a layout into codes."""

    def __init__(self, layouts: dict[str, Layout]) -> None:
        self._layouts = layouts

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        made = dict(tensors)
        for name in tensors.keys() & self._layouts.keys():
            weight = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            # `transformers` itself reports a weight of the wrong shape.
            if weight.shape == self._layouts[name].shape:
                contents = Contents.quantized(weight, self._layouts[name])
                made[name] = QuantizedWeight._parameter(contents, weight.dtype)
        return made


class _Assemble:
    """Turns the entries of one weight into that weight. A float one passes through."""

    supports_many_to_many = False
    dtype: torch.dtype | None = None
    """The one that `transformers` wants the weight to have."""

    def __init__(self, attribute: str) -> None:
        self.suffixes = {rf"(?<!\w){attribute}{end}$": end for end in stored.SUFFIXES}
        """By the pattern that finds each entry."""

    def convert(
        self, tensors: dict[str, Any], *, full_layer_name: str, model: Any, **_: Any
    ) -> dict[str, Any]:
        key = full_layer_name
        entries = {key + self.suffixes[pattern]: given[0] for pattern, given in tensors.items()}
        if key + stored.FORMAT not in entries:
            layer = model.get_submodule(key.rpartition(".")[0])
            if not all(hasattr(layer, name.rpartition(".")[2]) for name in entries):
                raise ValueError(f"{key}{stored.FORMAT} is missing")
            return {n: x.to(self.dtype) if x.is_floating_point() else x for n, x in entries.items()}
        layout = stored.recorded_layout(entries[key + stored.FORMAT])
        contents = stored.contents_of(key, layout, entries)
        return {key: QuantizedWeight._parameter(contents, self.dtype or torch.float32)}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not hasattr(HfQuantizer, "get_new_dtype"):
            raise RuntimeError("loading with opsmith needs a newer release of transformers")
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if places - {"cpu"}:
            raise ValueError(
                f"opsmith's layers run on the CPU, but device_map has {sorted(places)}"
            )

    def update_device_map(self, device_map: Any) -> None:
        """Every weight goes to the CPU, so there is nothing to place."""

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._layouts: dict[str, Layout] = {}
        if self.pre_quantized:
            _match_structure(model, self.quantization_config)
            return
        for decision in decide(
            model, self.quantization_config.request(), model.all_tied_weights_keys
        ):
            for site in decision.sites:
                # A convolution waits for its batch norm, and a derived weight for its sources.
                if decision.layout and site.kind != "convolution" and site.parameter is not None:
                    self._layouts |= dict.fromkeys(site.names, decision.layout)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._layouts

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        from transformers.core_model_loading import WeightConverter

        if not self.pre_quantized:
            return conversions
        # A quantized checkpoint has the model's own names and tensors, which must not be converted.
        keys = list(model.state_dict())
        kept = [
            each
            for each in conversions
            if not isinstance(each, WeightConverter)
            and all(each.rename_source_key(key)[0] == key for key in keys)
        ]
        steps = {site.attribute: _Assemble(site.attribute) for site in survey(model)}
        return kept + [WeightConverter(list(s.suffixes), name, [s]) for name, s in steps.items()]

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        for operation in getattr(converter, "operations", ()):
            if isinstance(operation, _Assemble):
                # Scales must be read as they are stored.
                operation.dtype = dtype
                return None
        return super().get_new_dtype(converter, param, dtype)

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self._layouts)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        request = self.quantization_config.request()
        if self.pre_quantized:
            # The checkpoint has settled every format, and its patterns may name another head.
            request = dataclasses.replace(request, skip=(), overrides=None)
        decisions = decide(model, request)
        for decision in decisions:
            weight = decision.sites[0].parameter
            if has_codes(weight):
                if decision.layout is None or not decision.layout.reads_like(
                    weight._contents.layout
                ):
                    decision.reason = "as in the checkpoint"
                decision.request, decision.layout = weight._contents.layout.request, None
            elif decision.layout and self.pre_quantized:
                decision.layout, decision.reason = None, "the checkpoint holds it in float"
            elif weight is not None and not getattr(weight, "_is_hf_initialized", False):
                decision.layout, decision.reason = None, "it is new, and has yet to be trained"
        config = self.quantization_config.to_dict()
        model.config.quantization_config = config if self.pre_quantized else None
        _quantize.carry_out(model, self.quantization_config.request(), decisions)
        # These marks would make `transformers` refuse `half()`, and ignore a given `state_dict`.
        for mark in ("hf_quantizer", "is_quantized", "quantization_method"):
            delattr(model, mark)
        # With this one, some architectures compute differently from the model that was saved.
        for module in model.modules():
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)


def _match_structure(model: Any, config: QuantizationConfig) -> None:
    """Gives a model on the meta device the layers that the quantized one had."""

    def find(name: str) -> str | None:
        return next((n for n in (name, f"{model.base_model_prefix}.{name}") if n in modules), None)

    modules = dict(model.named_modules())
    for conv, norm in (map(find, pair) for pair in config.folded.items()):
        if conv and norm:
            modules[conv].bias = nn.Parameter(
                modules[conv].weight.new_empty(modules[conv].out_channels)
            )
            model.set_submodule(norm, nn.Identity())
    for name in filter(None, map(find, config.derived)):
        twin = private.shallow_copy(modules[name])
        weight = derived.current(twin, "weight")
        derived.forget_derivation(twin)
        twin.weight = nn.Parameter(weight)
        model.set_submodule(name, twin)
