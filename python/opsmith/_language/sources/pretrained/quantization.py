"""Chooses how to read a checkpoint's tensors, by its `quantization_config`."""

from collections.abc import Callable, Mapping
from typing import Any

from opsmith._language.sources.pretrained import awq, fp8, gptq, own
from opsmith._language.sources.stored import Stored
from opsmith._language.weights import Weight

Reader = Callable[[str, Mapping[str, Stored]], Weight | None]
"""Takes the name that a weight has in a float checkpoint, and all the stored tensors. It gives the
matrix, with a row for each output, or None if the weight is not quantized."""

_METHODS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "fp8": fp8.reader,
    "opsmith": lambda _: own.read,
}


def reader_for(settings: dict[str, Any]) -> Reader:
    text = settings.get("text_config") or {}
    options = settings.get("quantization_config") or text.get("quantization_config")
    if not options:
        # This also reads the `state_dict` of a quantized model, whose weights describe themselves.
        return own.read
    is_bitsandbytes = options.get("load_in_4bit") or options.get("load_in_8bit")
    method = options.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if method not in _METHODS:
        raise ValueError(
            f"it was quantized with {method or 'an unnamed method'}, and the supported methods are "
            f"{', '.join(_METHODS)}"
        )
    return _METHODS[method](options)
