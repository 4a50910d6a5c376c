"""Reads `config.json`, and refuses whatever is not a causal language model."""

import copy
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from opsmith._language.sources.pretrained.repository import Repository

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", *CAUSAL.values())


def read_config(repository: Repository) -> tuple[Any, dict[str, Any]]:
    """The config of the text model, with no quantization, and all that the file holds."""
    if (settings := repository.json("config.json")) is None:
        if (adapter := repository.json("adapter_config.json")) is not None:
            base = adapter.get("base_model_name_or_path") or "its base model"
            raise ValueError(f"it holds only an adapter. Merge it into {base}, and save the result")
        raise repository.missing("config.json (for a GGUF file, give the file's own path)")
    if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers does not know its model_type {kind!r}, and code that comes with a "
            "checkpoint is never run"
        )
    try:
        whole = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
    except StrictDataclassError as error:
        raise ValueError(f"config.json is not valid: {error}") from error
    config = getattr(whole, "text_config", None) or whole
    classes = whole.architectures or []
    if (
        config.model_type not in CAUSAL
        or getattr(whole, "is_encoder_decoder", False)
        or (classes and not any(name.endswith(_GENERATIVE) for name in classes))
    ):
        raise ValueError(f"{', '.join(classes) or kind} is not a causal language model")
    # A multimodal config may tie the text model's weights from outside.
    if getattr(whole, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    vars(config).pop("quantization_config", None)
    return config, settings


def stop_tokens_of(repository: Repository, settings: dict[str, Any], config: Any) -> list[int]:
    generation = repository.json("generation_config.json") or {}
    tokens: list[int] = []
    for source in (generation, settings, vars(config)):
        if (ids := source.get("eos_token_id")) is not None:
            tokens += [ids] if isinstance(ids, int) else ids
    # A config's default can lie outside a smaller vocabulary.
    return [token for token in dict.fromkeys(tokens) if 0 <= token < config.vocab_size]
