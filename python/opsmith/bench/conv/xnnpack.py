"""XNNPACK's convolution, as a LiteRT model."""

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

from opsmith.functional._operands import Quantization

_TYPES = {
    torch.float32: schema.TensorType.FLOAT32,
    torch.int8: schema.TensorType.INT8,
    torch.int32: schema.TensorType.INT32,
}


class Convolution:
    """With padding "SAME", and a ReLU. Arrays are channels last, and the model holds its inputs.

    It has several copies of the operator, each with its own arrays, which share one thread pool.

    Args:
        quantizations: For codes: those of the input, the filters' channels, and the output.
    """

    def __init__(
        self,
        x: Tensor,
        filters: Tensor,
        bias: Tensor,
        stride: int,
        threads: int,
        copies: int,
        quantizations: tuple[Quantization, Tensor, Quantization] | None = None,
    ) -> None:
        depthwise, side = filters.size(3) < x.size(3), x.size(1) // stride
        out = x.new_empty(1, side, side, len(filters))
        arrays = [x, filters.transpose(0, 3) if depthwise else filters, bias, out]
        arrays *= copies
        tensors = [schema.TensorT(list(a.shape), _TYPES[a.dtype], i) for i, a in enumerate(arrays)]
        buffers = [
            schema.BufferT(
                a.contiguous().view(torch.uint8).flatten().numpy() if i % 4 in (1, 2) else None
            )
            for i, a in enumerate(arrays)
        ]
        if quantizations is not None:
            given, scales, wanted = quantizations
            all_scales = ([given[0]], scales.tolist(), (scales * given[0]).tolist(), [wanted[0]])
            for i, tensor in enumerate(tensors):
                each, zero = all_scales[i % 4], (given[1], 0, 0, wanted[1])[i % 4]
                tensor.quantization = schema.QuantizationParametersT(
                    scale=each, zeroPoint=[zero] * len(each)
                )
                tensor.quantization.quantizedDimension = 3 if depthwise and i % 4 == 1 else 0

        name, code = (
            ("DepthwiseConv2DOptions", "DEPTHWISE_CONV_2D")
            if depthwise
            else ("Conv2DOptions", "CONV_2D")
        )
        options = getattr(schema, name + "T")(
            strideW=stride,
            strideH=stride,
            fusedActivationFunction=schema.ActivationFunctionType.RELU,
        )
        options.depthMultiplier = 1
        firsts, kind = range(0, len(arrays), 4), getattr(schema.BuiltinOptions, name)
        operators = [schema.OperatorT(0, [i, i + 1, i + 2], [i + 3], kind, options) for i in firsts]
        number = getattr(schema.BuiltinOperator, code)
        model = schema.ModelT(
            3,
            [schema.OperatorCodeT(number, builtinCode=number)],
            [schema.SubGraphT(tensors, list(firsts), [i + 3 for i in firsts], operators)],
            buffers=buffers,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        self._interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
        self._interpreter.allocate_tensors()
        if self._interpreter._get_ops_details()[-1]["op_name"] != "DELEGATE":
            raise RuntimeError("LiteRT did not hand the convolution to XNNPACK")
        for first in firsts:
            self._interpreter.set_tensor(first, x.contiguous().numpy())
        self.run = self._interpreter.invoke

    def result(self) -> Tensor:
        self.run()
        return torch.from_numpy(self._interpreter.get_tensor(3)).permute(0, 3, 1, 2)
