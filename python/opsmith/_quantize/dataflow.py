"""Which of a model's layers feeds which, found by tracing it with `torch.fx`."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from torch import fx, nn

from opsmith._quantize.references import preserved
from opsmith._torch_private import has_call_hooks
from opsmith.nn.quantized_linear import is_conv1d


def is_convolution(layer: nn.Module) -> bool:
    return type(layer) in (nn.Conv2d, nn.ConvTranspose2d) and layer.padding_mode == "zeros"


class _Tracer(fx.Tracer):
    def __init__(self, inputs: list[str]) -> None:
        super().__init__()
        self._inputs = inputs

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        return root_fn, [
            self.root,
            *(self.create_proxy("placeholder", name, (), {}) for name in self._inputs),
        ]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if has_call_hooks(m) or is_conv1d(m) or type(m).__module__.startswith("opsmith."):
            return True
        # An identity is traced through, so that it does not part a convolution from its norm.
        return type(m) is not nn.Identity and super().is_leaf_module(m, module_qualified_name)


def _trace(model: nn.Module) -> fx.GraphModule:
    """With the arguments that have no default. It shares the model's layers."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    needed = sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)
    count = max(needed, 1)
    inputs = [parameters[i].name if i < len(parameters) else f"input_{i}" for i in range(count)]
    # Tracing leaves its constants on the model, and whatever the model stores as it runs.
    with preserved(model):
        return fx.GraphModule(model, _Tracer(inputs).trace(model))


def _traceable_parts(module: nn.Module) -> Iterator[fx.GraphModule]:
    if any(type(inner) is nn.BatchNorm2d for inner in module.modules() if inner is not module):
        try:
            yield _trace(module)
        except Exception:  # Any code may run, and fail in its own way on a symbolic input.
            for child in module.children():
                yield from _traceable_parts(child)


def foldable_norms(
    model: nn.Module, layers: Collection[nn.Module]
) -> dict[nn.Module, nn.BatchNorm2d]:
    """For these convolutions, the batch norms that alone read them in a call with no options."""
    names = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    uses: Counter[nn.Module] = Counter()
    pairs: list[tuple[nn.Module, Any]] = []
    for part in _traceable_parts(model):
        called = {}
        for node in part.graph.nodes:
            if node.op == "call_module":
                called[node] = part.get_submodule(node.target)
                uses[called[node]] += 1
            elif node.op == "get_attr":
                uses[part.get_submodule(node.target.rpartition(".")[0])] += 1
        pairs += [
            (module, called.get(next(iter(node.users))))
            for node, module in called.items()
            if len(node.users) == 1
        ]
    return {
        conv: norm
        for conv, norm in pairs
        if conv in layers
        and is_convolution(conv)
        and type(norm) is nn.BatchNorm2d
        and not norm.training
        and norm.running_mean is not None
        and all(
            uses[module] == names[module] == 1 and not has_call_hooks(module)
            for module in (conv, norm)
        )
    }
