"""Tiny models with random weights, of the architectures of `transformers` and `timm`."""

import inspect

import torch
import transformers

# A configuration takes the ones that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embed_dim", "emb_dim"), 64),
    **dict.fromkeys(("embedding_size", "word_embed_proj_dim", "projection_dim"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "n_inner"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 96),
    **dict.fromkeys(("shared_expert_intermediate_size", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "pad_token_id"), 1),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id"), 2),
    "num_experts_per_tok": 2,
    "vocab_size": 200,
    "image_size": 32,
    "patch_size": 8,
    "max_source_positions": 16,
    "num_mel_bins": 8,
}


def tiny_config(kind, **changes):
    names = {name for name in inspect.signature(kind.__init__).parameters if name != "kwargs"}
    parts = {
        name: tiny_config(part).to_dict()
        for name, part in kind.sub_configs.items()
        if part is not transformers.AutoConfig
    }
    return kind(**{name: SIZES[name] for name in names & SIZES.keys()} | parts | changes)


def tiny_model(name, device="cpu", **changes):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    with torch.device(device):
        return kind(tiny_config(kind.config_class, **changes)).eval()


def inputs_for(model):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, 200, (2, 7), generator=generator)
    shapes = {
        "pixel_values": (2, 3, 32, 32),
        "input_features": (2, 8, 32),
        "input_values": (2, 800),
    }
    main = model.main_input_name
    inputs = {main: torch.randn(shapes[main], generator=generator) if main in shapes else tokens}
    if model.config.is_encoder_decoder and main != "pixel_values":
        inputs["decoder_input_ids"] = tokens
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        inputs["pixel_values"] = torch.randn(shapes["pixel_values"], generator=generator)
    return inputs


def first_floats(output):
    leaves = torch.utils._pytree.tree_leaves(output)
    return next(x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point())


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())
