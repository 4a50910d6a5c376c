import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opsmith
from opsmith.bench.harness import threads
from support import jagged_attention as oracle


def sequences(lengths, heads=2, width=16, value_width=None, dtype=torch.float32, queries=None):
    tokens = sum(lengths)
    shapes = [(queries or tokens, width), (tokens, width), (tokens, value_width or width)]
    arrays = [torch.randn(n, heads, w).to(dtype).requires_grad_() for n, w in shapes]
    return *arrays, torch.tensor([0, *lengths]).cumsum(0)


def with_gradients(function, arrays, **options):
    out = function(*arrays, **options)
    gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return out, *torch.autograd.grad(out, arrays[:3], gradient.to(out.dtype))


def check(ours, theirs, arrays, **options):
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.half: 3e-3}[arrays[0].dtype]
    found = with_gradients(ours, arrays, **options)
    for mine, expected in zip(found, with_gradients(theirs, arrays, **options), strict=True):
        assert mine.dtype == arrays[0].dtype
        size = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(
            mine.double(), expected.double(), rtol=0, atol=tolerance * max(size, 0.05)
        )


def random_shapes(choose, least=0):
    sizes = [0, 1, 2, 5, 17, 95, 96, 97, 128, 129, 200, 390, 600]
    lengths = [max(choose.choice(sizes), least) for _ in range(choose.randint(1, 4))]
    return lengths, choose.randint(1, 3), choose.choice([1, 7, 16, 64]), choose.choice([3, 24, 70])


@pytest.mark.parametrize("seed", range(60))
def test_hstu_follows_its_rule(seed):
    choose = random.Random(seed)
    each = choose.choice([0, 0, 1, 9, 100])
    lengths, *widths = random_shapes(choose, each)
    dtype = choose.choice([torch.float32] * 3 + [torch.bfloat16, torch.half])
    targets = [choose.choice([0, min(n, 3), n // 2, n]) for n in lengths]
    check(
        opsmith.hstu_attention,
        oracle.hstu,
        sequences(lengths, *widths, dtype, each * len(lengths)),
        max_seq_len=max(lengths) + choose.randint(1, 9),
        alpha=choose.choice([0.3, -1.0, 4.0]),
        causal=choose.random() < 0.6,
        num_targets=choose.choice([None, torch.tensor(targets), torch.tensor(targets).int()]),
        max_attn_len=choose.choice([0, 0, 1, 10, 150, 2**62]),
        contextual_seq_len=choose.choice([0, 0, 1, 4, 130]),
        min_full_attn_seq_len=choose.choice([0, 0, 5, 140]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_softmax_is_that_of_each_sequence(seed):
    choose = random.Random(seed)
    dtype = choose.choice([torch.float32] * 3 + [torch.bfloat16, torch.half])
    arrays = sequences(*random_shapes(choose), dtype)
    options = {"causal": seed % 2 == 0, "scale": choose.choice([None, 0.7, -0.2])}
    check(opsmith.jagged_attention, oracle.softmax, arrays, **options)


def attentions():
    yield opsmith.jagged_attention, {"causal": True}
    yield opsmith.jagged_attention, {"dropout_p": 0.3}
    yield opsmith.hstu_attention, {"max_seq_len": 900, "alpha": 0.2, "max_attn_len": 200}


# One long head is cut up among threads, and many short ones are not.
@pytest.mark.parametrize("lengths", [[700], [700, 3, 150], [90] * 9])
@pytest.mark.parametrize(("function", "options"), attentions())
def test_threads_change_no_bit(function, options, lengths):
    arrays, results = sequences(lengths, heads=1), []
    for count in (1, 2, 7):
        with threads(count):
            torch.manual_seed(0)
            results.append(with_gradients(function, arrays, **options))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_has_one_mask_in_both_passes(causal):
    lengths, p = [150, 0, 260], 0.25
    arrays = q, k, _, offsets = sequences(lengths)
    # With equal scores, and the identity for values, the result shows the mask.
    identity = torch.cat([torch.eye(n, max(lengths)) for n in lengths])[:, None].expand(-1, 2, -1)
    torch.manual_seed(5)
    shown = opsmith.jagged_attention(0 * q, k, identity, offsets, dropout_p=p).split(lengths)
    masks = [part.transpose(0, 1)[..., : len(part)] != 0 for part in shown]
    assert masks[2].float().mean() == pytest.approx(1 - p, abs=0.005)
    parts = [masks[2][0, :96, :96], masks[2][1, :96, :96], masks[2][0, 96:192, :96]]
    parts += [masks[2][0, :96, 128:224], masks[0][0, :96, :96]]
    for other in parts[1:]:
        assert (parts[0] == other).float().mean() == pytest.approx(p**2 + (1 - p) ** 2, abs=0.03)

    def dropping(*given):
        torch.manual_seed(5)
        return opsmith.jagged_attention(*given, causal=causal, dropout_p=p)

    def recomputed(*given):
        torch.manual_seed(5)
        options = {"causal": causal, "dropout_p": p}
        return checkpoint(opsmith.jagged_attention, *given, use_reentrant=False, **options)

    def expected(*given):
        return oracle.softmax(*given, causal=causal, kept=[mask / (1 - p) for mask in masks])

    check(dropping, expected, arrays)
    check(recomputed, expected, arrays)
    assert not opsmith.jagged_attention(*arrays, dropout_p=1.0).any()


@pytest.mark.parametrize(("function", "options"), attentions())
def test_a_nan_stays_in_its_own_sequence(function, options):
    arrays = sequences([40, 30, 20])
    with torch.no_grad():
        for array in arrays[:3]:
            array[40:70] = torch.nan
    for result in with_gradients(function, arrays, **options):
        assert result[40:70].isnan().all()
        assert result[:40].isfinite().all()
        assert result[70:].isfinite().all()


def test_large_scores_do_not_overflow():
    arrays = sequences([300])
    for result in with_gradients(opsmith.jagged_attention, arrays, scale=1e4):
        assert result.isfinite().all()
    check(opsmith.hstu_attention, oracle.hstu, arrays, max_seq_len=300, alpha=50.0)


def test_a_long_history_with_a_window_takes_no_square():
    # Its whole scores would take 160 GB, and some minutes.
    arrays = sequences([200_000], heads=1, width=8)
    options = {"max_seq_len": 200_000, "alpha": 1.0, "max_attn_len": 20}
    out, *_ = with_gradients(opsmith.hstu_attention, arrays, **options)
    end = [array[-50:] for array in arrays[:3]]
    expected = oracle.hstu(*end, torch.tensor([0, 50]), **options)
    torch.testing.assert_close(out[-20:].double(), expected[-20:], rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize(("function", "options"), attentions())
def test_it_trains_inside_a_compiled_model(function, options):
    def model(projected, offsets):
        return function(*projected.unbind(1), offsets, **options).square().sum()

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in ([5, 30], [100, 0, 9]):
        projected = torch.randn(sum(lengths), 3, 2, 8, requires_grad=True)
        gradients = []
        for call in (model, compiled):
            torch.manual_seed(1)
            loss = call(projected, torch.tensor([0, *lengths]).cumsum(0))
            gradients += torch.autograd.grad(loss, projected)
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([0, 4, 9])}, r"tokens \(10\), but go from 0 to 9"),
        ({"offsets": torch.tensor([1, 4, 10])}, "but go from 1 to 10"),
        ({"offsets": torch.tensor([0, 12, 10])}, "must ascend, but entry 2 is 10, after 12"),
        ({"max_seq_len": 5}, "sequence 1 has 6 tokens, but max_seq_len is 5"),
        ({"max_seq_len": 0}, "max_seq_len must be positive"),
        ({"num_targets": torch.tensor([5, 0])}, r"num_targets\[0\] is 5, but that sequence has 4"),
        ({"num_targets": torch.tensor([0, -1])}, r"num_targets\[1\] is -1"),
        ({"num_targets": torch.tensor([0])}, r"num_targets must have shape \[2\]"),
        ({"max_attn_len": -1}, "max_attn_len must not be negative"),
        ({"q": torch.zeros(3, 2, 16)}, "q has 3 rows, which is neither"),
        (
            {"q": torch.zeros(12, 2, 16)},
            "q has 6 rows for each sequence, but sequence 0 has only 4",
        ),
        ({"k": torch.zeros(10, 1, 16)}, r"k must have shape \[10, 2, 16\]"),
        ({"v": torch.zeros(10, 2, 16).double()}, "v must be float32"),
    ],
)
def test_mistakes_are_named(change, message):
    given = dict(zip(("q", "k", "v", "offsets"), sequences([4, 6]), strict=True))
    with pytest.raises(RuntimeError, match=f"hstu_attention: .*{message}"):
        opsmith.hstu_attention(**{**given, "max_seq_len": 8, "alpha": 1.0, **change})


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_probability_is_from_0_to_1(p):
    with pytest.raises(RuntimeError, match="dropout_p must be from 0 to 1"):
        opsmith.jagged_attention(*sequences([3]), dropout_p=p)


def test_no_gradient_is_dropped_in_silence():
    arrays = sequences([5])
    with pytest.raises(TypeError, match="alpha is a number, and gets no gradient"):
        opsmith.hstu_attention(*arrays, max_seq_len=5, alpha=torch.ones((), requires_grad=True))
    out = opsmith.jagged_attention(*arrays)
    (slope,) = torch.autograd.grad(out.sum(), arrays[0], create_graph=True)
    with pytest.raises(RuntimeError, match="jagged_attention has no second derivative"):
        slope.sum().backward()
