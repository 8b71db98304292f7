import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxoff.sampling import bits, draws, walking
from jaxoff.sampling.alias import alias_tables
from jaxoff.sampling.graph import Graph

SHAPE = 2000, 100


def streams(seed):
    return bits.split(bits.word(seed), jnp.arange(SHAPE[1]))


def fit(sample, law, bins=60):
    """Return the chi-square p-value over about equally likely bins, with thin ones in the tails."""
    levels = np.r_[1e-4, 1e-3, np.arange(1, bins) / bins, 1 - 1e-3, 1 - 1e-4]
    edges = np.unique(law.ppf(levels))
    edges = edges[law.sf(edges) > 2e-5]
    expected = np.diff(np.r_[0, law.cdf(edges), 1]) * len(sample)
    observed = np.bincount(np.searchsorted(edges, sample), minlength=len(expected))
    return stats.chisquare(observed, expected).pvalue


def test_the_generator_is_splitmix64(dtype):
    # The first outputs for seed 1234567, as every reference implementation gives them.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    high, low = bits.split(bits.word(1234567), jnp.arange(3))
    assert [(int(h) << 32) + int(x) for h, x in zip(high, low, strict=True)] == expected


def test_scaling_is_a_96_bit_product(dtype):
    high, low, size = np.random.default_rng(0).integers(1, 2**32, (3, 500), dtype=np.uint32)
    words = bits.packed(bits.Word(jnp.array(high), jnp.array(low)))
    whole, fraction = bits.scaled(words, jnp.array(size // 2))
    got = [[int(x) for x in column] for column in (whole, *bits.halves(fraction))]
    exact = [
        ((int(h) << 32) + int(x)) * int(n // 2) for h, x, n in zip(high, low, size, strict=True)
    ]
    assert [(w << 64) + (h << 32) + x for w, h, x in zip(*got, strict=True)] == exact


@pytest.mark.slow
def test_binomial_poisson_and_gamma_laws(dtype):
    binomial, gamma = jax.jit(draws.binomial), jax.jit(draws.gamma)
    large = 2e9 if dtype == np.float32 else 1e13
    cases = [(1, 0.3), (7, 0.5), (20, 0.5), (19, 0.5), (99, 0.1), (101, 0.1), (4000, 0.01)]
    cases += [(1e6, 0.37), (large, 0.5), (large, 2 / large), (large, 1e-4)]
    laws = [
        stats.binom(int(n), p) if n * p < 1e11 else stats.norm(n * p, n**0.5 / 2) for n, p in cases
    ]
    for mean in (0.2, 9.9, 10.1, 3000, 1e9):
        cases.append((draws.poisson_trials(), mean / draws.poisson_trials()))
        laws.append(stats.poisson(mean))
    for seed, (case, law) in enumerate(zip(cases, laws, strict=True)):
        sample = binomial(streams(seed), *(np.full(SHAPE, x, dtype) for x in case), SHAPE[0])
        assert fit(np.ravel(sample), law) > 1e-4, case
    for shape in (1, 2, 30, 1e4, large / 100):
        sample = gamma(streams(0), np.full(SHAPE, shape, dtype), SHAPE[0])
        assert fit(np.ravel(sample), stats.gamma(shape)) > 1e-4, shape


def test_rare_successes_keep_their_rate_in_float32():
    uniform = bits.uniform(bits.Word(np.uint32([4, 4]), np.uint32([0, 2**31])), np.float32)
    np.testing.assert_allclose(uniform, [4 / 2**32, 4.5 / 2**32], rtol=1e-6)
    drawn = draws._invert(jnp.array([0.99e-9, 1.01e-9]), jnp.ones(2), jnp.full(2, 1e-9))
    assert drawn.tolist() == [1, 0]


@pytest.mark.parametrize("build", [alias_tables, jax.jit(alias_tables)], ids=["numpy", "jax"])
def test_alias_tables_hold_their_laws(build, dtype):
    for seed in range(20):
        random = np.random.default_rng(seed)
        law = np.sort(random.integers(0, 1 + 3 * seed, 300))
        weight = random.choice([0, 1e-9, 1], 300) * (random.random(300) if seed % 2 else 1)
        weight[np.unique(law, return_index=True)[1]] = 1
        threshold, alias = (np.asarray(x) for x in build(law, weight.astype(dtype)))
        implied = threshold + np.bincount(alias, 1 - threshold.astype(float), 300)
        expected = weight / np.bincount(law, weight)[law] * np.bincount(law)[law]
        np.testing.assert_allclose(implied, expected, rtol=1000 * np.finfo(dtype).eps)


def test_long_alias_tables_hold_their_laws():
    random = np.random.default_rng(0)
    # One law is longer than the pieces in which such tables are built.
    law = np.repeat(np.arange(2001), random.permutation([150_000, *random.integers(1, 200, 2000)]))
    weight = random.random(len(law))
    threshold, alias = alias_tables(law, weight)
    implied = threshold + np.bincount(alias, 1 - threshold, len(law))
    expected = weight / np.bincount(law, weight)[law] * np.bincount(law)[law]
    np.testing.assert_allclose(implied, expected, rtol=1e-8)


def test_a_walks_packed_tables_keep_a_rare_arcs_rate(dtype):
    law = np.array([1e-9, 0.25, 0, 0.6, 0.15 - 1e-9, 1])
    source, target = np.array([0, 0, 0, 0, 0, 1], np.int32), np.array([0, 0, 1, 1, 1, 0], np.int32)
    table = walking.tables(Graph(source, target, law, None, 1))
    high, low = (x[:5].astype(np.uint64) for x in bits.halves(table.choice))
    alias = low & table.alias_bits
    kept = high * 2.0**-32 + (low - alias) * 2.0**-64
    drawn = (kept + np.bincount(alias.astype(int), 1 - kept, 5)) / 5
    np.testing.assert_allclose(drawn, law[:5], rtol=1e-8)
