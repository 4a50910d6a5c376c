"""How FBGEMM packs the arguments of its lookups. True of releases 1.8 and 1.9."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith._fused import Batch, Rule
from opsmith.fbgemm import _rounding, _sparse


class UnsupportedError(Exception):
    """The call asks for something that opsmith does not implement."""


def define_missing_operators(package: ModuleType) -> None:
    """Definitions last for the process, like FBGEMM's own."""
    # 1.8 ships this library, and its module calls it, but nothing loads it.
    updates = Path(package.__path__[0], "fbgemm_gpu_embedding_inplace_ops.so")
    if not hasattr(torch.ops.fbgemm, "emb_inplace_update") and updates.exists():
        torch.ops.load_library(str(updates))
    if not hasattr(torch.ops.fbgemm, "init_address_lookup"):
        torch.library.define(
            "fbgemm::init_address_lookup",
            "(Tensor address_lookups, Tensor buffer_offsets, Tensor emb_sizes) -> ()",
        )


def fused_lookup_name(optimizer: str) -> str:
    theirs = "lars_sgd" if optimizer == "lars" else optimizer
    return f"split_embedding_codegen_lookup_{theirs}_function_pt2"


_LOOKUP = (
    "Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor hash_size_cumsum, "
    "int total_hash_size_bits, Tensor indices, Tensor offsets, int pooling_mode, "
    "Tensor? indice_weights, Tensor? feature_requires_grad, int output_dtype"
)
_VARIABLE_BATCH = "SymInt max_B=-1, SymInt max_B_feature_rank=-1, SymInt vbe_output_size=-1"
_TWO_MOMENTS = "Tensor[](g!) momentum1, Tensor[](j!) momentum2, Tensor learning_rate_tensor"
_OPTIMIZER_ARGUMENTS = {
    "sgd": "Tensor learning_rate_tensor",
    "adagrad": "Tensor[](g!) momentum1, Tensor learning_rate_tensor, float[] optim_float",
    "rowwise_adagrad": (
        "Tensor[](g!) momentum1, Tensor learning_rate_tensor, int[] optim_int, float[] optim_float"
    ),
    "adam": f"{_TWO_MOMENTS}, Tensor?[] optim_tensor, float[] optim_float, bool[] optim_bool",
    "partial_rowwise_adam": f"{_TWO_MOMENTS}, float[] optim_float",
    "lamb": f"{_TWO_MOMENTS}, float[] optim_float",
    "partial_rowwise_lamb": f"{_TWO_MOMENTS}, float[] optim_float",
    "lars": "Tensor[](g!) momentum1, Tensor learning_rate_tensor, float[] optim_float",
}
OPTIMIZERS = tuple(_OPTIMIZER_ARGUMENTS)

# Of the operators whose schemas differ from their counterparts in torch.ops.opsmith.
SCHEMAS = {
    **{
        fused_lookup_name(optimizer): (
            f"(Tensor placeholder_autograd_tensor, Tensor[](a!) weights, {_LOOKUP}, "
            "Tensor?[](e!) aux_tensor, int[] aux_int, float[] aux_float, bool[] aux_bool, "
            f"{arguments}, {_VARIABLE_BATCH}, Tensor? vbe_output=None) -> Tensor"
        )
        for optimizer, arguments in _OPTIMIZER_ARGUMENTS.items()
    },
    "dense_embedding_codegen_lookup_function": (
        f"(Tensor dev_weights, Tensor weights_offsets, {_LOOKUP}=0, Tensor? B_offsets=None, "
        "Tensor? vbe_output_offsets_feature_rank=None, "
        f"Tensor? vbe_B_offsets_rank_per_feature=None, {_VARIABLE_BATCH}, bool mixed_D=True) "
        "-> Tensor"
    ),
    **_sparse.SCHEMAS,
}

_POOLING = {0: "sum", 1: "mean", 2: "none"}
_FLOAT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}
_WEIGHT_DECAY_MODES = {0: "none", 1: "l2", 2: "decoupled", 5: "decoupled"}


def _decode(name: str, code: int, meanings: dict[int, Any]) -> Any:
    if code not in meanings:
        raise UnsupportedError(f"opsmith does not implement {name} {code}")
    return meanings[code]


def _entries(name: str, values: Sequence[Any], count: int) -> Sequence[Any]:
    # A release can repack a list without changing the schema.
    if len(values) != count:
        raise UnsupportedError(f"{name} has {len(values)} entries, where {count} were expected")
    return values


class Flat(NamedTuple):
    """All tables' rows in one buffer, and where each feature's table starts in it."""

    buffer: Tensor
    starts: list[int]
    per_row: bool = False
    """One number per row, instead of one per weight."""


class Lookup(NamedTuple):
    weights: Flat
    columns_before: list[int]
    """For each feature, the columns of all features before it; then the total."""
    rows_before: list[int]
    """For each feature, the rows of all tables before its own; then the total."""
    batch: Batch
    pooling: str
    output_dtype: torch.dtype
    feature_requires_grad: Tensor | None

    def widths(self) -> list[int]:
        widths = [end - start for start, end in itertools.pairwise(self.columns_before)]
        if 0 in widths:
            raise UnsupportedError("opsmith does not train tables of no columns")
        return widths


class Training(NamedTuple):
    anchor: Tensor
    rule: Rule
    squares: Flat | None
    momentum: Flat | None
    row_steps: Flat | None
    step: int
    """From 1. Where FBGEMM does not count, a number to draw roundings by, or 0 if none are."""
    stochastic_rounding: bool
    global_decay_bound: float | None


def _lookup(
    buffer: Tensor, starts: Tensor, arguments: Sequence[Any], ranks: Tensor | None
) -> Lookup:
    """`arguments` are those of `_LOOKUP`, and `ranks` is vbe_B_offsets_rank_per_feature."""
    columns, _, _, rows_before, _, indices, offsets, pooling, scales, wanted, dtype = arguments
    if type(indices) is not Tensor:
        raise UnsupportedError("while it is traced, a lookup's table layout cannot be read")
    if buffer.dtype not in _FLOAT_DTYPES.values():
        raise UnsupportedError(f"opsmith does not train {buffer.dtype} weights")
    columns_before = columns.tolist()
    features = len(columns_before) - 1
    return Lookup(
        Flat(buffer, starts.tolist()[:features]),
        columns_before,
        rows_before.tolist(),
        _batch(indices, offsets, scales, ranks),
        _decode("pooling_mode", pooling, _POOLING),
        _decode("output_dtype", dtype, _FLOAT_DTYPES),
        None if wanted is None else wanted.flatten()[:features].bool().int(),
    )


def _batch(indices: Tensor, offsets: Tensor, scales: Tensor | None, ranks: Tensor | None) -> Batch:
    """FBGEMM reads these lists flat, whatever their shapes, and no more weights than ids."""
    if indices.dim() != 1 or offsets.dim() != 1:
        indices, offsets = indices.flatten(), offsets.flatten()
    if scales is not None and scales.shape != indices.shape:
        scales = scales.flatten()[: indices.numel()]
    return Batch(indices, offsets, scales, () if ranks is None else ranks.diff().flatten().tolist())


def allowing_padding(lookup: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs a lookup without any ids past the last offset, whose rows, if unpooled, are zeros."""
    try:
        return lookup(*arguments)
    except RuntimeError:
        # The kernel refuses such ids. Reading the last offset beforehand would slow every call.
        indices, offsets, pooling = arguments[7].flatten(), arguments[8].flatten(), arguments[9]
        if offsets.numel() == 0 or not 0 <= (end := int(offsets[-1])) < len(indices):
            raise
    out = lookup(*arguments[:7], indices[:end], *arguments[8:])
    if _POOLING[pooling] == "none":
        return torch.nn.functional.pad(out, (0, 0, 0, len(indices) - end))
    return out


def dense_lookup(weights: Tensor, starts: Tensor, *rest: Any) -> Lookup:
    # The dispatcher leaves out trailing arguments that have their default values.
    rest = (*rest, *(0, None, None, None)[len(rest) - 10 :])
    return _lookup(weights, starts, rest[:11], None if rest[11] is None else rest[13])


def _state(name: str, tensors: Sequence[Tensor], per_row: bool = False) -> Flat:
    buffer, _, starts = _entries(name, tensors, 3)
    return Flat(buffer, starts.tolist(), per_row)


def fused_lookup(
    optimizer: str, anchor: Tensor, weights: Sequence[Tensor], *rest: Any
) -> tuple[Lookup, Training]:
    buffer, _, starts = _entries("weights", weights, 3)
    tensors, ints, floats, flags, *own = rest[11:]
    bag_offsets, _, ranks, _, _, last_steps, output_offsets = _entries("aux_tensor", tensors, 7)
    step, _, _ = _entries("aux_int", ints, 3)
    decay_bound, max_gradient = _entries("aux_float", floats, 2)
    _, _, _, decays_globally, clips, stochastic_rounding, _ = _entries("aux_bool", flags, 7)
    count = _OPTIMIZER_ARGUMENTS[optimizer].count(",") + 1
    if output_offsets is not None or any(isinstance(extra, Tensor) for extra in own[count:]):
        raise UnsupportedError("opsmith does not write into a preallocated vbe_output")
    lookup = _lookup(buffer, starts, rest[:11], None if bag_offsets is None else ranks)

    settings: dict[str, Any] = {"max_gradient": max_gradient if clips else None}
    squares = momentum = row_steps = None
    if optimizer == "sgd":
        rate = own[0]
    elif optimizer == "adagrad":
        state, rate, numbers = own[:count]
        squares = _state("momentum1", state)
        (settings["eps"],) = _entries("optim_float", numbers, 1)
    elif optimizer == "rowwise_adagrad":
        state, rate, codes, numbers = own[:count]
        squares = _state("momentum1", state, per_row=True)
        (code,) = _entries("optim_int", codes, 1)
        settings["eps"], weight_decay, max_norm = _entries("optim_float", numbers, 3)
        settings["max_norm"] = max(max_norm, 0.0)  # Any that is not positive sets no limit.
        settings["weight_decay_mode"] = mode = _decode(
            "weight_decay_mode", code, _WEIGHT_DECAY_MODES
        )
        settings["weight_decay"] = 0.0 if mode == "none" else weight_decay
    elif optimizer == "lars":
        state, rate, numbers = own[:count]
        momentum, given = _state("momentum1", state), _entries("optim_float", numbers, 3)
        settings.update(zip(("eta", "beta1", "weight_decay"), given, strict=True))
    else:
        first, second, rate = own[:3]
        momentum = _state("momentum1", first)
        squares = _state("momentum2", second, per_row="rowwise" in optimizer)
        given = _entries("optim_float", own[4 if optimizer == "adam" else 3], 4)
        settings.update(zip(("eps", "beta1", "beta2", "weight_decay"), given, strict=True))
    if optimizer == "adam":
        counters, _, options = own[3:count]
        (settings["rowwise_bias_correction"],) = _entries("optim_bool", options, 1)
        if settings["rowwise_bias_correction"]:
            host, _, _, placements, counter_starts = _entries("optim_tensor", counters, 5)
            row_steps = _state("row_counter", (host, placements, counter_starts), per_row=True)

    decays_globally = decays_globally and settings.get("weight_decay", 0) > 0
    if decays_globally:
        if optimizer != "rowwise_adagrad" or last_steps is None or last_steps.numel() == 0:
            raise UnsupportedError("global weight decay needs row-wise Adagrad and prev_iter_dev")
        row_steps = Flat(last_steps, lookup.rows_before[:-1], per_row=True)
    rounds = stochastic_rounding and buffer.dtype != torch.float32 and torch.is_grad_enabled()
    if rounds and step == 0:
        step = _rounding.step_number(
            buffer, lookup.weights.starts, lookup.widths(), *lookup.batch[:2]
        )
    # The rate is copied, because FBGEMM's contract is that backward uses its value at forward.
    rule = Rule(optimizer, rate.clone(), **settings)
    bound = decay_bound if decays_globally else None
    return lookup, Training(
        anchor, rule, squares, momentum, row_steps, step, stochastic_rounding, bound
    )


class TableLayout(NamedTuple):
    """The distinct tables behind FBGEMM's metadata, which has an entry per feature."""

    feature_tables: list[int]
    first_features: list[int]
    shapes: list[tuple[int, int]]

    @classmethod
    def of(cls, lookup: Lookup) -> "TableLayout":
        buffer, starts, _ = lookup.weights
        rows_after = dict(itertools.pairwise(sorted(set(lookup.rows_before))))
        end_of = dict(itertools.pairwise(sorted({*starts, buffer.numel()})))
        places = list(zip(starts, lookup.widths(), strict=True))
        numbers: dict[tuple[int, int], int] = {}
        layout = cls([], [], [])
        for feature, (start, width) in enumerate(places):
            if (start, width) not in numbers:
                numbers[start, width] = len(numbers)
                before = lookup.rows_before[feature]
                rows = rows_after.get(before, before) - before
                # A table with no rows starts where the next one does, and differs only by width.
                is_empty = rows * width != end_of.get(start, start) - start and any(
                    other != width for place, other in places if place == start
                )
                layout.first_features.append(feature)
                layout.shapes.append((0 if is_empty else rows, width))
            layout.feature_tables.append(numbers[start, width])
        return layout

    def split(self, flat: Flat | None) -> list[Tensor]:
        """Each table's part of the buffer, as a tensor that shares only its memory."""
        if flat is None:
            return []
        buffer = flat.buffer.data.view(-1)
        shapes = [shape[:1] if flat.per_row else shape for shape in self.shapes]
        return [
            buffer.narrow(0, flat.starts[feature], math.prod(shape)).view(shape)
            for feature, shape in zip(self.first_features, shapes, strict=True)
        ]
