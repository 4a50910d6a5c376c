"""Tiny random copies of any of the causal models of `transformers`."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = {
    160: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim intermediate_size_mlp "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dff",
    4: "num_attention_heads n_head n_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok eos_token_id",
    1: "bos_token_id n_group topk_group first_k_dense_replace",
    0: "pad_token_id",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank qk_nope_head_dim",
    8: "sliding_window attention_chunk_size rotary_dim qk_rope_head_dim window_size",
    512: "max_position_embeddings n_positions",
}


def tiny_config(model_type, **overrides):
    defaults = AutoConfig.for_model(model_type).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    settings = {name: size for name, size in sizes.items() if name in defaults}
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    return AutoConfig.for_model(model_type, **settings | overrides)


def tiny_decoder(model_type, **overrides):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = tiny_config(model_type, **overrides)
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.13)
    return model.eval()
