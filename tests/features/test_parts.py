import itertools

import numpy as np
import pytest
from scipy import optimize, stats

from jaxoff.features import prior
from jaxoff.features.basis import Basis
from jaxoff.features.support import _edges
from jaxoff.features.trees import grow


def test_the_kernels_functions_give_materns_covariance_at_the_centres():
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    basis = Basis.of(x, None, np.diag([4.0, 1, 0]), 20)
    functions = basis(basis.centres @ np.linalg.inv(basis.metric))[:, 4:]
    r = np.sqrt(3) * np.linalg.norm(basis.centres[:, None] - basis.centres[None], axis=2)
    np.testing.assert_allclose(functions @ functions.T, (1 + r) * np.exp(-r), atol=1e-3)


def test_the_prior_maximises_the_marginal_likelihood(monkeypatch):
    monkeypatch.setattr(prior, "_ROUNDS", 200)
    random, groups = np.random.default_rng(0), np.array([0] + 12 * [1])
    x, action = random.normal(size=(150, 13)) * (groups > 0) + (groups == 0), np.arange(150) % 2
    own = (np.eye(2)[action][:, :, None] * x[:, None]).reshape(150, -1)
    y = x @ random.normal(size=13) + 0.3 * own @ random.normal(size=26) + random.normal(size=150)

    def surprise(logs):
        shared, apart = (
            np.where(groups, np.exp(a), b) for a, b in zip(logs, (1e6, 1e4), strict=True)
        )
        covariance = (x * shared) @ x.T + (own * np.tile(apart, 2)) @ own.T + np.eye(150)
        return -stats.multivariate_normal(cov=covariance).logpdf(y)

    best = np.exp(optimize.minimize(surprise, [0, -2], method="Nelder-Mead").x)
    found = prior.fitted(own.T @ own, [prior.Regression(own.T @ y, 1.0)], groups)
    np.testing.assert_allclose([found.shared[1], found.own[1]], best, rtol=0.02)


def test_an_edge_is_found_where_there_is_one_and_seldom_by_chance():
    random = np.random.default_rng(0)
    values = random.random((1000, 2000))
    hit = (random.random(1000) < 0.3) & (values[:, 0] < 0.8)
    edges = _edges(values, hit, 0.02)
    assert edges[0] == pytest.approx(0.8, abs=0.02)
    assert 0.005 < np.isfinite(edges[1:]).mean() < 0.04


def test_a_tree_finds_a_gain_that_no_single_question_shows():
    x = np.random.default_rng(0).random((2000, 3))
    answers = np.stack([x[:, i] < t for i, t in itertools.product(range(3), (0.2, 0.5, 0.8))], 1)
    wanted = (x[:, 0] < 0.5) & (x[:, 2] < 0.2)
    chosen = np.full(len(x), -1)
    leaves = grow(answers, np.stack([0 * wanted, 2.0 * wanted - 1], axis=1), 3)
    for leaf in leaves:
        chosen[leaf.holds(answers)] = leaf.option
    assert (chosen == wanted).all()
    assert len(leaves) == 3
