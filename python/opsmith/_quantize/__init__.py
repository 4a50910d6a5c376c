"""Quantizing a whole model."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from opsmith._accelerate import as_written
from opsmith._compile.samples import Sample, calls_of
from opsmith._quantize import buffers, calibrated, dataflow, folding, released_pickles
from opsmith._quantize.plan import Decision, decide
from opsmith._quantize.released_folds import FoldsOfOtherCheckpoints
from opsmith._quantize.request import Override, Request
from opsmith._quantize.surgery import Surgery, undone_on_failure
from opsmith._weights.layout import Activations
from opsmith.formats import Block

released_pickles.register()

Model = TypeVar("Model", bound=nn.Module)


def quantize_(
    model: Model,
    weights: str,
    *,
    activations: Activations = None,
    group_size: int | Block | None = None,
    offsets: bool | None = None,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Override] | None = None,
    calibration: Iterable[Sample] | None = None,
) -> Model:
    """Quantizes the weights of linear layers, attention, experts, 2-D convolutions and token
    embeddings, in place. `quantization_report` then says what each became.

    On the meta device the new weights are empty, ready for a `state_dict`. If any layer fails, the
    model is left as it was.

    Args:
        weights: The format of the model's body. Embeddings, output layers and small convolutions
            get more bits where they need them.
        activations: "int8" quantizes the inputs of the body's layers on the fly.
        group_size: How many inputs share a scale, in every layer. `(1, None)` is all of them. By
            default it is chosen for each layer, and so is `offsets`.
        skip: Names of layers to keep in float, which may have wildcards, such as "*.gate".
        overrides: By such names, a format, a dictionary of the options above, or None for float.
        calibration: Sample inputs, each a tensor, a tuple of arguments or a dictionary of them.
            They fix the range of each activation, so that a model with int8 weights stays int8
            between its layers. Its `forward` then runs as a program, like `compile`'s.
    """
    fixed = calibration is not None
    request = Request(weights, activations, group_size, offsets, skip, overrides, fixed)
    with as_written(model, for_good=True):
        carry_out(model, request, decide(model, request), calibration)
    return model


def carry_out(
    model: nn.Module,
    request: Request,
    decisions: Sequence[Decision],
    calibration: Iterable[Sample] | None = None,
) -> None:
    names = {module: name for name, module in model.named_modules()}
    chosen = [d.sites[0] for d in decisions if d.layout is not None and len(d.sites) == 1]
    traced = dataflow.foldable_norms(model, {site.module for site in chosen})
    norms = folding.provable(model, traced)
    calls = None if calibration is None else calibrated.checked(model, calls_of(calibration))
    surgery = Surgery(model, request, decisions, norms)
    unproved = {conv: norm for conv, norm in traced.items() if conv not in norms}
    derived = [names[site.module] for site in chosen if site.parameter is None]

    if calls is None:
        surgery.commit()
    else:
        with undone_on_failure(model):
            surgery.commit()
            calibrated.calibrate(model, calls)
    if unproved:
        pairs = {names[conv]: names[norm] for conv, norm in unproved.items()}
        model.register_load_state_dict_pre_hook(FoldsOfOtherCheckpoints(pairs))
    buffers.rebuild_unsaved(model)
    if "transformers.modeling_utils" in sys.modules:
        from opsmith._transformers import saving

        folded = {names[conv]: names[norm] for conv, norm in norms.items()}
        saving.mark_quantized(model, request, folded, derived)
