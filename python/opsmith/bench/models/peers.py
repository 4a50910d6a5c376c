"""A model in ONNX Runtime and in OpenVINO, in each of the forms that their guides recommend."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsmith.bench.models.workloads import Inputs, Workload

# OpenVINO's tools would otherwise report their use to their makers.
os.environ.update(CI="true", NNCF_CI="1")

import nncf
import onnxruntime
import openvino
from onnxruntime import quantization
from onnxruntime.transformers import optimizer


@dataclass
class Contender:
    library: str
    form: str
    run: Callable[[Inputs], Tensor]
    path: Path | None = None


def export(workload: Workload, folder: Path) -> Path:
    path = folder / "model.onnx"
    torch.onnx.export(workload.model, workload.inputs[0], path, external_data=False, verbose=False)
    return path


def _session(path: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _feed(names: list[str], inputs: Inputs) -> dict[str, Any]:
    return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}


def _in_onnx_runtime(form: str, path: Path, threads: int) -> Contender:
    session = _session(path, threads)
    names = [each.name for each in session.get_inputs()]

    def run(inputs: Inputs) -> Tensor:
        return torch.from_numpy(session.run(None, _feed(names, inputs))[0])

    return Contender("ONNX Runtime", form, run, path)


def _onnx_forms(workload: Workload, path: Path) -> dict[str, Path]:
    if not workload.is_transformer:
        return {"as exported": path}
    older, fused = path.with_name("older.onnx"), path.with_name("fused.onnx")
    if not fused.exists():
        # The optimizer knows attention only as the older exporter writes it, in its plainest form.
        inner: Any = workload.model.model
        is_text = len(workload.inputs[0]) > 1
        names = [f"x{i}" for i in range(len(workload.inputs[0]))]
        axes = dict.fromkeys(names, {0: "batch", 1: "length"} if is_text else {0: "batch"})
        inner.set_attn_implementation("eager")
        torch.onnx.export(
            workload.model,
            workload.inputs[0],
            older,
            dynamo=False,
            input_names=names,
            dynamic_axes=axes,
        )
        inner.set_attn_implementation("sdpa")
        kind = "bert" if is_text else "vit"
        options = optimizer.FusionOptions(kind)
        # That fusion would change the type of the inputs.
        options.enable_embed_layer_norm = False
        sizes = inner.config.num_attention_heads, inner.config.hidden_size
        model = optimizer.optimize_model(str(older), kind, *sizes, options, opt_level=1)
        model.save_model_to_file(str(fused))
    return {"as exported": path, "older exporter": older, "transformer optimizer": fused}


def onnx_runtime(workload: Workload, path: Path, threads: int, int8: bool) -> Iterator[Contender]:
    names = [each.name for each in _session(path, 1).get_inputs()]

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._left = (_feed(names, sample) for sample in workload.samples)

        def get_next(self) -> Any:
            return next(self._left, None)

    for number, (form, floats) in enumerate(_onnx_forms(workload, path).items()):
        if not int8:
            yield _in_onnx_runtime(form, floats, threads)
            continue
        # Without VNNI its products can saturate, which weights of 7 bits prevent.
        for narrow in (False,) if workload.is_transformer else (False, True):
            codes = path.with_name(f"int8-{number}-{narrow}.onnx")
            options = {"per_channel": True, "reduce_range": narrow}
            if workload.is_transformer:
                quantization.quantize_dynamic(
                    floats, codes, ["MatMul", "Gemm", "Attention"], **options,
                    extra_options={"DefaultTensorType": 1},
                )  # fmt: skip
            else:
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(
                    floats, codes, Samples(), activation_type=unsigned, **options
                )
            way = "dynamic" if workload.is_transformer else "calibrated"
            yield _in_onnx_runtime(f"{form}, {way}{', 7 bits' * narrow}", codes, threads)


def open_vino(workload: Workload, path: Path, threads: int, int8: bool) -> Iterator[Contender]:
    core = openvino.Core()

    def compiled(form: str, model: Any, **more: str) -> Contender:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **more}
        # Pinning would tie the calling thread to one core, and the other libraries with it.
        request = core.compile_model(
            model, "CPU", settings | {"ENABLE_CPU_PINNING": False}
        ).create_infer_request()

        def run(inputs: Inputs) -> Tensor:
            arrays = [x.numpy() for x in inputs]
            return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

        return Contender("OpenVINO", form, run)

    def from_pytorch() -> Any:
        return openvino.convert_model(torch.export.export(workload.model, workload.inputs[0]))

    if not int8:
        # On a CPU that has bfloat16, that is its default.
        yield compiled("from ONNX", core.read_model(path), INFERENCE_PRECISION_HINT="f32")
        yield compiled("from PyTorch", from_pytorch(), INFERENCE_PRECISION_HINT="f32")
        return
    nncf.set_log_level(logging.ERROR)
    advanced = nncf.AdvancedQuantizationParameters
    forms: dict[str, dict[str, Any]] = {
        "NNCF": {},
        "NNCF, 7 bits": {"advanced_parameters": advanced(overflow_fix=nncf.OverflowFix.ENABLE)},
    }
    if workload.is_transformer:
        kind = {"model_type": nncf.ModelType.TRANSFORMER}
        attention = nncf.IgnoredScope(types=["ScaledDotProductAttention"], validate=False)
        plain = advanced(smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1))
        layers = {"ignored_scope": attention, "advanced_parameters": plain}
        forms = {"NNCF": kind, "NNCF, layers only": kind | layers}
    samples = [[x.numpy() for x in sample] for sample in workload.samples]
    for form, options in forms.items():
        model = from_pytorch() if workload.is_transformer else core.read_model(path)
        yield compiled(
            form, nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), **options)
        )
