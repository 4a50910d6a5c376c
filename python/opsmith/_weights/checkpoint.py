"""Saving and loading the `state_dict` of any module that has quantized weights."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from opsmith._weights import stored
from opsmith._weights.contents import Contents
from opsmith._weights.layout import Layout
from opsmith._weights.products import has_codes
from opsmith._weights.tensor import QuantizedWeight

_NOTES = "_quantization_notes"


@dataclass
class Note:
    """What `quantize_` decided for one weight of a module, whether or not it quantized it."""

    quantized: bool
    reason: str
    request: str
    """As in `Layout`."""
    released: Layout | None
    """What the same call made of the weight in version 0.1.0, whose checkpoints do not say. None
    means that it stayed in float."""
    parametrization: nn.Module | None = None
    """The one that was applied for good, on the meta device. Version 0.1.0 saved its parameters."""


def notes_of(module: nn.Module) -> dict[str, Note]:
    notes: dict[str, Note] = vars(module).get(_NOTES, {})
    return notes


def manage(module: nn.Module, notes: dict[str, Note] | None = None) -> None:
    """Makes the module save and load its quantized weights."""
    if _NOTES not in vars(module):
        module.register_state_dict_post_hook(save_weights)
        module.register_load_state_dict_pre_hook(load_weights)
    vars(module)[_NOTES] = notes_of(module) | (notes or {})


def manage_if_quantized(module: nn.Module, _: str, parameter: Any) -> None:
    """A hook for every parameter that is registered, since a program may tie or move a weight."""
    if type(parameter) is QuantizedWeight:
        manage(module)


nn.modules.module.register_module_parameter_registration_hook(manage_if_quantized)

_last_saved: weakref.WeakKeyDictionary[Contents, tuple[str, weakref.ref[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


def save_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    parameters: dict[str, Any] = module._parameters
    for name, parameter in parameters.items():
        # With `keep_vars` the entry is the parameter itself, which PyTorch's tracers rely on.
        weight = state.get(key := prefix + name)
        if type(weight) is not QuantizedWeight or weight is parameter:
            continue
        if not (weight._has_codes and weight._is_whole):
            state[key] = weight * 1
            continue
        contents = weight._contents
        first, codes = _last_saved.get(contents, (key, lambda: None))
        if first != key and first in state and state[first] is codes():
            # Tied weights share their tensors, as float ones do, and so are stored once.
            state |= {
                key + end: state[first + end] for end in stored.SUFFIXES if first + end in state
            }
        else:
            state |= stored.entries_of(key, contents.layout, contents.stored())
            _last_saved[contents] = key, weakref.ref(state[key])


def load_weights(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Loads each quantized weight, and leaves PyTorch an entry that changes nothing more."""
    missing, _, errors = rest[2:5]
    notes = notes_of(module)
    parameters: dict[str, Any] = dict(module._parameters)
    for name, weight in parameters.items():
        if weight is None or not (name in notes or type(weight) is QuantizedWeight):
            continue
        key, note = prefix + name, notes.get(name)
        if note and note.parametrization is not None:
            _apply_parametrization(note.parametrization, state, prefix, name)
        if key not in state and has_codes(weight):
            layout = weight._contents.layout
            missing += list(stored.entries_of(key, layout, layout.empty("meta")._arrays()))[1:]
        if key not in state or (not has_codes(weight) and _is_float(state, key, weight, note)):
            continue
        entries = {key + end: state.pop(key + end) for end in stored.SUFFIXES if key + end in state}
        try:
            missing += _load(module, name, key, entries)
        except ValueError as error:
            errors.append(f"{key} cannot be loaded: {error}")
        state[key] = module._parameters[name]


def may_be_folded(state: Mapping[str, Any], prefix: str) -> bool:
    """Whether a checkpoint's convolution has a batch norm folded in, or is too old to say."""
    if (record := state.get(f"{prefix}weight{stored.FORMAT}")) is not None:
        return stored.recorded_layout(record).folded
    return f"{prefix}bias" in state and getattr(state.get(f"{prefix}weight"), "ndim", 0) == 2


def _apply_parametrization(empty: nn.Module, state: dict[str, Any], prefix: str, name: str) -> None:
    start = f"{prefix}parametrizations.{name}."
    if all(start + key in state for key in empty.state_dict()):
        saved = {key: state.pop(start + key) for key in empty.state_dict()}
        (parametrization := copy.deepcopy(empty).eval()).load_state_dict(saved, assign=True)
        state[prefix + name] = parametrization().detach()


def _is_float(state: dict[str, Any], key: str, weight: Tensor, note: Note | None) -> bool:
    """Whether the entry is a plain float weight, and not codes."""
    given = state[key]
    if key + stored.FORMAT in state or type(given) is QuantizedWeight:
        return False
    if not isinstance(given, Tensor) or given.dtype.itemsize == 1:
        return not isinstance(given, Tensor)
    # Version 0.1.0 stored a packed float matrix with nothing to mark it.
    released = _released_layout(weight, note)
    if released is not None and released.scale_dtype is None:
        return given.shape != released.matrix_shape or (
            not has_codes(weight) and given.shape == weight.shape and released.order == "rows"
        )
    return given.dim() <= weight.dim()


def _released_layout(weight: Any, note: Note | None) -> Layout | None:
    if note is not None:
        return note.released
    layout: Layout = weight._contents.layout
    return layout


def _load(module: nn.Module, name: str, key: str, entries: dict[str, Any]) -> list[str]:
    """Returns the keys that are missing, and then loads nothing."""
    weight: Any = module._parameters[name]
    note, given = notes_of(module).get(name), entries[key]
    released = _released_layout(weight, note)

    def replace(contents: Contents) -> None:
        module._parameters[name] = QuantizedWeight._parameter(contents, weight.dtype)

    if has_codes(given) and given._is_whole:
        layout = _accepted(given._contents.layout, weight, note)
        contents = Contents(layout, given._contents.tensors)
    elif key + stored.FORMAT in entries:
        layout = _accepted(stored.recorded_layout(entries[key + stored.FORMAT]), weight, note)
        if absent := [entry for entry in stored.keys_of(key, layout) if entry not in entries]:
            return absent
        contents = stored.contents_of(key, layout, entries)
    elif type(given) is QuantizedWeight or _is_float(entries, key, weight, note):
        if released is not None or getattr(given, "shape", None) != weight.shape:
            raise ValueError(
                f"the layer holds {weight._contents.layout} {list(weight.shape)}, and takes no "
                "float weight. Load the float model, and then quantize it"
            )
        # Version 0.1.0 left this weight in float, even if it was tied to one that it quantized.
        floats = given.detach().to("cpu", weight.dtype) * 1
        module._parameters[name] = nn.Parameter(floats, weight.requires_grad)
        return []
    elif released is None or given.dim() != 2:
        return [key + stored.FORMAT]
    else:
        if absent := [entry for entry in stored.keys_of(key, released) if entry not in entries]:
            return absent
        if (zero_point := entries.get(key + stored.ZERO_POINT)) is not None:
            released = dataclasses.replace(released, zero_point=int(zero_point))
        elif released.format.startswith("uint"):
            return [key + stored.ZERO_POINT]
        replace(stored.contents_of(key, released, entries))
        return []
    if type(weight) is QuantizedWeight and weight._is_whole:
        weight._contents.become(contents)
    else:
        replace(contents)
    return []


def _accepted(saved: Layout, weight: Any, note: Note | None) -> Layout:
    """The layout that the weight takes on, if it may."""
    own: Layout | None = weight._contents.layout if type(weight) is QuantizedWeight else None
    if saved.shape != weight.shape or (own and own.matrix_shape != saved.matrix_shape):
        raise ValueError(f"it has shape {list(saved.shape)}, and the layer {list(weight.shape)}")
    if own and (own.order, own.groups) != (saved.order, saved.groups):
        raise ValueError(f"it holds {saved.order}, and the layer takes {own.order}")
    if own and own.request and saved.request and own.folded != saved.folded:
        side = "it" if saved.folded else "the layer"
        raise ValueError(f"only {side} has a batch norm folded in; quantize both in one mode")
    if saved.request and saved.request == (note.request if note else own and own.request):
        # The same call made both, and so only the library's own choices can differ.
        return saved
    if own is None or not own.reads_like(saved):
        raise ValueError(f"it holds {saved}, and the layer {own or weight.dtype}")
    return dataclasses.replace(
        saved, activations=own.activations, request=own.request, folded=own.folded
    )
