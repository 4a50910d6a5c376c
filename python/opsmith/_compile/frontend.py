"""`opsmith.compile`."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from opsmith._accelerate import as_written
from opsmith._compile.following import Traces, compiling, text_of
from opsmith._compile.lowered import NO_RANGES
from opsmith._compile.program import Program
from opsmith._compile.progress import progress
from opsmith._compile.samples import Calibrator, Sample, calls_of
from opsmith._quantize.calibrated import CalibratedForward
from opsmith._quantize.plan import decide
from opsmith._quantize.request import Override, Request
from opsmith._weights.layout import Activations, Layout, Scheme
from opsmith.formats import Block


def compile(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    weights: str = "float32",
    activations: Activations = None,
    calibration: Iterable[Sample] | None = None,
    tables: str | None = None,
    group_size: int | Block | None = None,
    offsets: bool | None = None,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Override] | None = None,
    without: str | Collection[str] = (),
) -> Program:
    """Makes a program of a model, for inference on the CPU. The model is left as it is.

    Args:
        args: With `kwargs`, an example of the model's arguments.
        dynamic_shapes: Which sizes may differ from the example's, as in `torch.export.export`.
        weights: The format of the weights. It and the options from `activations` to `overrides` are
            those of `quantize_`. Weights that are quantized already keep their codes.
        calibration: Sample inputs, each a tensor, a tuple of arguments or a dictionary of them.
        tables: The format of the embedding tables, if it is not to be the one that `weights` gives.
        without: The names of rewrites to leave out, for finding a fault. docs/programs.md has them.
    """
    from opsmith._compile import partition, tracing
    from opsmith._compile.traced import tensors_of

    if not isinstance(model, nn.Module):
        raise TypeError(f"compile takes a torch.nn.Module, got {type(model).__name__}")
    args, kwargs = (args,) if isinstance(args, Tensor) else args, kwargs or {}
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, got {type(args).__name__}; kwargs takes a dictionary"
        )
    without = [without] if isinstance(without, str) else without
    calibrated = calibration is not None
    request = Request(weights, activations, group_size, offsets, skip, overrides, calibrated)
    with as_written(model):
        formats = _formats_of(model, request, tables)
    with compiling, progress() as stage:
        stage("tracing the model")
        ranges = NO_RANGES
        if isinstance(forward := vars(model).get("forward"), CalibratedForward):
            traced, ranges = forward.trace(args, kwargs, dynamic_shapes), text_of(forward.ranges())
        else:
            traced = tracing.trace(model, args, kwargs, dynamic_shapes)
        stage("lowering its operators")
        tensors = tensors_of(model)
        lowered = partition.lower(traced, tensors, formats)
        tensors |= lowered.constants
        if calibration is not None:
            calibrator, traces = Calibrator(tensors, without), Traces()
            traces.add(lowered)
            for number, sample in enumerate(calls_of(calibration)):
                stage(f"calibrating on sample {number + 1}")
                try:
                    inputs = lowered.signature.flatten(*sample)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"calibration sample {number}: {error}") from None
                # Ranges go by the names of nodes, so a sample may have shapes of its own.
                if found := traces.find(*sample):
                    suited = found[0]
                else:
                    call = lowered.signature.unflatten(inputs)
                    traced = tracing.trace(model, call[0], call[1], None)
                    suited = traces.add(partition.lower(traced, tensors, formats))
                calibrator.add(suited, inputs)
            ranges = calibrator.ranges()
        if "aten.native_dropout.default" in lowered.fallbacks and model.training:
            warnings.warn("the model is in training mode, so its program has dropout", stacklevel=2)
        stage("packing its weights")
        handles = [
            part.compile([tensors[name] for name in part.tensors], ranges, without)
            for part in lowered.parts
        ]
        return Program(
            lowered, handles, {n: tensors[n].detach().clone() for n in lowered.read_between}
        )


def _formats_of(model: nn.Module, request: Request, tables: str | None) -> dict[str, Layout]:
    """By the name of each parameter that a weight is made from."""
    if request == Request("float32") and tables is None:
        return {}
    formats: dict[str, Layout] = {}
    for decision in decide(model, request):
        layout = decision.layout
        if tables is not None and all(site.kind == "embedding" for site in decision.sites):
            layout = Scheme(tables).layout(decision.sites[0].weight.shape)
        if layout is None:
            continue
        for name in (name for site in decision.sites for name in site.names):
            layer, _, attribute = name.rpartition(".")
            derived = f"{layer}.parametrizations.{attribute}.original".lstrip(".")
            sources = (name, f"{name}_orig", f"{name}_v", derived, f"{derived}0", f"{derived}1")
            formats |= dict.fromkeys(sources, layout)
    return formats
