"""Random language models of two layers, in which every setting and weight affects the logits."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GEMMA3 = {
    "full_attention": {"rope_type": "linear", "rope_theta": 2000.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


def _settings(kind, width):
    """The model's type, and what sets it apart."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    return {
        "llama": ("llama", {}),
        "llama3-rope": ("llama", {"rope_parameters": dict(_LLAMA3), "tie_word_embeddings": True}),
        "qwen2": ("qwen2", {"tie_word_embeddings": True}),
        "qwen3": ("qwen3", {"head_dim": width // 2}),
        "mistral": ("mistral", {"sliding_window": 8}),
        "gemma3": (
            "gemma3_text",
            {
                "head_dim": width // 2,
                "query_pre_attn_scalar": width // 2,
                "sliding_window": 8,
                "layer_types": ["sliding_attention", "full_attention"],
                "rope_parameters": {name: dict(each) for name, each in _GEMMA3.items()},
            },
        ),
        "phi3": ("phi3", {"original_max_position_embeddings": 512}),
        "gpt2": ("gpt2", {"layer_norm_epsilon": 1e-2}),
        "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        "qwen2_moe": ("qwen2_moe", experts | {"shared_expert_intermediate_size": 3 * width}),
        "qwen3_moe": ("qwen3_moe", experts | {"head_dim": width // 2, "norm_topk_prob": True}),
    }[kind]


KINDS = (
    *("llama", "llama3-rope", "qwen2", "qwen3", "mistral", "gemma3", "phi3", "gpt2"),
    *("mixtral", "qwen2_moe", "qwen3_moe"),
)


def tiny_model(kind, *, width=64, seed=0, **overrides):
    """One of `KINDS`, with 4 heads and 160 tokens, of which 2 is the stop token.

    GGUF's K types need a width of 256. The overrides are settings of the config.
    """
    model_type, own = _settings(kind, width)
    settings = {
        "vocab_size": 160,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if kind != "gpt2":
        settings |= {
            "intermediate_size": 2 * width,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        }
    config = AutoConfig.for_model(model_type, **settings | own | overrides)
    with torch.random.fork_rng(), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            _draw(model.get_submodule(name.rpartition(".")[0]), parameter)
    return model


def _draw(module, parameter):
    if parameter.dim() == 1:
        parameter.add_(0.3 * torch.randn_like(parameter))
    elif isinstance(module, nn.Embedding):
        # With larger embeddings, a tied model would only ever repeat its last token.
        parameter.normal_(
            std=2 / module.embedding_dim**0.5 / getattr(module, "embed_scale", 4) ** 0.5
        )
    else:
        inputs = parameter.size(0 if isinstance(module, Conv1D) else -1)
        parameter.normal_(std=1.3 / inputs**0.5)
