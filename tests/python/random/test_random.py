import copy
import json
import pickle
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import special, stats

from opsmith.random import Engine, Generator, Sobol

ENGINES = get_args(Engine)
COUNT = 200_000
SIGNIFICANCE = 1e-4


def words(count, *arguments, **place):
    return Generator(*arguments, **place).bits_(torch.empty(count, dtype=torch.uint32)).numpy()


def test_published_streams():
    assert words(4, 0xDEADBEEFDEADBEEF).tolist() == [0xDA5C487B, 0x89CA764F, 0x45D09968, 0x70458958]
    assert words(4, 0, "xorwow").tolist() == [1658062815, 633775184, 2811841078, 4174562784]
    assert words(2, 0, "xorwow", subsequence=1).tolist() == [2775040388, 1406973819]
    fractions = Generator(12345, "mrg32k3a").uniform_(torch.empty(4, dtype=torch.float64))
    assert (fractions * 4294967087).round().tolist() == [
        3078005992,
        631176402,
        2684665388,
        3616026351,
    ]
    assert words(1, 5489, "mt19937", offset=9999) == 4123659995


def test_mt19937_jumps_to_where_numpy_steps():
    peer = np.random.MT19937()
    peer._legacy_seeding(7)
    peer.random_raw(2**26 + 11, output=False)
    assert np.array_equal(words(700, 7, "mt19937", offset=2**26 + 11), peer.random_raw(700))


def test_numbers_come_from_words_as_documented():
    w = words(4000, 5).astype(np.uint64)

    def drawn(method, dtype, count):
        return getattr(Generator(5), method)(torch.empty(count, dtype=dtype)).numpy()

    def box_muller(u):
        radius, angle = (
            np.sqrt(-2 * np.log(u[::2].astype(np.longdouble))),
            8 * np.arctan(np.longdouble(1)) * u[1::2],
        )
        return np.stack([radius * np.sin(angle), radius * np.cos(angle)], 1).ravel()

    singles = w.astype(np.float32) * np.float32(2**-32) + np.float32(2**-32)
    assert np.array_equal(drawn("uniform_", torch.float32, 4000), singles)
    assert np.array_equal(
        drawn("uniform_", torch.float64, 2000), (w[::2] + (w[1::2] >> 11 << 32) + 1) * 2.0**-53
    )
    halves = (words(4000, 5).view(np.uint16) + 1.0) * 2**-16
    assert np.array_equal(drawn("uniform_", torch.float16, 8000), halves.astype(np.float16))
    for dtype, u in [
        (torch.float32, singles),
        (torch.float64, ((w[::2] ^ w[1::2] << 21) + 1) * 2.0**-53),
    ]:
        eps, normal = torch.finfo(dtype).eps, drawn("normal_", dtype, len(u))
        np.testing.assert_allclose(normal, box_muller(u), rtol=3 * eps, atol=1e-18)
        np.testing.assert_allclose(
            drawn("log_normal_", dtype, len(u)), np.exp(normal.astype(np.longdouble)), rtol=2 * eps
        )
    long_words = words(20, 5, "threefry4x64").view(np.uint64)
    assert np.array_equal(
        Generator(5, "threefry4x64").uniform_(torch.empty(10).double()),
        ((long_words >> 11) + 1) * 2.0**-53,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("engine", ENGINES)
def test_continuous_distributions(engine, dtype):
    generator, x = Generator(2024, engine), torch.empty(COUNT, dtype=dtype)
    for method, parameters, expected in [
        (generator.uniform_, (-2, 3), stats.uniform(-2, 5)),
        (generator.normal_, (1, 3), stats.norm(1, 3)),
        (generator.log_normal_, (0.5, 2), stats.lognorm(2, scale=np.exp(0.5))),
    ]:
        sample = method(x, *parameters).numpy()
        assert stats.kstest(sample, expected.cdf).pvalue > SIGNIFICANCE
        assert stats.spearmanr(sample[1:], sample[:-1]).pvalue > SIGNIFICANCE


def assert_follows(sample, expected):
    edges = np.unique(expected.ppf(np.linspace(0.0002, 0.9998, 200)))
    counts = np.bincount(np.searchsorted(edges, sample.numpy()), minlength=len(edges) + 1)
    shares = np.diff([0, *expected.cdf(edges), 1])
    assert not counts[shares < 1e-12].any()
    assert (
        stats.chisquare(counts[shares >= 1e-12], len(sample) * shares[shares >= 1e-12]).pvalue
        > SIGNIFICANCE
    )


@pytest.mark.parametrize("engine", ["philox", "mrg32k3a", "mt19937"])
def test_discrete_distributions(engine):
    generator, x = Generator(7, engine), torch.empty(COUNT, dtype=torch.int64)
    for rate in (0.01, 1, 7.5, 64, 5000, 1e9):
        assert_follows(generator.poisson_(x, rate), stats.poisson(rate))
    assert_follows(generator.bernoulli_(x, 0.03), stats.bernoulli(0.03))
    weights = torch.arange(50.0).square() * (torch.arange(50) % 7 != 0)
    assert weights[generator.discrete_(x, weights)].all()
    shares = (weights.double() / weights.sum()).numpy()
    assert_follows(x, stats.rv_discrete(values=(range(50), shares)))


def test_edges_of_the_parameters():
    generator, x = Generator(1), torch.empty(1000)
    assert not generator.poisson_(x, 0).any()
    assert not generator.bernoulli_(x.bool(), 0).any()
    assert generator.bernoulli_(x.half(), 1).eq(1).all()
    assert generator.discrete_(x.char(), [0, 1e308, 0, 1e308]).unique().tolist() == [1, 3]
    assert generator.log_normal_(x, 0, 1e30).unique().tolist() == [0, torch.inf]
    assert generator.normal_(x.bfloat16(), 3, 0).eq(3).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_state_saves_and_restores(engine):
    generator = Generator(2**32 - 1, engine, offset=2**63)
    generator.normal_(torch.empty(77))
    loaded = Generator(0)
    loaded.load_state_dict(json.loads(json.dumps(generator.state_dict())))
    twins = [loaded, copy.copy(generator), pickle.loads(pickle.dumps(generator))]
    expected = generator.normal_(torch.empty(5, 9))
    assert all(torch.equal(twin.normal_(torch.empty(9, 5).T), expected) for twin in twins)
    assert not torch.equal(generator.normal_(torch.empty(5, 9)), expected)


def test_a_compiled_function_moves_on():
    compiled, eager = Generator(3), Generator(3)
    function = torch.compile(
        lambda x: x + compiled.normal_(torch.empty_like(x)), fullgraph=True, backend="aot_eager"
    )
    for _ in range(2):
        assert torch.equal(function(torch.zeros(9)), eager.normal_(torch.empty(9)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.uniform_(x, 2, 1), "in order"),
        (lambda g, x: g.uniform_(x, -3e38, 3e38), "finite distance"),
        (lambda g, x: g.normal_(x, 0, -1), "not negative"),
        (lambda g, x: g.normal_(x.int()), "got int32"),
        (lambda g, x: g.normal_(x[:1].expand(5)), "out"),
        (lambda g, x: g.normal_(x.requires_grad_()), "no_grad"),
        (lambda g, x: g.bernoulli_(x, torch.nan), "probability"),
        (lambda g, x: g.poisson_(x, -1), "rate"),
        (lambda g, x: g.poisson_(x.byte(), 250), "cannot hold"),
        (lambda g, x: g.discrete_(x, [0, 0]), "no weight is positive"),
        (lambda g, x: g.discrete_(x, [1, -1]), r"weights\[1\]"),
        (lambda g, x: g.bits_(x.bool()), "Bernoulli"),
        (lambda g, x: g.load_state_dict({"format": 2}), "format 1"),
        (lambda g, x: Generator(-1), "seed must be"),
        (lambda g, x: Generator(2**32, "mt19937"), r"below 2\^32"),
        (lambda g, x: Generator(1, offset=2**64 - 1), "the stream ends"),
        (lambda g, x: Sobol(torch.tensor([[4, 2]]), 3).draw(5), "need more than 2 direction"),
        (lambda g, x: Sobol(torch.tensor([[8]]), 3), "more than 3 bits"),
        (lambda g, x: Sobol.from_polynomials([(0, [2])]), "dimension 2"),
    ],
)
def test_a_refusal_names_its_cause_and_draws_nothing(call, message):
    generator = Generator(1)
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(generator, torch.zeros(5))
    assert generator.state_dict() == Generator(1).state_dict()


@pytest.mark.parametrize("scramble", [False, True])
def test_sobol_goes_on_from_pytorchs_engine(scramble):
    engine = torch.quasirandom.SobolEngine(37, scramble, seed=1).fast_forward(5)
    sobol = Sobol.from_engine(engine)
    assert torch.equal(sobol.draw(3000), engine.draw(3000))
    assert torch.equal(sobol.draw(9, torch.float64), engine.draw(9, dtype=torch.float64))


@pytest.mark.parametrize("bits", [32, 64])
def test_sobol_from_polynomials(bits):
    rows = [
        (0, [1]),
        (1, [1, 3]),
        (1, [1, 3, 1]),
        (2, [1, 1, 1]),
        (1, [1, 1, 3, 3]),
        (4, [1, 3, 5, 13]),
        (2, [1, 1, 5, 5, 17]),
    ]
    points = stats.qmc.Sobol(8, scramble=False).random(4096)
    assert np.array_equal(Sobol.from_polynomials(rows, bits).draw(4096, torch.float64), points)
    normal = Sobol.from_polynomials(rows, bits).draw(4096, torch.float64, normal=True)
    np.testing.assert_allclose(normal, special.ndtri(points + 2.0 ** -(bits + 1)), 1e-13, 1e-15)
    whole = Sobol.from_polynomials(rows, bits).draw(4096, torch.int64).numpy().view(np.uint64)
    assert np.array_equal(whole * 2.0**-bits, points)
