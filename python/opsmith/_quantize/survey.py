"""Finds a model's weights, and what each is for."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from opsmith._quantize.references import Held
from opsmith._weights import derived, stored
from opsmith._weights.layout import Order
from opsmith._weights.tensor import QuantizedWeight
from opsmith.nn.quantized_linear import is_conv1d, is_conv1d_class

Kind = Literal["linear", "output", "convolution", "embedding", "experts", "other"]

_OUTPUT_NAMES = {"lm_head", "head", "heads", "classifier", "score", "logits"}
# Layers inside blocks have these names too, so they mark an output layer only at the top.
_TOP_OUTPUT_NAMES = {"fc", "out", "output", "decoder", "last_linear"}
_ROUTER = re.compile(r"(^|_)(gate|router|gating)$|^w?g$")
_NOT_TOKENS = re.compile(r"(^|_)(pos|positions?|positional|wpe|type|relative|rel|bias)(_|$)")
_TASK_HEAD = re.compile(r"(classifier|(^|\.)score|(^|\.)qa_outputs)\.")
_ADAPTER = re.compile(r"(^|\.)(lora_\w+|prompt_encoder|modules_to_save)\.")


@dataclass(eq=False)
class Site:
    """One weight of one module. A tied weight has a site in each module that holds it."""

    names: list[str]
    """Those of the weight in the model. A module that is registered twice gives it two."""
    module: Any
    attribute: str
    kind: Kind
    order: Order = "rows"
    obstacle: str = ""
    """Why it cannot be quantized."""
    hazard: str = ""
    """Why it is not quantized unless the caller asks for it by name."""

    @property
    def layer(self) -> str:
        return self.names[0].removesuffix(".weight")

    @property
    def parameter(self) -> Any:
        """None if the module derives the weight from other parameters."""
        return dict(self.module._parameters.items()).get(self.attribute)

    @property
    def weight(self) -> Tensor:
        weight: Tensor = derived.current(self.module, self.attribute)
        return weight


def is_plain(layer: nn.Module) -> bool:
    """Whether the layer is known to compute just a product or a 2-D convolution."""
    kind = parametrize.type_before_parametrizations(layer)
    if kind in (nn.Conv2d, nn.ConvTranspose2d):
        return layer.padding_mode == "zeros" and "forward" not in vars(layer)
    return (kind is nn.Linear or is_conv1d_class(kind)) and "forward" not in vars(layer)


def survey(model: nn.Module) -> list[Site]:
    """Every float tensor with two axes or more, in the order of the modules."""
    paths: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, parametrize.ParametrizationList):
            paths.setdefault(module, []).append(path)
    sites = [
        Site([f"{path}.{name}".lstrip(".") for path in paths[module]], module, name, *purpose)
        for module in paths
        for name, *purpose in _weights_of(module)
    ]
    _mark_outputs(model, sites)
    adapters, held = set(_adapters(model)), Held(model)
    embeds = any(site.kind == "embedding" for site in sites)
    for site in sites:
        site.obstacle = site.obstacle or _obstacle(site, held)
        if site.module in adapters or _ADAPTER.search(site.names[0]):
            site.hazard = "it belongs to an adapter, which may be trained"
        elif embeds and _TASK_HEAD.search(site.names[0]):
            site.hazard = (
                "it is a text model's task head, which is small, and which adapters retrain"
            )
        else:
            site.hazard = _hazard(model, site)
    return sites


def _weights_of(module: nn.Module) -> Iterator[tuple[Any, ...]]:
    """The name of each, its kind, and if need be its order and obstacle."""
    listed = {"weight", *derived.sources(module)}
    if isinstance(module, nn.Linear) or is_conv1d(module):
        yield "weight", "linear", "columns" if is_conv1d(module) else "rows"
    elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        yield "weight", "convolution", "transposed_filters" if module.transposed else "filters"
    elif isinstance(module, nn.Embedding):
        yield "weight", "embedding"
    else:
        listed = set()
    for name, weight in module._parameters.items():
        if weight is None or name in listed or nn.parameter.is_lazy(weight) or weight.dim() < 2:
            continue
        if isinstance(module, nn.MultiheadAttention) and name.endswith("proj_weight"):
            yield name, "linear"
        elif (
            _holds_experts(module)
            and "bias" not in name
            and weight.dim() == _most_axes(module) <= 3
        ):
            yield name, "experts", "columns" if _transposes_experts(module, weight) else "rows"
        else:
            yield name, "other", "rows", "" if weight.dim() <= 3 else "it is not a matrix"


def _most_axes(module: nn.Module) -> int:
    return max((parameter.dim() for parameter in module.parameters(recurse=False)), default=0)


def _holds_experts(module: nn.Module) -> bool:
    name = type(module).__name__
    if re.search("Rout|Gat(e|ing)", name):
        return False
    return "Expert" in name or (hasattr(module, "num_experts") and _most_axes(module) == 3)


def _transposes_experts(module: nn.Module, weight: Tensor) -> bool:
    """A wrong guess costs only speed: the product then gets dequantized weights."""
    if hasattr(module, "is_transposed") or weight.dim() == 2:
        return bool(getattr(module, "is_transposed", False))
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and not {"linear", "T", "mT", "t", "transpose"} & set(code.co_names)


def _declared(model: nn.Module, *accessors: str) -> Iterator[nn.Module]:
    """What the models of `transformers` and `timm` answer when asked for one of their layers."""
    for module in model.modules():
        for accessor in accessors:
            if hasattr(type(module), accessor):
                try:
                    layer = getattr(module, accessor)()
                except (AttributeError, NotImplementedError):
                    continue
                yield from layer.modules() if isinstance(layer, nn.Module) else ()


def _mark_outputs(model: nn.Module, sites: list[Site]) -> None:
    declared = set(_declared(model, "get_output_embeddings", "get_classifier"))
    linear = [site for site in sites if site.kind == "linear" and site.attribute == "weight"]
    vocabularies = {site.module.num_embeddings for site in sites if site.kind == "embedding"}
    for site in linear:
        last = site is linear[-1] and (
            site.layer in _TOP_OUTPUT_NAMES
            or bool(_OUTPUT_NAMES & set(site.layer.split(".")))
            # A projection back to a model's width can match a table of positions by chance.
            or getattr(site.module, "out_features", 0) in vocabularies - _widths(sites)
        )
        if last or site.module in declared:
            site.kind = "output"


def _widths(sites: list[Site]) -> set[int]:
    return {site.module.embedding_dim for site in sites if site.kind == "embedding"}


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT's layers list the members that hold their adapters."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(holder := module._modules.get(name), nn.Module):
                yield from holder.modules()


def _obstacle(site: Site, held: Held) -> str:
    weight = site.parameter
    if isinstance(site.module, torch.jit.ScriptModule):
        return "it belongs to a TorchScript module"
    if weight is None:
        fixed = is_plain(site.module) and derived.is_fixed(site.module)
        return "" if fixed else "the layer computes its weight anew for each call"
    if nn.parameter.is_lazy(weight):
        return "the layer is lazy, and has not been called yet"
    if type(weight) not in (nn.Parameter, Tensor, QuantizedWeight):
        return f"it is a {type(weight).__name__}"
    if not weight.is_floating_point() or weight.dtype.itemsize == 1 or weight.is_sparse:
        return f"it holds {'sparse values' if weight.is_sparse else weight.dtype}"
    if held.shares_memory(weight):
        return "the model also keeps it, or a view of it, in a list, closure or attribute"
    if weight.is_meta and hasattr(site.module, "_hf_hook"):
        return "it is offloaded"
    if weight.numel() == 0:
        return "it is empty"
    if site.kind not in ("other", "experts") and weight.dim() != 2 + 2 * (
        site.kind == "convolution"
    ):
        return f"it has shape {list(weight.shape)}, which is not its class's"
    companions = (site.attribute + suffix for suffix in stored.SUFFIXES if suffix)
    if taken := [name for name in companions if isinstance(getattr(site.module, name, 0), Tensor)]:
        return f"the layer already has a {min(taken)}, and its checkpoint would need that name"
    if getattr(site.module, "max_norm", None) is not None:
        return "max_norm rewrites its rows as they are read"
    return ""


def _hazard(model: nn.Module, site: Site) -> str:
    path = site.names[0].split(".")[:-1]
    if site.kind == "embedding":
        if _NOT_TOKENS.search("".join(path[-1:])) or "Position" in type(site.module).__name__:
            return "it embeds positions or types, which are few, and which every token reads"
        return "its rows are too short to gain" if site.module.embedding_dim < 16 else ""
    # A router may be a layer, or a module around one.
    for end in (len(path), len(path) - 1):
        if end > 0 and _ROUTER.search(path[end - 1]):
            siblings = model.get_submodule(".".join(path[: end - 1])).named_children()
            if any("expert" in name or _holds_experts(module) for name, module in siblings):
                return "it routes tokens to experts, where a small error changes the choice"
    if site.kind == "other":
        return f"no kernel is known to serve this weight of {type(site.module).__name__}"
    return ""
