"""Makes `save_pretrained` write a checkpoint that `from_pretrained` knows to be quantized."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from opsmith._quantize.request import Request
from opsmith._transformers.config import METHOD, QuantizationConfig
from opsmith._weights.products import has_codes


def mark_quantized(
    model: nn.Module, request: Request, folded: Mapping[str, str], derived: Sequence[str]
) -> None:
    """Marks each `PreTrainedModel` in `model`, by whose names the layers are given."""
    parts: list[tuple[str, Any]] = [
        (name, part)
        for name, part in model.named_modules()
        if isinstance(part, PreTrainedModel) and any(map(has_codes, part.parameters()))
    ]
    _unshare_configs(model, [part.config for _, part in parts])
    # A model and its base share a configuration, in which the outer one has the last word.
    for path, part in reversed(parts):
        earlier = vars(part.config).get("quantization_config")
        earlier = earlier.to_dict() if hasattr(earlier, "to_dict") else earlier or {}
        earlier = earlier if earlier.get("quant_method") == METHOD else {}
        own = {name: _within(part, path, name) for name in (*folded, *folded.values(), *derived)}
        part.config.quantization_config = QuantizationConfig(
            **request.options(),
            skip=request.skip,
            overrides=request.overrides,
            folded=earlier.get("folded", {})
            | {own[c]: own[n] for c, n in folded.items() if own[c]},
            derived=sorted({*earlier.get("derived", ()), *filter(None, map(own.get, derived))}),
        ).to_dict()
        # Converting to a publisher's layout splits and joins float tensors, which codes are not.
        part._weight_conversions = []


def _within(part: Any, path: str, name: str) -> str:
    """The name within the part, if any, less its base's prefix, which another head may lack."""
    if path and not name.startswith(path + "."):
        return ""
    return name.removeprefix(path + ".").removeprefix(part.base_model_prefix + ".")


def _unshare_configs(model: nn.Module, configs: list[Any]) -> None:
    """Float models that were built from the same configuration must not be marked with this one."""
    copies: dict[int, Any] = {}
    copy.deepcopy(configs, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if hasattr(value, "to_diff_dict") and id(value) in copies:
                vars(module)[name] = copies[id(value)]
