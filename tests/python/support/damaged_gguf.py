"""GGUF files that are damaged as a fuzzer's bytes say.

Random bytes would seldom get past a file's lengths and counts. So most choices change one setting
or one tensor's description, and leave the file's syntax sound.
"""

import copy
import functools
import struct
import tempfile
from pathlib import Path

import gguf
import numpy as np

from opsmith._language.sources import open_checkpoint
from support.checkpoints import KINDS, save_gguf, tiny_model

_NUMBERS = (0, 1, 2, 3, 7, 16, 64, 255, 2**16, 2**31 - 1, 2**32 - 1)
_VALUES = (
    *(struct.pack("<II", 4, number) for number in _NUMBERS),
    *(struct.pack("<If", 6, number) for number in (0, -1, 0.5, 4, 1e38, np.inf, np.nan)),
    *(
        struct.pack("<IQ", 8, len(text)) + text
        for text in (b"", b"yarn", b"longrope", b"llama", b"gpt2")
    ),
    struct.pack("<Ii", 5, -1),
    struct.pack("<IQ", 10, 2**63),
    struct.pack("<I?", 7, True),
    struct.pack("<IIQ", 9, 4, 0),
    struct.pack("<IIQII", 9, 4, 2, 1, 0),
    struct.pack("<IIQQ", 9, 8, 1, 1) + b"a",
)
_SETTINGS = (
    "attention.causal attention.key_length attention.sliding_window expert_count expert_used_count "
    "attention.sliding_window_pattern final_logit_softcapping pooling_type rope.freq_base_swa "
    "rope.scale_linear rope.scaling.attn_factor rope.scaling.factor rope.scaling.type "
    "rope.scaling.original_context_length rope.scaling.yarn_beta_fast rope.scaling.yarn_truncate"
)
_OTHER_KEYS = (
    "general.alignment general.type split.count tokenizer.ggml.bos_token_id "
    "tokenizer.ggml.eot_token_id tokenizer.ggml.token_type tokenizer.ggml.tokens"
)


@functools.cache
def _sound_file(kind):
    """Its keys with their encoded values, its tensors' descriptions, its data, and more keys."""
    with tempfile.TemporaryDirectory() as folder:
        save_gguf(tiny_model(kind), path := Path(folder, "model"), "Q8_0")
        reader = gguf.GGUFReader(path)
        fields = {
            name: b"".join(part.tobytes() for part in field.parts[2:])
            for name, field in reader.fields.items()
            if not name.startswith("GGUF.")
        }
        tensors = [
            [x.name, x.shape.tolist(), int(x.tensor_type), x.data_offset - reader.data_offset]
            for x in reader.tensors
        ]
        architecture = reader.fields["general.architecture"].contents()
        keys = [*fields, *_OTHER_KEYS.split(), *(f"{architecture}.{x}" for x in _SETTINGS.split())]
        return fields, tensors, path.read_bytes()[reader.data_offset :], keys


def _encoded(fields, tensors):
    def text(name):
        return struct.pack("<Q", len(name)) + name.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields))
    header += b"".join(text(key) + value for key, value in fields.items())
    for name, shape, kind, offset in tensors:
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return bytearray(header + bytes(-len(header) % 32))


def damaged_file(choices):
    choices = iter(choices)

    def pick(options):
        return options[next(choices, 0) % len(options)]

    fields, tensors, data, keys = _sound_file(pick(tuple(KINDS)))
    fields, tensors, spoiled = dict(fields), copy.deepcopy(tensors), []
    for _ in range(pick(range(4))):
        way, tensor = pick(range(12)), pick(tensors)
        if way < 6:
            fields[pick(keys)] = pick(_VALUES)
        elif way == 6:
            fields.pop(pick(keys), None)
        elif way == 7:
            tensor[1][pick(range(len(tensor[1])))] = pick((*_NUMBERS, 2**63))
        elif way == 8:
            tensor[1] = [*tensor[1], 1] if pick((False, True)) else tensor[1][:1]
        elif way == 9:
            tensor[pick((2, 3))] = pick((*range(32), *_NUMBERS))
        elif way == 10:
            tensor[0] = pick((pick(tensors)[0], "rope_freqs.weight", "rope_factors_long.weight"))
        else:
            spoiled.append((pick(range(256)) * 256 + pick(range(256)), pick(range(256))))
    header = _encoded(fields, tensors)
    for position, byte in spoiled:
        header[position % len(header)] = byte
    return bytes(header) + data


def open_damaged(choices, path):
    """Returns whether the file opened and its weights were read. It may be refused with a
    `ValueError` that names it, and must do nothing else."""
    path.write_bytes(damaged_file(choices))
    try:
        checkpoint = open_checkpoint(path)
    except ValueError as error:
        if str(path) not in str(error):
            raise
        return False
    for weight in checkpoint.weights.values():
        weight.read()
    return True
