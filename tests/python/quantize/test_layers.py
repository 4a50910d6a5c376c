"""What a program has added to its layers, or does with them, survives quantizing."""

import copy
import pickle
import types

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import opsmith
from opsmith.nn import Conv2d, QuantizedLinear
from support.architectures import error, inputs_for, tiny_model
from support.models import (
    Everything,
    calls_of,
    dequantized_twin,
    everything_inputs,
    quantized_names,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm")

LAYERS = {
    "linear": (lambda: nn.Linear(32, 8), (3, 32)),
    "convolution": (lambda: nn.Conv2d(8, 8, 3), (2, 8, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 8, 3), (2, 8, 5, 5)),
}
DERIVATIONS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "pruning of both": lambda layer: prune.l1_unstructured(
        prune.ln_structured(layer, "weight", 0.5, 2, 0), "bias", 0.5
    ),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_kind_of_weight_runs_on_the_kernels(mode):
    original, inputs = Everything().eval(), everything_inputs()
    with mode():
        model = opsmith.quantize_(copy.deepcopy(original), "int4")
    assert len(quantized_names(model)) == 8
    assert model.head.weight is model.tokens.weight
    with mode():
        calls = calls_of(lambda: model(*inputs))
        assert_close(model(*inputs), dequantized_twin(model, original)(*inputs))
    # Only the lookup, and the weight that the model itself computes with, are decoded.
    assert calls == {"convolve": 1, "gather_weights": 2, "linear": 4, "linear_sliced": 3}
    images = inputs[1].requires_grad_()
    pair = (model, dequantized_twin(model, original))
    assert_close(*(torch.autograd.grad(each(*inputs).sum(), images) for each in pair))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("derivation", DERIVATIONS)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_derived_weight_is_the_one_that_the_next_call_would_use(kind, derivation, training):
    build, shape = LAYERS[kind]
    trained, model, again = (
        nn.Sequential(DERIVATIONS[derivation](build())).train(training) for _ in range(3)
    )
    model.load_state_dict(trained.state_dict())
    alone = (QuantizedLinear if kind == "linear" else Conv2d).from_float(model[0], "float32")
    opsmith.quantize_(model, "float32")
    expected = trained(x := torch.randn(shape))
    assert_close([model(x), alone(x)], [expected, expected])
    assert quantized_names(model) == ["0"]
    opsmith.quantize_(again, "float32").load_state_dict(model.state_dict())
    assert_close(again(x), expected)


@pytest.mark.parametrize("weights", ["int4", "uint4", "int8", "mxfp4"])
def test_pruned_weights_stay_zero(weights):
    layer = prune.l1_unstructured(nn.Linear(96, 64), "weight", 0.05)
    nn.init.uniform_(layer.weight_orig, -0.2, 1)
    model = opsmith.quantize_(nn.Sequential(layer), weights, group_size=32)
    assert not model[0].weight[layer.weight_mask == 0].any()


def test_pruning_after_quantizing():
    model, x = opsmith.quantize_(nn.Sequential(nn.Linear(32, 8)), "int8"), torch.randn(3, 32)
    values = model[0].weight + 0
    prune.l1_unstructured(model[0], "weight", 0.5)
    assert_close(model(x), x @ (values * model[0].weight_mask).T + model[0].bias)


def test_a_weight_that_the_program_derives_in_its_own_way_stays_float():
    noisy, hooked = nn.Linear(8, 8), nn.Linear(8, 8)
    parametrize.register_parametrization(noisy, "weight", nn.Dropout())
    hooked.half_of_it = nn.Parameter(hooked._parameters.pop("weight") / 2)
    hooked.register_forward_pre_hook(
        lambda layer, _: setattr(layer, "weight", 2 * layer.half_of_it)
    )
    model, x = nn.Sequential(noisy, hooked, nn.Linear(8, 8)).eval(), torch.randn(3, 8)
    expected = model(x)
    assert_close(opsmith.quantize_(model, "float32")(x), expected)
    assert quantized_names(model) == ["2"]
    assert "computes its weight anew" in opsmith.quantization_report(model)["1"].reason
    with pytest.raises(ValueError, match="layer '0': it cannot be quantized, because the layer"):
        opsmith.quantize_(model, "int8", overrides={"0": "int8"})


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_hooks_run_and_their_handles_remove_them(kind, calibrate):
    build, shape = LAYERS[kind]
    model, x = nn.Sequential(build(), nn.Tanh()).eval(), torch.randn(shape)
    plain = model(x)
    handles = [
        model[0].register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
        model[0].register_forward_hook(lambda layer, _, out: out + layer.offset),
    ]
    model[0].offset = 0.5
    expected = model(x)
    opsmith.quantize_(model, "int8", calibration=[x] if calibrate else None)
    assert error(model(x), expected) < 0.03
    for handle in handles:
        handle.remove()
    assert error(model(x), plain) < 0.03


def test_hooks_of_the_backward_pass_and_of_checkpoints():
    model, seen = nn.Sequential(nn.Linear(8, 8)), []
    model[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    model[0].register_state_dict_post_hook(lambda *_: seen.append("saved"))
    model[0].register_load_state_dict_pre_hook(lambda layer, *_: seen.append(layer))
    opsmith.quantize_(model, "int8")
    model(torch.randn(3, 8, requires_grad=True)).sum().backward()
    model.load_state_dict(model.state_dict())
    assert seen == ["backward", "saved", model[0]]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_float_models_dtypes(dtype, gradients):
    original, inputs = Everything().eval(), everything_inputs()
    model, dtypes = opsmith.quantize_(copy.deepcopy(original), "int8"), ([], [])
    for each, seen in zip((model, original), dtypes, strict=True):
        for layer in (each.tokens, each.patches, each.plain, each.scaled, each.experts, each.head):
            layer.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.dtype))
    inputs[1].requires_grad_(gradients)
    with torch.autocast("cpu", dtype):
        assert error(model(*inputs).float(), original(*inputs).float()) < 0.03
        assert calls_of(lambda: model(*inputs))["gather_weights"] == 2
    assert dtypes[0][:6] == dtypes[1]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_before_or_after_keeps_codes_and_ties(dtype, first):
    original, inputs = Everything().eval(), everything_inputs()
    model = opsmith.quantize_(copy.deepcopy(original).to(dtype if first else None), "int8")
    model.to(dtype=dtype, memory_format=torch.channels_last).share_memory()
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert len(quantized_names(model)) == 8
    assert model.head.weight is model.tokens.weight
    out = pickle.loads(pickle.dumps(model))(*inputs)
    assert out.dtype == dtype
    assert error(out.float(), original(*inputs)) < 0.03


def test_settings_that_change_later_are_followed():
    original, x = nn.Sequential(nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 9, 9)
    model = opsmith.quantize_(copy.deepcopy(original), "float32")
    for layer in (original[0], model[0]):
        layer.stride, layer.padding, layer.dilation = 2, [1, 2], (2, 1)
    assert_close(model(x), original(x))


def test_a_lone_layer_and_other_padding():
    for layer in (nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")):
        expected = layer(x := torch.randn(1, 3, 5, 5))
        assert_close(opsmith.quantize_(layer, "float32")(x), expected)
        assert "convolve" in calls_of(lambda layer=layer, x=x: layer(x))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_scripted_parts_other_layouts_and_torch_fx():
    layers = [nn.Linear(32, 32), torch.jit.script(nn.Linear(32, 8))]
    expected = nn.Sequential(*layers)(x := torch.randn(3, 32))
    model = opsmith.quantize_(nn.Sequential(*layers), "float32")
    assert_close([model(x), model(x.to_sparse())], [expected, expected])
    assert "TorchScript" in opsmith.quantization_report(model)["1"].reason
    model = opsmith.quantize_(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Linear(32, 8)), "int8")
    assert_close(torch.fx.symbolic_trace(model)(images := x.expand(2, 3, 3, 32)), model(images))


class Holding(nn.Module):
    """It reaches its layers and weights in ways that PyTorch does not know of."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e = (nn.Linear(32, 32) for _ in range(5))
        self.steps = [self.a, self.b.forward, types.SimpleNamespace(layer=self.c)]
        self.view, self.biases = self.d.weight.detach().T, {"e": self.e.bias}

    def forward(self, x):
        x = self.steps[2].layer(self.steps[1](self.steps[0](x)))
        return self.e(x @ self.view) + self.biases["e"]


def test_layers_in_lists_and_closures_are_the_quantized_ones():
    model, fresh = (opsmith.quantize_(Holding(), "int4") for _ in "ab")
    assert quantized_names(model) == ["a", "b", "c", "e"]
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x := torch.randn(3, 32)), model(x))
    assert calls_of(lambda: model(x)) == {"linear": 4}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("padded", [(3, 4), (1,)])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_gives_the_same_at_padded_positions(padded, norm, mode):
    layer, last = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), nn.LayerNorm(32)
    nn.init.normal_(last.bias)
    model, x = nn.TransformerEncoder(layer, 2, last if norm else None).eval(), torch.randn(2, 5, 32)
    padding = torch.zeros(2, 5, dtype=torch.bool)
    padding[0, padded] = True
    with mode():
        expected = model(x, src_key_padding_mask=padding)
        assert_close(opsmith.quantize_(model, "float32")(x, None, padding), expected)


def test_a_classifier_adapter_with_trainable_biases(tmp_path):
    config = peft.LoraConfig(task_type="SEQ_CLS", bias="all")
    model = peft.get_peft_model(tiny_model("BertForSequenceClassification"), config).eval()
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    opsmith.quantize_(model, "int8")
    assert [name for name, p in model.named_parameters() if p.requires_grad] == trainable
    model(tokens := torch.tensor([[5, 9]]), labels=torch.tensor([1])).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    base = opsmith.quantize_(tiny_model("BertForSequenceClassification"), "int8")
    assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path)(tokens).logits, model(tokens).logits
    )


def test_the_float_layers_stay_whole_for_another_model():
    layer, x = nn.Linear(32, 8), torch.randn(3, 32)
    expected = layer(x)
    model = opsmith.quantize_(nn.Sequential(layer), "int4")
    model[0].bias.zero_()
    assert torch.equal(layer(x), expected)
    assert layer.bias.requires_grad


@pytest.mark.parametrize("skip", [(), "encoder.layers.0"])
@torch.no_grad()
def test_pytorchs_transformer_with_padding(skip):
    model = nn.Transformer(32, 4, 2, 1, 64, batch_first=True).eval()
    source, target = torch.randn(2, 5, 32), torch.randn(2, 3, 32)
    padding = torch.arange(5) > torch.tensor([[2], [4]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(source, target, **masks)
    opsmith.quantize_(model, "float32", skip=skip)
    assert_close(model(source, target, **masks), expected)
    assert "gather_weights" not in calls_of(lambda: model(source, target, **masks))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("adapt_first", [False, True])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_trains_saves_and_merges(name, adapt_first, dora, tmp_path):
    def adapted(model):
        torch.manual_seed(1)
        options = {"target_modules": "all-linear", "init_lora_weights": False, "use_dora": dora}
        return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()

    def quantized(model):
        return opsmith.quantize_(model, "int8")

    original = adapted(tiny_model(name))
    first, second = (adapted, quantized) if adapt_first else (quantized, adapted)
    model, inputs = second(first(tiny_model(name))), inputs_for(original)
    assert error(model(**inputs).logits, original(**inputs).logits) < 0.05
    assert len(quantized_names(model)) == {"L": 16, "G": 10}[name[0]]
    gradients = []
    for each in (model, original):
        each(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        )
    assert error(*gradients) < 0.1
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = model(**inputs).logits

    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(quantized(tiny_model(name)), tmp_path)
    assert error(loaded(**inputs).logits, expected) < 1e-5
    merged = model.merge_and_unload()
    assert error(merged(**inputs).logits, expected) < 1e-4
    assert len(quantized_names(merged)) == 2
    assert len(quantized_names(quantized(merged))) == {"L": 16, "G": 10}[name[0]]
    assert error(merged(**inputs).logits, expected) < 0.05
