"""One of each thing that users store. `python -m support.stored FOLDER` records them.

Each entry builds a module as a user's program would, and says how to use it. A recording holds the
module's state and what using it then gave, so a later release must load one and repeat the other.
"""

import copy
import json
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import opsmith
from opsmith import optim
from opsmith.nn import QuantizedTableBatchedEmbedding, TableBatchedEmbedding

BAGS = (torch.tensor([0, 3, 3, 1, 4, 2]), torch.tensor([0, 3, 3, 4, 6]))
ROWS = torch.linspace(-1, 1, 64).view(2, 32)
IMAGES = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)
ROW_TYPES = ("float32", "float16", "int8", "int4", "int2", "fp8", "fp8_e5b15")
ENGINES = (
    "philox",
    "threefry4x32",
    "threefry2x64",
    "threefry4x64",
    "xorwow",
    "mrg32k3a",
    "mt19937",
)


def tables(optimizer=None, **options):
    return TableBatchedEmbedding({"a": (5, 3), "b": (6, 4)}, optimizer=optimizer, **options)


def train(module):
    """Reads the rows again after a step, which shows the optimizer's state too."""
    module(*BAGS).square().sum().backward()
    if module.optimizer is not None:
        module.optimizer.step()
    return module(*BAGS)


def served():
    trained = TableBatchedEmbedding(dict.fromkeys(ROW_TYPES, (5, 8)), "mean")
    types = {name: name for name in ROW_TYPES}
    return QuantizedTableBatchedEmbedding.from_float(trained, types, keep={"int4": 0.6})


def serve(module):
    return module(torch.arange(35) % 5, torch.arange(36))


def linear(weights, **options):
    return lambda: opsmith.quantize_(nn.Sequential(nn.Linear(32, 3)), weights, **options)


def network(weights, **options):
    def build():
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)]
        return opsmith.quantize_(nn.Sequential(*layers).eval(), weights, **options)

    return build


def parallel():
    group = opsmith.Communicator()
    return nn.Sequential(
        opsmith.nn.ColumnParallelLinear.from_float(nn.Linear(32, 8), group, "int8"),
        opsmith.nn.RowParallelLinear.from_float(nn.Linear(8, 3), group, "int8"),
    )


def on_rows(module):
    return module(ROWS)


def on_images(module):
    return module(IMAGES)


DECAY = {"weight_decay": 0.5, "weight_decay_mode": "decoupled_global"}
TABLES = {
    "dense": (tables, train),
    "sgd": (lambda: tables(optim.SGD(0.1), dtype=torch.float16), train),
    "adagrad": (lambda: tables(optim.Adagrad(0.1), deferred=True), train),
    "rowwise": (lambda: tables(optim.RowwiseAdagrad(0.1, **DECAY)), train),
    "adam": (lambda: tables(optim.Adam(0.1, rowwise_bias_correction=True)), train),
    "adam_bfloat16": (lambda: tables(optim.Adam(0.1, state_dtype=torch.bfloat16)), train),
    "served": (served, serve),
}
MODULES = {
    **TABLES,
    **{
        f"linear_{weights}": (linear(weights), on_rows)
        for weights in ("float32", "float16", "bfloat16", "int8", "fp8_e4m3", "fp8_e5m2")
    },
    **{f"linear_{w}": (linear(w), on_rows) for w in ("hifloat8", "mxfp8", "mxfp4")},
    "linear_int4": (linear("int4", group_size=16, offsets=True, activations="int8"), on_rows),
    "parallel": (parallel, on_rows),
    "network": (network("float32"), on_images),
    "dynamic": (network("int8", activations="int8"), on_images),
    "calibrated": (network("int8", calibration=[IMAGES]), on_images),
    "sparse": (lambda: opsmith.nn.SparseConv2d.from_float(nn.Conv2d(3, 4, 1)), on_images),
}


class Branching(nn.Module):
    """A fold that cannot be proved safe, a derived weight, a router and an adapter."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 2, padding="same", bias=False), nn.BatchNorm2d(8)
        self.norm.running_var.uniform_(0.2, 3)
        self.up = nn.ConvTranspose2d(8, 8, 2, groups=2)
        self.normalised = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.gate, self.experts = nn.Linear(8, 8), nn.ModuleList([nn.Linear(8, 8)])
        self.lora_A = nn.Sequential(nn.Linear(8, 8))

    def forward(self, x, features=False):
        x = self.conv(x)
        x = self.normalised(self.up(x if features else self.norm(x)).mean((2, 3)))
        return self.gate(x) * self.experts[0](x) + self.lora_A(x)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
        self.norm.running_var.uniform_(0.2, 3)

    def forward(self, x):
        return self.last(self.norm(self.conv(x)).relu())

    def features(self, x):
        return self.conv(x)


def language_model(kind):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=2, max_position_embeddings=8, tie_word_embeddings=True, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def on_tokens(model):
    return model(BAGS[0][None]).logits


# Whole models, for which the same call may choose other formats in a later release.
QUANTIZED = {
    "two ways": (
        lambda: opsmith.quantize_(TwoWays().eval(), "int8", calibration=[IMAGES]),
        on_images,
    ),
    "llama": (lambda: opsmith.quantize_(language_model("llama"), "int4"), on_tokens),
    "gpt2": (
        lambda: opsmith.quantize_(language_model("gpt2"), "int8", activations="int8"),
        on_tokens,
    ),
    "narrow gpt2": (lambda: opsmith.quantize_(language_model("gpt2"), "bfloat16"), on_tokens),
    "branching": (lambda: opsmith.quantize_(Branching().eval(), "uint4"), on_images),
    "grouped": (lambda: opsmith.quantize_(Branching().eval(), "int4", group_size=8), on_images),
}
PICKLED_LAYERS = {
    **{name: MODULES[name] for name in ("linear_int4", "linear_mxfp8", "calibrated", "sparse")},
    "convolutions": (
        lambda: opsmith.quantize_(
            nn.Sequential(
                nn.Conv2d(3, 4, 2, padding="same"), nn.ConvTranspose2d(4, 6, 2, 2, groups=2)
            ),
            "int8",
            activations="int8",
        ),
        on_images,
    ),
}


@torch.no_grad()
def record_quantized(path):
    built = {name: (build(), use) for name, (build, use) in (QUANTIZED | PICKLED_LAYERS).items()}
    kept = {
        name: (model.state_dict() if name in QUANTIZED else model, use(model))
        for name, (model, use) in built.items()
    }
    torch.save(kept, path)


def collection():
    import torchrec

    configs = [torchrec.EmbeddingBagConfig(5, 4, name, feature_names=[name]) for name in "ab"]
    return opsmith.torchrec.fuse(torchrec.EmbeddingBagCollection(configs), optim.Adam(0.1))


def train_collection(model):
    import torchrec

    features = torchrec.KeyedJaggedTensor(["a", "b"], BAGS[0], offsets=BAGS[1])
    model(features).values().square().sum().backward()
    return model(features).values()


def whole_model():
    """Tables of every kind between dense layers, so that parameters are numbered around them."""
    return nn.ModuleDict(
        {
            "first": nn.Linear(32, 1),
            "fused": tables(optim.SGD(0.1)),
            "deferred": tables(optim.Adagrad(0.1), deferred=True),
            "dense": tables(),
            "collection": collection(),
            "last": nn.Linear(3 * 7 + 8, 1),
        }
    )


def train_whole_model(model, dense):
    import torchrec

    def predict():
        features = torchrec.KeyedJaggedTensor(["a", "b"], BAGS[0], offsets=BAGS[1])
        pooled = [model[name](*BAGS) for name in ("fused", "deferred", "dense")]
        pooled.append(model["collection"](features).values())
        return model["last"](torch.cat(pooled, dim=1)) + model["first"](ROWS)

    dense.zero_grad()
    predict().square().sum().backward()
    dense.step()
    model["deferred"].optimizer.step()
    return predict()


def record_whole_model(path):
    model = whole_model()
    train_whole_model(model, dense := torch.optim.Adam(model.parameters(), 0.1))
    fused = opsmith.torchrec.optimizer_state(model)
    stored = copy.deepcopy(
        {"model": model.state_dict(), "fused": fused, "dense": dense.state_dict()}
    )
    torch.save({**stored, "result": train_whole_model(model, dense).detach()}, path)


def draw(generator):
    return generator.bits_(torch.empty(6, dtype=torch.int32)).tolist()


def record(folder):
    torch.manual_seed(2026)
    stored, pickled = {}, {}

    def keep(name, kind, tensors):
        stored.update({f"{name}/{kind}/{k}": t.detach().clone() for k, t in tensors.items()})

    for name, (build, use) in MODULES.items():
        use(module := build())
        keep(name, "state", module.state_dict())
        if name in TABLES:
            pickled[name] = copy.deepcopy(module)
        keep(name, "result", {"": use(module)})
    pickled["served"].save(folder / "embeddings.safetensors")
    pickled["optimizer_state_dict"] = pickled["adagrad"].optimizer.state_dict()

    train_collection(model := collection())
    keep("fuse", "state", model.state_dict())
    keep("fuse", "optimizer", opsmith.torchrec.optimizer_state(model))
    torch.save(model, folder / "collection.pt")
    keep("fuse", "result", {"": train_collection(model)})

    stored = {key: tensor.contiguous() for key, tensor in stored.items()}
    safetensors.torch.save_file(stored, folder / "state_dicts.safetensors")
    torch.save(pickled, folder / "pickles.pt")

    generators = []
    for engine in ENGINES:
        draw(generator := opsmith.random.Generator(7, subsequence=3, engine=engine))
        generators.append({"state": generator.state_dict(), "next": draw(generator)})
    lines = ",\n".join(map(json.dumps, generators))
    (folder / "generators.json").write_text(f"[\n{lines}\n]\n")
    record_whole_model(folder / "whole_model.pt")
    record_quantized(folder / "quantized.pt")


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    record(target)
