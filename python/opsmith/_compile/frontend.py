"""`opsmith.compile`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from opsmith._compile.following import compiling
from opsmith._compile.program import Program
from opsmith._compile.progress import progress
from opsmith._compile.samples import Sample
from opsmith._quantize.request import Override, Request
from opsmith._weights.layout import Activations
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
    tables: str | Mapping[str, str] | None = None,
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
            By default none may, except that a recommender takes any batch and any bags.
        weights: The format of the weights. It and the options from `activations` to `overrides` are
            those of `quantize_`. Weights that are quantized already keep their codes.
        calibration: Sample inputs, each a tensor, a tuple of arguments or a dictionary of them.
        tables: The row type of the embedding tables, such as "int8", or one for some of them by
            name. docs/recommenders.md says what the others get.
        without: The names of rewrites to leave out, for finding a fault. docs/programs.md has them.
    """
    from opsmith._compile.recipe import Recipe, tables_with_rows
    from opsmith._compile.stand_ins import ModelTables

    calibrated = calibration is not None
    request = Request(weights, activations, group_size, offsets, skip, overrides, calibrated)
    recipe = Recipe(model, args, kwargs or {}, dynamic_shapes, request, tables, without)  # type: ignore[arg-type]
    with compiling, progress() as stage:
        found = ModelTables(recipe.model)
        design = recipe.design(found, stage)
        with_rows = tables_with_rows(design, found)
        if calibration is not None:
            design.ranges = recipe.calibrate(design, found, with_rows, calibration, stage)
        stage("packing its weights")
        lowered, handles = design.lowered, recipe.handles(design, found, with_rows)
        tensors = recipe.tensors(found) | lowered.constants
        between = {name: tensors[name].detach().clone() for name in lowered.read_between}
        return Program(lowered, handles, between)
