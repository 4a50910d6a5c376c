"""Tiny random copies of real architectures, with no fallback, and at sizes that they never saw."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsmith
from support.programs import assert_same_results, error, operators_of

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = {**TINY, "vocab_size": 99, "max_position_embeddings": 80}
PATCHES = {**TINY, "image_size": 32, "patch_size": 8}
BATCH, LENGTH = Dim("batch", max=16), Dim("length", max=70)


def of_transformers(kind, name="AutoModel", attention=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    if attention:
        config._attn_implementation = attention
    made = getattr(transformers, name)
    return made.from_config(config) if name.startswith("Auto") else made(config)


def trained(model):
    """Fresh norms, biases and layer scales are ones and zeros, which would hide mistakes."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.normal_(
                0, 0.2
            )
    return model.eval()


def tokens(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(3, 98, (batch, length)), "attention_mask": mask.long()}


TEXT_MODELS = {
    "bert": lambda: of_transformers("bert", **TEXT),
    "bert, eager": lambda: of_transformers("bert", attention="eager", **TEXT),
    "distilbert": lambda: of_transformers(
        "distilbert",
        "AutoModelForSequenceClassification",
        dim=32,
        hidden_dim=48,
        n_layers=2,
        n_heads=4,
        vocab_size=99,
    ),
    "roberta": lambda: of_transformers("roberta", "AutoModelForMaskedLM", **TEXT),
    "mpnet": lambda: of_transformers("mpnet", **TEXT),
    "albert": lambda: of_transformers("albert", embedding_size=16, **TEXT),
    "deberta": lambda: of_transformers(
        "deberta-v2",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **TEXT,
    ),
    "modernbert": lambda: of_transformers("modernbert", pad_token_id=0, local_attention=8, **TEXT),
    "clip text": lambda: of_transformers(
        "clip_text_model", "CLIPTextModelWithProjection", eos_token_id=50, **TEXT
    ),
    "t5 encoder": lambda: of_transformers(
        "t5",
        "T5EncoderModel",
        d_model=32,
        d_ff=48,
        d_kv=8,
        num_layers=2,
        num_heads=4,
        vocab_size=99,
        feed_forward_proj="gated-gelu",
    ),
    "gpt2": lambda: of_transformers(
        "gpt2",
        "AutoModelForCausalLM",
        n_embd=32,
        n_layer=2,
        n_head=4,
        vocab_size=99,
        use_cache=False,
    ),
    "llama": lambda: of_transformers(
        "llama", "AutoModelForCausalLM", num_key_value_heads=2, use_cache=False, **TEXT
    ),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
@torch.no_grad()
def test_text(name):
    model = trained(TEXT_MODELS[name]())
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (BATCH, LENGTH))
    program = opsmith.compile(model, (), tokens(1, 9), dynamic_shapes=shapes)
    assert program.fallbacks == []
    assert "softmax" not in operators_of(program) or name in ("deberta", "mpnet")
    for shape in ((1, 9), (3, 61), (1, 1), (16, 2)):
        given = tokens(*shape)
        found, expected = program(**given), model(**given)
        assert type(found) is type(expected)
        assert_same_results(found, expected)


FIXED_SIZE_MODELS = {
    "vit": (
        lambda: of_transformers("vit", "AutoModelForImageClassification", **PATCHES),
        (3, 32, 32),
    ),
    "clip vision": (
        lambda: of_transformers("clip_vision_model", "CLIPVisionModelWithProjection", **PATCHES),
        (3, 32, 32),
    ),
    "dinov2": (lambda: of_transformers("dinov2", **PATCHES), (3, 48, 40)),
    "whisper encoder": (
        lambda: (
            of_transformers(
                "whisper",
                d_model=32,
                encoder_layers=2,
                decoder_layers=1,
                encoder_attention_heads=4,
                decoder_attention_heads=4,
                encoder_ffn_dim=48,
                decoder_ffn_dim=8,
                max_source_positions=30,
                num_mel_bins=10,
            ).encoder
        ),
        (10, 60),
    ),
    "wav2vec2": (
        lambda: of_transformers(
            "wav2vec2",
            conv_dim=(8, 8),
            conv_kernel=(10, 3),
            conv_stride=(5, 2),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
            **TINY,
        ),
        (400,),
    ),
    "timm vit": (
        lambda: timm.create_model("test_vit", img_size=32, dynamic_img_size=False),
        (3, 32, 32),
    ),
    "padded as TensorFlow": (
        lambda: timm.create_model("test_efficientnet", pad_type="same"),
        (3, 48, 50),
    ),
    "swin": (
        lambda: timm.create_model(
            "swin_tiny_patch4_window7_224",
            img_size=56,
            embed_dim=8,
            depths=(2, 1),
            num_heads=(1, 2),
        ),
        (3, 56, 56),
    ),
    "encoder layers": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2),
        (7, 16),
    ),
}


@pytest.mark.parametrize("name", FIXED_SIZE_MODELS)
@torch.no_grad()
def test_inputs_of_one_size(name):
    build, shape = FIXED_SIZE_MODELS[name]
    model = trained(build())
    program = opsmith.compile(model, torch.randn(2, *shape), dynamic_shapes=({0: BATCH},))
    assert program.fallbacks == []
    for batch in (1, 5):
        x = torch.randn(batch, *shape)
        assert_same_results(program(x), model(x))


def narrow(name, **settings):
    return lambda: timm.create_model(name, num_classes=10, **settings)


IMAGE_MODELS = {
    "resnet": narrow("test_resnet"),
    "mobilenet v2": narrow("mobilenetv2_035"),
    "mobilenet v3": narrow("mobilenetv3_small_050"),
    "efficientnet": narrow("test_efficientnet"),
    "convnext": narrow("test_convnext"),
    "standardized weights": narrow("test_nfnet"),
    "transformers' resnet": lambda: of_transformers(
        "resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]
    ),
    "transformers' convnext": lambda: of_transformers(
        "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
}


@pytest.mark.parametrize("name", IMAGE_MODELS)
@torch.no_grad()
def test_images(name):
    model = trained(IMAGE_MODELS[name]())
    sizes = {0: BATCH, 2: Dim.AUTO, 3: Dim.AUTO}
    program = opsmith.compile(model, torch.randn(1, 3, 96, 80), dynamic_shapes=(sizes,))
    assert program.fallbacks == []
    for shape in ((1, 3, 96, 80), (3, 3, 67, 130), (2, 3, 64, 64)):
        x = torch.randn(shape)
        assert_same_results(program(x), model(x))


@torch.no_grad()
def test_named_sizes_may_go_down_to_one_pixel_of_features():
    model, side = trained(IMAGE_MODELS["resnet"]()), Dim("side", min=32, max=512)
    program = opsmith.compile(
        model, torch.randn(1, 3, 64, 64), dynamic_shapes=({2: side, 3: side},)
    )
    x = torch.randn(1, 3, 32, 32)
    assert_same_results(program(x), model(x))
    with pytest.raises(
        RuntimeError, match=r"must have shape \[1, 3, side, side\], where side is 40"
    ):
        program(torch.randn(1, 3, 40, 48))
    with pytest.raises(RuntimeError, match="with side from 32 to 512"):
        program(torch.randn(1, 3, 31, 31))


@torch.no_grad()
def test_timms_batch_norms_are_folded_and_the_network_stays_int8():
    model, x = trained(IMAGE_MODELS["mobilenet v2"]()), torch.randn(4, 3, 64, 64)
    kinds = {name.partition(" ")[0] for name in operators_of(opsmith.compile(model, x))}
    assert kinds == {"convolution", "mean", "linear"}
    program = opsmith.compile(model, x, weights="int8", calibration=[x])
    assert [name for name in operators_of(program) if "codes" not in name] == ["linear"]
    assert error(program(x), model(x)) < 0.25
