"""Posterior draws, against the Dirichlet law's marginals."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, keys, logged

# Pair (0, 0) goes to state 1 three times and to state 2 once. Pair (0, 1) has no data.
STEPS = [(0, 0, 1, 1), (0, 0, 2, 1), (0, 0, 6, 1), (0, 0, 7, 2), (1, 0, 0, 0), (2, 0, 0, 0)]
COUNTS = jo.count(logged([(*step, "") for step in STEPS], 3, 2))
PRIOR = np.zeros((3, 2, 3))
PRIOR[0], PRIOR[1, 1] = [[0, 0.5, 2], [0.3, 0, 0.6]], [1e-6, 3e-6, 0]


def drawn(**options):
    def one(key):
        mdp = jo.sample_model(key, COUNTS, 0.9, **options)
        return mdp.to_dense(), mdp.reward, mdp.initial

    return [np.asarray(x, float) for x in jax.jit(jax.vmap(one))(keys(4000))]


def is_beta(x, a, b):
    return stats.kstest(x, stats.beta(a, b).cdf).pvalue > 1e-3


def test_rows_are_dirichlet_and_zeros_stay():
    rows = drawn(prior=PRIOR)[0]
    np.testing.assert_allclose(rows.sum(-1), 1, rtol=1e-5)
    assert is_beta(rows[:, 0, 0, 1], 3.5, 3)
    assert is_beta(rows[:, 0, 1, 0], 0.3, 0.6)
    assert not rows[:, 0, [0, 1], [0, 1]].any()
    assert rows[:, 1, 1].mean(0) == pytest.approx([0.25, 0.75, 0], abs=0.03)


@pytest.mark.slow
def test_without_a_prior_it_is_the_bayesian_bootstrap(x64):
    rows, rewards, starts = drawn()
    assert is_beta(rows[:, 0, 0, 1], 3, 1)
    assert is_beta(starts[:, 0], 4, 2)
    assert rewards[:, 0, 0].mean() == pytest.approx(4, abs=0.06)
    assert rewards[:, 0, 0].var() == pytest.approx(np.var([1, 2, 6, 7]) / 5, rel=0.08)
    np.testing.assert_allclose(rows[:, 0, 1], rows[:, 0, 0], rtol=1e-5)


@pytest.mark.slow
def test_a_model_as_the_prior_and_known_rewards():
    prior = jo.MDP.from_dense(np.full((3, 2, 3), 1 / 3), np.zeros((3, 2)), 0.5)
    table = np.arange(18.0).reshape(3, 2, 3)
    rows, rewards, _ = drawn(prior=prior, prior_weight=6, reward=table)
    assert is_beta(rows[:, 0, 0, 1], 5, 5)
    np.testing.assert_allclose(rewards, (rows * table).sum(-1), rtol=1e-5)


@pytest.mark.slow
def test_draws_have_derivatives_by_the_prior():
    def chance(weight, key):
        return jo.sample_model(key, COUNTS, 0.9, prior=weight).to_dense()[0, 0, 1]

    slopes = jax.jit(jax.vmap(jax.grad(chance), (None, 0)))(0.5, keys(4000))
    assert slopes.mean() == pytest.approx(-5 / 5.5**2, rel=0.08)  # Of (3 + w) / (4 + 3 w).
    assert_lowers_for_cuda(chance, 0.5, jax.random.key(0))


def test_refusals():
    with pytest.raises(ValueError, match=r"prior\[0, 0, 1\] is -0.5"):
        jo.sample_model(jax.random.key(0), COUNTS, 0.9, prior=-PRIOR)
    with pytest.raises(TypeError, match="key must be"):
        jo.sample_model(0, COUNTS, 0.9)
