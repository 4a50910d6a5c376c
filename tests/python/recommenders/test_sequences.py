"""Sequence recommenders as programs, beside the models themselves."""

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional

import opsmith
from support.bags import offsets_of
from support.programs import Function, operators_of
from support.recommenders import BATCHES, assert_agree, rounded

ITEMS, WIDTH, HEADS, LONGEST = 50, 16, 2, 150


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(WIDTH)
        self.project, self.output = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, offsets):
        projected = functional.silu(self.project(self.norm(x)))
        gate, q, k, v = projected.unflatten(-1, (4, HEADS, -1)).unbind(-3)
        return x + self.output(gate.flatten(-2) * self.attend(q, k, v, offsets).flatten(-2))


def hstu(q, k, v, offsets):
    return opsmith.hstu_attention(q, k, v, offsets, max_seq_len=LONGEST, alpha=0.3)


def sasrec(q, k, v, offsets):
    return opsmith.jagged_attention(q, k, v, offsets, causal=True)


class Sequential(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.ModuleList(Layer(attend) for _ in range(2))

    def forward(self, ids, offsets):
        places = torch.ops.opsmith.offsets_range(offsets[:-1], ids.size(0))
        x = self.items(ids) + self.positions(places)
        for layer in self.layers:
            x = layer(x, offsets)
        return x


def histories(samples=3, longest=5, least=0):
    lengths = torch.randint(longest + 1, (samples,)).clamp(min=least)
    return torch.randint(ITEMS, (int(lengths.sum()),)), offsets_of(lengths)


@pytest.mark.parametrize(
    ("attend", "node"), [(hstu, "hstu_attention"), (sasrec, "jagged_attention")]
)
def test_jagged_models_are_all_native_and_take_any_histories(attend, node, tmp_path):
    model = Sequential(attend).eval()
    program = opsmith.compile(model, histories(1, 5, 2), tables={"items": "int8"})
    assert program.fallbacks == []
    assert operators_of(program).count(node) == 2
    assert program.tables == {"items": "int8", "positions": "float32"}
    model.items.weight.data = rounded(model.items.weight, "int8")
    program.save(tmp_path / "model")
    assert_agree(opsmith.load(tmp_path / "model", tables="disk"), model, histories)


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_request_or_an_example_of_one_token(tokens):
    model = Sequential(hstu).eval()
    program = opsmith.compile(model, histories(1, 0, tokens))
    assert_agree(program, model, histories)
    assert_agree(program, model, lambda *_: histories(1, 0, 1))


def test_tables_stay_tables_when_the_weights_are_quantized():
    program = opsmith.compile(Sequential(hstu).eval(), histories(least=2), weights="int8")
    assert program.tables == {"items": "float32", "positions": "float32"}


class PerUser(Sequential):
    def __init__(self, count):
        super().__init__(sasrec)
        self.count = count

    def forward(self, ids, offsets):
        users = torch.arange(self.count(offsets) - 1)
        owners = users.repeat_interleave(offsets.diff(), output_size=len(ids))
        return super().forward(ids, offsets) * owners[:, None]


def test_len_and_repeats_hold_for_any_batch():
    model = PerUser(lambda offsets: len(offsets)).eval()
    program = opsmith.compile(model, histories(least=2))
    assert program.fallbacks == []
    assert_agree(program, model, histories)
    assert "len" not in globals()


def test_a_size_that_the_model_fixes_is_reported():
    model, example = PerUser(lambda offsets: int(offsets.size(0))).eval(), histories(least=2)
    with pytest.warns(UserWarning, match="fixes axis 0 of offsets at 4"):
        opsmith.compile(model, example)


def test_a_cache_that_the_model_makes_in_its_first_call_stays_real(tmp_path):
    class Lazy(Sequential):
        def forward(self, ids, offsets):
            if not hasattr(self, "mask"):
                self.mask = torch.ones(WIDTH, WIDTH).tril()
            return super().forward(ids, offsets) @ self.mask

    model = Lazy(hstu).eval()
    opsmith.Publisher(model, histories(least=2)).save(tmp_path / "model")
    assert_agree(opsmith.load(tmp_path / "model"), model, histories)


def test_scores_against_the_table_that_is_looked_up():
    class Scoring(Sequential):
        def forward(self, ids, offsets):
            return super().forward(ids, offsets)[offsets[1:] - 1] @ self.items.weight.T

    model = Scoring(hstu).eval()
    program = opsmith.compile(model, histories(least=1))
    assert program.fallbacks == []
    assert_agree(program, model, lambda *sizes: histories(*sizes, least=1))


def test_hstu_with_targets_and_a_window():
    class Ranking(nn.Module):
        def forward(self, x, offsets, targets):
            limits = {"max_attn_len": 3, "contextual_seq_len": 1, "max_seq_len": 20}
            return opsmith.hstu_attention(
                x, x, x, offsets, alpha=0.5, num_targets=targets, **limits
            )

    def candidates(samples, _=None):
        ids, offsets = histories(samples, 20, 4)
        return torch.randn(len(ids), 2, 8), offsets, torch.randint(3, (samples,))

    assert_agree(opsmith.compile(Ranking(), candidates(2)), Ranking(), candidates)


def test_padded_sasrec_of_pytorchs_own_layers():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.Embedding(ITEMS, WIDTH, padding_idx=0)
            self.positions = nn.Embedding(LONGEST + 1, WIDTH)
            self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, batch_first=True)

        def forward(self, ids):
            count = ids.size(1)
            x = self.items(ids) + self.positions(torch.arange(count))
            return self.layer(x, torch.ones(count, count, dtype=torch.bool).triu(1))[:, -1]

    def padded(samples, longest):
        return (torch.randint(ITEMS, (samples, longest + 1)),)

    model, any_size = Padded().eval(), torch.export.Dim.DYNAMIC
    shapes = ({0: any_size, 1: any_size},)
    program = opsmith.compile(model, padded(3, 4), tables="float32", dynamic_shapes=shapes)
    assert program.fallbacks == []
    assert_agree(program, model, padded)


def test_hstu_on_a_torchrec_collection():
    pytest.importorskip("torchrec")
    from support import torchrec_models as models

    class Keyed(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse, self.layer = models.sequences(), Layer(hstu)

        def forward(self, dense, features):
            rows = self.sparse(features)
            history = self.layer(rows["a"].values(), rows["a"].offsets())
            recent = torch.ops.fbgemm.jagged_to_padded_dense(history, [rows["a"].offsets()], [6])
            return recent.sum(1) * dense[:, :1] + rows["c"].to_padded_dense(2).mean(1)

    model = Keyed().eval()
    program = opsmith.compile(model, models.request())
    assert program.fallbacks == []
    assert_agree(program, model, models.request)


def there_and_back(x, offsets):
    padded = torch.ops.opsmith.jagged_to_padded_dense(x, [offsets], [5], -1.0)
    return padded, torch.ops.opsmith.dense_to_jagged(padded + 1, [offsets], x.size(0))


def test_padding_and_unpadding():
    def rows(*sizes):
        ids, offsets = histories(*sizes)
        return torch.randn(len(ids), 3), offsets

    model = Function(there_and_back)
    program = opsmith.compile(model, rows(*BATCHES[-2]))
    assert program.fallbacks == []
    assert_agree(program, model, rows)
    with pytest.raises(RuntimeError, match="offsets must ascend"):
        program(torch.randn(4, 3), tensor([0, 3, 2, 4]))


@pytest.mark.parametrize("offsets", [[0, 3, 2, 4], [0, 2, 5], [-1, 4]])
def test_attention_refuses_bad_offsets(offsets):
    model = Function(lambda x, offsets: sasrec(x, x, x, offsets))
    program = opsmith.compile(model, (torch.randn(5, 2, 4), tensor([0, 2, 5])))
    with pytest.raises(RuntimeError, match="offsets"):
        program(torch.randn(4, 2, 4), tensor(offsets))
