"""Reading float checkpoints from folders and from the Hugging Face Hub."""

import re
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer, models
from transformers import (
    Gemma3Config,
    Gemma3ForCausalLM,
    Gemma3ForConditionalGeneration,
    PreTrainedTokenizerFast,
)

from opsmith._language.sources import open_checkpoint
from opsmith._language.sources.pretrained import repository
from support.checkpoints import KINDS, tiny_model
from support.decoded_weights import assert_same_logits
from support.quantized_folders import edit_json, edit_tensors


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_gives_the_original_logits(tmp_path, kind):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    checkpoint = open_checkpoint(tmp_path)
    assert not checkpoint.model.training
    assert {x.dtype for x in checkpoint.model.parameters()} == {torch.float32}
    assert not any(type(x).__name__ == "Conv1D" for x in checkpoint.model.modules())
    assert checkpoint.tokenizer() is None
    assert_same_logits(checkpoint, model)


@pytest.mark.parametrize("original_format", [True, False])
def test_experts_become_one_matrix_in_the_files_dtype(tmp_path, original_format):
    model = tiny_model("mixtral").bfloat16()
    model.save_pretrained(tmp_path, save_original_format=original_format)
    weight = open_checkpoint(tmp_path).weights["model.layers.1.mlp.experts.gate_up_proj"]
    assert (weight.shape, weight.held_as) == ((4 * 256, 64), torch.bfloat16)
    assert torch.equal(*weight.read(), model.model.layers[1].mlp.experts.gate_up_proj.flatten(0, 1))


@pytest.mark.parametrize("archive", [True, False])
def test_pickled_weights_without_the_base_models_prefix(tmp_path, archive):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path)
    state = model.transformer.state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=archive)
    assert_same_logits(open_checkpoint(tmp_path), model)


@pytest.mark.parametrize("stored", ["once", "twice", "differently"])
def test_weights_are_tied_unless_the_file_has_two_that_differ(tmp_path, stored):
    tiny_model("qwen2").save_pretrained(tmp_path)

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += stored == "differently"

    if stored != "once":
        edit_tensors(tmp_path, add_head)
    checkpoint = open_checkpoint(tmp_path)
    model, weights, tied = checkpoint.model, checkpoint.weights, stored != "differently"
    assert (weights["lm_head.weight"] is weights["model.embed_tokens.weight"]) == tied
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("original_format", [True, False])
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, original_format):
    text = tiny_model("gemma3")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=original_format)
    checkpoint = open_checkpoint(tmp_path)
    assert type(checkpoint.model) is Gemma3ForCausalLM
    assert_same_logits(checkpoint, text)


def test_stop_tokens_and_the_tokenizer(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[7, 9])
    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="b").save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.stop_tokens == [7, 9, 2]
    assert checkpoint.tokenizer().encode("ba") == [1, 0]
    assert checkpoint.tokenizer().chat_template == "b"


def test_reading_leaves_no_file_mapped(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    arrays = [weight.read() for weight in checkpoint.weights.values()]
    assert arrays
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Makes `tmp_path` the Hub's only model, owner/tiny, and lists the files that are fetched."""
    fetched = []

    def download(name, file):
        if name != "owner/tiny" or not (tmp_path / file).exists():
            raise LocalEntryNotFoundError(file)
        fetched.append(file)
        return str(tmp_path / file)

    monkeypatch.setattr(repository, "hf_hub_download", download)
    return fetched


def test_only_the_files_that_are_needed_are_downloaded(tmp_path, downloads):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    assert_same_logits(open_checkpoint("owner/tiny"), model)
    assert downloads == ["config.json", "model.safetensors", "generation_config.json"]


@pytest.mark.parametrize("source", ["owner/other", "./absent", "absent.gguf", Path("owner/tiny")])
def test_a_source_that_does_not_exist_is_named(tmp_path, downloads, source):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match=str(source)):
        open_checkpoint(source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "novel"}, "does not know its model_type 'novel'"),
        ({"model_type": "vit", "architectures": None}, "vit is not a causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification is not a causal"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"hidden_act": "SILU"}, "names 'SILU', which transformers does not know"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized with bitsandbytes"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "layout is gemv"),
        ({"quantization_config": {"quant_method": "gptq", "format": "marlin"}}, "is marlin"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, "8 bits, got 5"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_downloaded(
    tmp_path, downloads, settings, message
):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ValueError, match=message):
        open_checkpoint("owner/tiny")
    assert downloads == ["config.json"]


@pytest.mark.parametrize("source", ["absent.gguf", "absent.safetensors"])
def test_a_missing_file_is_not_looked_for_on_the_hub(downloads, source):
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        open_checkpoint(source)
    assert downloads == []


def test_missing_files_and_adapters_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        open_checkpoint(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    with pytest.raises(ValueError, match=r"only an adapter\. Merge it into owner/base"):
        open_checkpoint(tmp_path)
    model = tiny_model("llama")
    model.config.save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        open_checkpoint(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        open_checkpoint(tmp_path)


_EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda x: x.pop(_EXPERT), "experts.2.w3.weight of model.layers.1.mlp.experts.gate_up"),
        (lambda x: x.update({_EXPERT: x[_EXPERT].T}), f"{_EXPERT} must have shape [128, 64]"),
        (lambda x: x.update({_EXPERT: x[_EXPERT].char()}), f"{_EXPERT} is torch.int8"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(tmp_path, edit, message):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=re.escape(message)):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_truncated_file_is_refused(tmp_path, length):
    tiny_model("llama").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        open_checkpoint(tmp_path)
