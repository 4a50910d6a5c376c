"""A convolutional network in XNNPACK, as a LiteRT model that is written from its trace."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, fx

from opsmith.bench.models.workloads import Inputs, Workload
from opsmith.functional import quantization_for

_TYPES = {
    torch.float32: schema.TensorType.FLOAT32,
    torch.int8: schema.TensorType.INT8,
    torch.int32: schema.TensorType.INT32,
}
_ACTIVATIONS = {
    "relu": schema.ActivationFunctionType.RELU,
    "hardtanh": schema.ActivationFunctionType.RELU6,
}


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")


class _Observer(fx.Interpreter):
    """It keeps each tensor's range, and the weights."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.ranges: dict[fx.Node, tuple[float, float]] = {}
        self.weights: dict[Any, Tensor] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op == "get_attr":
            self.weights[n] = value.detach()
        elif isinstance(value, Tensor):
            low, high = self.ranges.get(n, (0, 0))
            self.ranges[n] = min(low, float(value.min())), max(high, float(value.max()))
        return value


class _Writer:
    def __init__(self, seen: _Observer, int8: bool) -> None:
        self.seen, self.int8 = seen, int8
        self.tensors: list[Any] = []
        self.buffers = [schema.BufferT()]
        self.operators: list[tuple[int, list[int], int, int, Any]] = []

    def tensor(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        scales: Any = None,
        zero: int = 0,
        axis: int = 0,
    ) -> int:
        self.tensors.append(schema.TensorT(list(shape), _TYPES[dtype], 0))
        if scales is not None:
            codes = schema.QuantizationParametersT(
                scale=list(scales), zeroPoint=[zero] * len(scales)
            )
            codes.quantizedDimension, self.tensors[-1].quantization = axis, codes
        return len(self.tensors) - 1

    def constant(self, values: Tensor, scales: Any = None, axis: int = 0) -> int:
        number = self.tensor(values.shape, values.dtype, scales, axis=axis)
        self.tensors[number].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT(values.contiguous().view(torch.uint8).flatten().numpy()))
        return number

    def result_of(self, node: fx.Node, like: int | None = None, margin: int = 0) -> int:
        """An image, which has the quantization of `like` if that is given."""
        batch, channels, height, width = (*node.meta["val"].shape, 1, 1)[:4]
        shape = (batch, height + 2 * margin, width + 2 * margin, channels)
        if not self.int8:
            return self.tensor(shape, torch.float32)
        scale, zero = quantization_for(*self.seen.ranges[node])
        number = self.tensor(shape, torch.int8, [scale], zero)
        if like is not None:
            self.tensors[number].quantization = self.tensors[like].quantization
        return number

    def add(self, code: str, inputs: list[int], out: int, options: str = "", **fields: Any) -> int:
        kind = getattr(schema.BuiltinOptions, options or "NONE")
        settings = getattr(schema, f"{options}T")(**fields) if options else None
        self.operators.append((getattr(schema.BuiltinOperator, code), inputs, out, kind, settings))
        return out

    def padded(self, source: fx.Node, x: int, margin: int, stride: int) -> tuple[int, int]:
        """XNNPACK folds such a padding into a convolution."""
        if margin == 0 or stride == 1:
            return x, schema.Padding.SAME if margin else schema.Padding.VALID
        edges = torch.tensor([[0, 0], [margin] * 2, [margin] * 2, [0, 0]], dtype=torch.int32)
        return self.add(
            "PAD", [x, self.constant(edges)], self.result_of(source, x, margin)
        ), schema.Padding.VALID

    def layer(self, node: fx.Node, x: int, last: fx.Node, norm: fx.Node | None) -> int:
        defaults = (None, None, None, [1], [0], [1], 1)
        arguments: Any = (*node.args, *defaults[len(node.args) :])
        source, weight, bias, stride, padding, _, groups = arguments
        filters = self.seen.weights[weight]
        filters = filters.view(*filters.shape, 1, 1) if filters.dim() == 2 else filters
        terms = self.seen.weights.get(bias, torch.zeros(len(filters)))
        if norm is not None:
            gain, shift, mean, variance = (self.seen.weights[each] for each in norm.args[1:5])
            factor = gain * torch.rsqrt(variance + norm.args[7])  # type: ignore[operator, arg-type]
            filters, terms = filters * factor.view(-1, 1, 1, 1), (terms - mean) * factor + shift
        scales = sum_scales = None
        if self.int8:
            steps = (filters.flatten(1).abs().amax(1) / 127).clamp(min=1e-6)
            filters = (filters / steps.view(-1, 1, 1, 1)).round().to(torch.int8)
            units = steps * self.tensors[x].quantization.scale[0]
            terms, scales, sum_scales = (
                (terms / units).round().int(),
                steps.tolist(),
                units.tolist(),
            )
        x, edges = self.padded(source, x, padding[0], stride[0])
        depthwise = groups != 1
        filters = filters.permute((1, 2, 3, 0) if depthwise else (0, 2, 3, 1))
        inputs = [
            x,
            self.constant(filters, scales, 3 * depthwise),
            self.constant(terms, sum_scales),
        ]
        fields = {"padding": edges, "strideW": stride[0], "strideH": stride[0]}
        fields["fusedActivationFunction"] = _ACTIVATIONS.get(_kind(last), 0)
        if depthwise:
            return self.add(
                "DEPTHWISE_CONV_2D",
                inputs,
                self.result_of(last),
                "DepthwiseConv2DOptions",
                depthMultiplier=1,
                **fields,
            )
        return self.add("CONV_2D", inputs, self.result_of(last), "Conv2DOptions", **fields)

    def network(self, graph: fx.Graph) -> tuple[int, int]:
        """Its input and its output, which are floats."""
        numbers: dict[Any, int] = {}
        (image,), (logits,) = (
            graph.find_nodes(op="placeholder"),
            graph.output_node().all_input_nodes,
        )
        first = self.tensor([image.meta["val"].size(axis) for axis in (0, 2, 3, 1)], torch.float32)
        numbers[image] = (
            self.add("QUANTIZE", [first], self.result_of(image)) if self.int8 else first
        )
        for node in graph.nodes:
            if node.op != "call_function":
                continue
            kind, x, last, norm = _kind(node), numbers[node.args[0]], node, None
            if _kind(following := next(iter(last.users))) == "batch_norm":
                last = norm = following
            if _kind(following := next(iter(last.users))) in _ACTIVATIONS:
                last = following
            if kind in ("conv2d", "linear"):
                x = self.layer(node, x, last, norm)
            elif kind == "add":
                activation = _ACTIVATIONS.get(_kind(last), 0)
                x = self.add(
                    "ADD",
                    [x, numbers[node.args[1]]],
                    self.result_of(last),
                    "AddOptions",
                    fusedActivationFunction=activation,
                )
            elif kind == "max_pool2d":
                # Its input follows a ReLU, so zeros pad it as well as anything.
                source, (size, *_), (stride, *_), (margin, *_) = node.args[:4]
                x, edges = self.padded(source, x, margin, stride)
                x = self.add(
                    "MAX_POOL_2D",
                    [x],
                    self.result_of(node, x),
                    "Pool2DOptions",
                    padding=edges,
                    strideW=stride,
                    strideH=stride,
                    filterWidth=size,
                    filterHeight=size,
                )
            elif kind == "adaptive_avg_pool2d":
                axes = self.constant(torch.tensor([1, 2], dtype=torch.int32))
                x = self.add(
                    "MEAN", [x, axes], self.result_of(node), "ReducerOptions", keepDims=True
                )
            numbers[node] = x
        if not self.int8:
            return first, numbers[logits]
        floats = self.tensor(self.tensors[numbers[logits]].shape, torch.float32)
        return first, self.add("DEQUANTIZE", [numbers[logits]], floats)


class Network:
    """It gets its images channels-last, so it is spared the transposition that the others do."""

    def __init__(self, workload: Workload, threads: int, int8: bool) -> None:
        module = torch.export.export(workload.model, workload.inputs[0]).module(check_guards=False)
        seen = _Observer(module)
        for sample in workload.samples:
            seen.run(*sample)
        writer = _Writer(seen, int8)
        self._first, self._last = writer.network(module.graph)
        codes = sorted({code for code, *_ in writer.operators})
        operators = [
            schema.OperatorT(codes.index(code), inputs, [out], kind, settings)
            for code, inputs, out, kind, settings in writer.operators
        ]
        model = schema.ModelT(
            3,
            [schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in codes],
            [schema.SubGraphT(writer.tensors, [self._first], [self._last], operators)],
            buffers=writer.buffers,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        self._interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
        self._interpreter.allocate_tensors()
        added = self._interpreter._get_ops_details()[len(operators) :]
        if [each["op_name"] for each in added] != ["DELEGATE"]:
            raise RuntimeError("LiteRT did not hand the whole network to XNNPACK")
        self._images = {
            id(x): x.permute(0, 2, 3, 1).contiguous().numpy() for (x,) in workload.inputs
        }

    def __call__(self, inputs: Inputs) -> Tensor:
        self._interpreter.set_tensor(self._first, self._images[id(inputs[0])])
        self._interpreter.invoke()
        return torch.from_numpy(self._interpreter.get_tensor(self._last)).flatten(1)
