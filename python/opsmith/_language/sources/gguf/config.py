"""Makes the `transformers` config that a GGUF file's metadata describes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from opsmith._language.sources.gguf.blocks import floats_of, matrices_of
from opsmith._language.sources.gguf.header import Header
from opsmith._language.sources.skeleton import check_shape

Settings = dict[str, Any]

_DIVISORS = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
ROTARY_TENSORS = (_DIVISORS, _SHORT, _LONG)
"""The tensors that hold settings, and not weights."""


def config_of(header: Header) -> Any:
    if (kind := header.entry("general.type", str, default="model")) != "model":
        raise ValueError(f"it is not a whole model: its general.type is {kind!r}")
    if header.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"its architecture is {header.architecture!r}, and those supported in GGUF files are "
            f"{', '.join(_ARCHITECTURES)}"
        )
    if not header.get("attention.causal", bool, default=True) or header.get("pooling_type", int):
        raise ValueError("it is an embedding or ranking model, and not a causal language model")
    # Looking for the layers first keeps a damaged count from building millions of them.
    for layer in range(layers := header.count("block_count", most=2**32)):
        header.tensor(f"blk.{layers - 1 - layer}.attn_norm.weight")
    settings = {
        "vocab_size": _matrix_shape(header, "token_embd.weight")[0],
        "hidden_size": header.count("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": header.count("attention.head_count"),
        "max_position_embeddings": _context(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": header.entry("tokenizer.ggml.bos_token_id", int),
        "eos_token_id": header.entry("tokenizer.ggml.eos_token_id", int),
        "pad_token_id": None,
    }
    try:
        return AutoConfig.for_model(**settings, **_ARCHITECTURES[header.architecture](header))
    except StrictDataclassError as error:
        raise ValueError(f"its settings are not valid: {error}") from error


def scale_frequencies(header: Header, model: Any) -> None:
    """Applies Llama 3's scaling, of which a file has only the result: each frequency's divisor."""
    if _DIVISORS not in header.tensors:
        return
    if header.architecture != "llama" or _LONG in header.tensors:
        raise ValueError(f"the tensor {_DIVISORS} has no place in its {header.architecture} model")
    rotary = model.model.rotary_emb
    divisors = _frequency_factors(header, _DIVISORS)
    rotary.inv_freq = rotary.inv_freq / divisors
    rotary.original_inv_freq = rotary.inv_freq.clone()


def _matrix_shape(header: Header, name: str) -> tuple[int, ...]:
    """Its rows and columns, which the file has been found to hold."""
    return matrices_of(header.tensor(name))[0].shape


def _context(header: Header) -> int:
    return header.count("context_length", most=2**32)


def _head_width(header: Header) -> int:
    even_share = header.count("embedding_length") // header.count("attention.head_count")
    return header.count("attention.key_length", even_share)


def _rotary_width(header: Header) -> int:
    return header.count("rope.dimension_count", _head_width(header))


def _frequency_factors(header: Header, name: str) -> Tensor:
    check_shape(name, header.tensor(name).shape, (_rotary_width(header) // 2,))
    return floats_of(header.tensor(name))


def _epsilon(header: Header, key: str) -> float:
    if (value := header.real(key)) is None:
        raise ValueError(f"{header.architecture}.{key} is missing")
    return float(value)


def _rotary_base(header: Header, key: str) -> float:
    if (base := header.real(key, 10000.0)) <= 1:
        raise ValueError(f"{header.architecture}.{key} must be more than 1, got {base}")
    return float(base)


def _rotary(header: Header) -> Settings:
    kind = header.get("rope.scaling.type", str, default="linear")
    factor = header.real("rope.scaling.factor", header.real("rope.scale_linear")) or 1.0
    gain = header.real("rope.scaling.attn_factor", 1.0)
    context = _context(header)
    original = header.get("rope.scaling.original_context_length", int) or context
    rotary = {"rope_type": "default", "rope_theta": _rotary_base(header, "rope.freq_base")}
    if _LONG in header.tensors or kind == "longrope":
        return rotary | {
            "rope_type": "longrope",
            "short_factor": _frequency_factors(header, _SHORT).tolist(),
            "long_factor": _frequency_factors(header, _LONG).tolist(),
            "factor": context / original,
            "attention_factor": gain,
            "original_max_position_embeddings": original,
        }
    if kind == "yarn":
        given = {
            name: header.real(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")
        }
        given["truncate"] = header.get("rope.scaling.yarn_truncate", bool)
        return rotary | {
            "rope_type": "yarn",
            "factor": factor,
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
            "original_max_position_embeddings": original,
            **{name: value for name, value in given.items() if value is not None},
        }
    if kind not in ("none", "linear") or gain != 1:
        raise ValueError(f"rotary scaling {kind!r} with an attn_factor of {gain} is not supported")
    if kind == "linear" and factor != 1:
        return rotary | {"rope_type": "linear", "factor": factor}
    return rotary


def _decoder(header: Header, model_type: str) -> Settings:
    """The settings that every architecture with rotary positions has."""
    heads, width, rotary = (
        header.count("attention.head_count"),
        _head_width(header),
        _rotary(header),
    )
    if (rotated := _rotary_width(header)) != width:
        if model_type != "phi3":
            raise ValueError(
                f"rotating {rotated} of a head's {width} values is not supported for {model_type}"
            )
        # The product with the width is rounded down, so it must not fall just short.
        fraction = rotated / width
        exact = int(width * fraction) == rotated
        rotary["partial_rotary_factor"] = fraction if exact else math.nextafter(fraction, 1)
    return {
        "model_type": model_type,
        "intermediate_size": header.count("feed_forward_length"),
        "num_key_value_heads": header.count("attention.head_count_kv", heads),
        "head_dim": width,
        "rms_norm_eps": _epsilon(header, "attention.layer_norm_rms_epsilon"),
        "rope_parameters": rotary,
    }


def _window(header: Header) -> Any:
    return header.get("attention.sliding_window", int) or None


def _experts(header: Header, count_name: str) -> Settings:
    count = header.count("expert_count")
    return {count_name: count, "num_experts_per_tok": header.count("expert_used_count", most=count)}


def _llama(header: Header) -> Settings:
    window = {"sliding_window": _window(header)}
    if header.get("expert_count", int):
        return _decoder(header, "mixtral") | window | _experts(header, "num_local_experts")
    if _window(header):
        return _decoder(header, "mistral") | window
    return _decoder(header, "llama") | {
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _qwen_experts(header: Header) -> Settings:
    # Older files do not state the experts' width.
    width = _matrix_shape(header, "blk.0.ffn_down_exps.weight")[1]
    return _experts(header, "num_experts") | {"moe_intermediate_size": width}


def _qwen2_moe(header: Header) -> Settings:
    shared = _matrix_shape(header, "blk.0.ffn_down_shexp.weight")[1]
    own = {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}
    return _decoder(header, "qwen2_moe") | _qwen_experts(header) | own


def _qwen3_moe(header: Header) -> Settings:
    return _decoder(header, "qwen3_moe") | _qwen_experts(header) | {"norm_topk_prob": True}


def _gemma3(header: Header) -> Settings:
    settings, layers = _decoder(header, "gemma3_text"), header.count("block_count")
    # The pattern is either a flag for each layer, or the distance between layers with no window.
    pattern = header.get("attention.sliding_window_pattern", int, np.ndarray, default=6)
    pattern = pattern if _window(header) else 1
    if not isinstance(pattern, np.ndarray):
        pattern = [pattern == 0 or (layer + 1) % pattern for layer in range(layers)]
    local = {"rope_type": "default", "rope_theta": _rotary_base(header, "rope.freq_base_swa")}
    # No file states the scale of the queries. Like llama.cpp, this knows the one model that does
    # not scale by a head's width, the 27B, by its depth.
    even_share = header.count("embedding_length") // header.count("attention.head_count")
    return settings | {
        "query_pre_attn_scalar": even_share if layers == 62 else _head_width(header),
        "sliding_window": _window(header) or _context(header),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in pattern],
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": header.real("final_logit_softcapping") or None,
    }


def _phi3(header: Header) -> Settings:
    original = header.get("rope.scaling.original_context_length", int) or _context(header)
    own = {"sliding_window": _window(header), "original_max_position_embeddings": original}
    return _decoder(header, "phi3") | own


def _gpt2(header: Header) -> Settings:
    return {
        "model_type": "gpt2",
        "n_inner": header.count("feed_forward_length"),
        "layer_norm_epsilon": _epsilon(header, "attention.layer_norm_epsilon"),
    }


_ARCHITECTURES: dict[str, Callable[[Header], Settings]] = {
    "llama": _llama,
    "qwen2": lambda header: _decoder(header, "qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda header: _decoder(header, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
