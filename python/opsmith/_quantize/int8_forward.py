"""A model's `forward`, rewritten to pass 8-bit codes from layer to layer."""

import inspect
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from opsmith import functional
from opsmith._epilogue import Clamp
from opsmith._number_formats import SIGNED_BYTE_FORMATS
from opsmith._ops.library import ops
from opsmith._quantize import int8_steps as steps
from opsmith._quantize.assumptions import Assumptions
from opsmith._quantize.calibration import Observed
from opsmith._quantize.dataflow import works_in_place
from opsmith._quantize.program import Program
from opsmith._torch_private import has_call_hooks, tangents_are_possible, tree_leaves, tree_map_only
from opsmith.functional._operands import Quantization
from opsmith.nn.conv import Conv2d
from opsmith.nn.quantized_linear import QuantizedLinear

_BUFFER = "activation_quantizations"


class Int8Forward:
    """The quantizations are its program's first argument, so a `state_dict` can change them."""

    assumptions: Assumptions | None = None

    def __init__(
        self, program: Program, inputs: list[str], quantizations: list[Quantization]
    ) -> None:
        self.program, self.inputs, self.quantizations = program, inputs, quantizations

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        named = self.inputs[len(arguments) :]
        if len(arguments) > len(self.inputs) or sorted(keywords) != sorted(named):
            raise TypeError(
                f"the model takes only the arguments it was calibrated with: {self.inputs}"
            )
        inputs = [*arguments, *[keywords[name] for name in named]]
        if torch.compiler.is_compiling():
            # A recorded program would leave gradients switched off, if it raised inside `no_grad`.
            results = self.program(self.quantizations, *inputs)
            results = tree_map_only(Tensor, lambda result: result.detach(), results)
        else:
            if self.assumptions is not None:
                self.assumptions.check()
            with torch.no_grad():
                results = self.program(self.quantizations, *inputs)
        dual = not torch.compiler.is_dynamo_compiling() and tangents_are_possible()
        if dual or torch.is_grad_enabled():
            for x in tree_leaves(inputs):
                if isinstance(x, Tensor) and (dual or x.requires_grad):
                    results = tree_map_only(
                        Tensor, partial(ops._calibrated_model, input=x), results
                    )
        return results

    # `torch.export` takes a model's `forward` for a function.
    __code__ = __call__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self.inputs])

    def install(self, model: nn.Module) -> None:
        if not isinstance(vars(model).get("forward"), Int8Forward):
            model.register_load_state_dict_post_hook(_read_quantizations)
        vars(model)["forward"], self.assumptions = self, Assumptions(model)
        # As bits, which casting the model to another float type leaves alone.
        table = torch.tensor(self.quantizations, dtype=torch.float32).view(-1, 2)
        model.register_buffer(_BUFFER, table.view(torch.int32))


def _read_quantizations(model: Any, _: Any) -> None:
    table = model.get_buffer(_BUFFER).view(torch.float32).tolist()
    model.forward.quantizations = [(scale, int(zero_point)) for scale, zero_point in table]


def build(
    model: nn.Module, observed: Observed, replacements: Mapping[nn.Module, nn.Module]
) -> Int8Forward:
    """Leaves the model as it is."""
    root = observed.traced
    for node in list(root.graph.find_nodes(op="call_module")):
        layer = replacements.get(old := model.get_submodule(node.target), old)
        if type(layer) is type(old):
            continue
        if isinstance(layer, nn.Identity):  # A folded batch norm.
            conv = node.all_input_nodes[0]
            observed.activations[conv] = observed.activations[node]
            node.replace_all_uses_with(conv)
            root.graph.erase_node(node)
        else:
            root.set_submodule(node.target, layer)
    rewriter = _Rewriter(observed)
    for node in root.graph.nodes:
        rewriter.add(node)
    inputs = [str(node.target) for node in root.graph.find_nodes(op="placeholder")]
    return Int8Forward(Program(root, rewriter.graph, model), inputs, rewriter.quantizations)


class _Rewriter:
    """Each old node has floats, codes or both. It gains the other form when a user needs it."""

    def __init__(self, observed: Observed) -> None:
        self.root = observed.traced
        self.activations = {
            node: seen for node, seen in observed.activations.items() if seen.may_be_codes
        }
        self.sizes = observed.sizes
        self.graph = fx.Graph()
        self.table = self.graph.placeholder("quantizations")
        self.quantizations: list[Quantization] = []
        self.floats: dict[fx.Node, fx.Node] = {}
        self.codes: dict[fx.Node, fx.Node] = {}
        # Codes that only lead back to floats would cost accuracy and buy nothing.
        self.coded: set[fx.Node] = set()
        for node in reversed(self.root.graph.nodes):
            readers = (user in self.coded or self._layer(user) for user in node.users)
            if any(readers) and self._can_give_codes(node):
                self.coded.add(node)

    def add(self, node: fx.Node) -> None:
        if node in self.codes:  # A clamp that the step before it took in.
            return
        inputs = [given for given in node.all_input_nodes if given in self.activations]
        layer, fed_codes = self._layer(node), any(given in self.codes for given in inputs)
        if steps.asks_for_shape(node) and fed_codes:
            tensor = self.graph.call_function(getattr, (self.codes[inputs[0]], "codes"))
            self.floats[node] = self.graph.node_copy(
                node, lambda n: tensor if n is inputs[0] else self.floats[n]
            )
        elif node in self.coded and (layer or fed_codes):
            self._add_coded(node)
        else:
            self.floats[node] = self.graph.node_copy(node, self._as_floats)
        if inputs and works_in_place(self.root, node):
            for forms in (self.floats, self.codes):
                forms.pop(inputs[0], None)
                if node in forms:
                    forms[inputs[0]] = forms[node]

    def _layer(self, node: fx.Node) -> Any:
        if (
            node.op != "call_module"
            or len(node.args) != 1
            or node.kwargs
            or node.args[0] not in self.activations
        ):
            return None
        layer: Any = self.root.get_submodule(str(node.target))
        fits = isinstance(layer, QuantizedLinear) or (
            isinstance(layer, Conv2d) and len(self.activations[node.all_input_nodes[0]].shape) == 4
        )
        # A layer's hooks run only if it is called as a module, on floats.
        if (
            not fits
            or has_call_hooks(layer)
            or layer.weights not in SIGNED_BYTE_FORMATS
            or not layer.activations
        ):
            return None
        return layer if layer.weight._contents.layout.per_output else None

    def _step(self, node: fx.Node) -> tuple[steps.Step, tuple[Any, ...], dict[str, Any]] | None:
        """The function that takes the node's place, with its arguments, but for `output`."""
        if node.op not in ("call_function", "call_method"):
            return None
        keywords = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        if bounds := steps.clamp_of(node):
            return functional.clamp, (node.args[0], *bounds), {}
        if method := steps.MOVING.get(node.target):
            return steps.moved, (node.args[0], method, *node.args[1:]), keywords
        step = steps.COMPUTING.get(node.target) or steps.KEEPING.get(node.target)
        return step and (step, node.args, keywords)

    def _can_give_codes(self, node: fx.Node) -> bool:
        """Whether a step takes these arguments is left to the step, which is tried on zeros."""
        if node not in self.activations or (found := self._step(node)) is None:
            return node in self.activations and self._layer(node) is not None

        def stand_in(given: fx.Node) -> Any:
            if given in self.activations:
                return functional.Quantized(
                    torch.zeros(self.activations[given].shape, dtype=torch.int8), 1, 0
                )
            return self.sizes[given]

        step, arguments, keywords = found
        more = {"output": (1, 0)} if _computes(step) else {}
        try:
            made = step(*fx.map_arg(arguments, stand_in), **fx.map_arg(keywords, stand_in), **more)
        except (KeyError, TypeError, ValueError, RuntimeError):
            return False
        return bool(made.codes.shape == self.activations[node].shape)

    def _add_coded(self, node: fx.Node) -> None:
        last, clamp = self._fused_clamp(node)
        if layer := self._layer(node):
            x, output = self._as_codes(node.all_input_nodes[0]), self._quantization(last)
            layer.fit_scales_(x.meta["scale"], output.meta["scale"])
            step: steps.Step = steps.convolve if isinstance(layer, Conv2d) else steps.linear
            made = self._call(step, self.graph.get_attr(str(node.target)), x, output, clamp)
        else:
            found: Any = self._step(node)
            step = found[0]
            arguments, keywords = (fx.map_arg(given, self._as_codes) for given in found[1:])
            if step not in steps.TAKES_CLAMP:
                last = node
            more = {"output": self._quantization(last)} if _computes(step) else {}
            made = self._call(
                step, *arguments, **keywords, **more, **({} if last is node else {"clamp": clamp})
            )
        self.codes[node] = self.codes[last] = made

    def _fused_clamp(self, node: fx.Node) -> tuple[fx.Node, Clamp]:
        user = next(iter(node.users))
        bounds = len(node.users) == 1 and user in self.coded and steps.clamp_of(user)
        return (user, bounds) if bounds else (node, (None, None))

    def _call(self, step: steps.Step, *arguments: Any, **keywords: Any) -> fx.Node:
        node = self.graph.call_function(step, arguments, keywords)
        # That of the quantization it is given, or else of its first operand.
        scaled = [given for given in node.all_input_nodes if "scale" in given.meta]
        given = [source for source in scaled if source.target is operator.getitem]
        node.meta["scale"] = (given or scaled)[0].meta["scale"]
        return node

    def _quantization(self, node: fx.Node) -> fx.Node:
        self.quantizations.append(self.activations[node].quantization())
        entry = self.graph.call_function(
            operator.getitem, (self.table, len(self.quantizations) - 1)
        )
        entry.meta["scale"] = self.quantizations[-1][0]
        return entry

    def _as_codes(self, node: fx.Node) -> fx.Node:
        if node not in self.activations:
            return self.floats[node]
        if node not in self.codes:
            self.codes[node] = self._call(
                steps.to_codes, self.floats[node], self._quantization(node)
            )
        return self.codes[node]

    def _as_floats(self, node: fx.Node) -> fx.Node:
        if node not in self.floats:
            seen = self.activations[node]
            self.floats[node] = self._call(
                steps.to_floats, self.codes[node], self._dtype(seen.dtype), seen.contiguous
            )
        return self.floats[node]

    def _dtype(self, seen: torch.dtype) -> Any:
        """A tensor that had the layers' dtype follows theirs, if the model is cast later."""
        for node in self.root.graph.nodes:
            if (layer := self._layer(node)) and layer.weight.dtype == seen:
                return self.graph.call_function(steps.dtype_of, (self.graph.get_attr(node.target),))
        return seen


def _computes(step: steps.Step) -> bool:
    return step is functional.clamp or step in steps.COMPUTING.values()
