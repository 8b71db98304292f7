"""The step-normalised estimators, against the papers' formulas on padded arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxoff as jo
from jaxoff import importance
from jaxoff.importance.simplex import least_quadratic
from tests.helpers import assert_lowers_for_cuda, dense_values, keys, random_tables

DISCOUNT, TERMINAL, KEY = 0.8, np.arange(4) == 3, jax.random.key(0)
TRANSITION, REWARD, _, BEHAVIOR = random_tables(0, 4, 2, density=1)
BEHAVIOR, TARGET = 0.25 + BEHAVIOR / 2, np.array([[0.3, 0.7], [0.1, 0.9], [0.6, 0.4], [0.5, 0.5]])
TRUE = jo.MDP.from_dense(TRANSITION, REWARD, DISCOUNT, [0.5, 0.3, 0.2, 0], TERMINAL)
WRONG_TABLES = TRANSITION[::-1] * ~TERMINAL[:, None, None], (REWARD + 1) * ~TERMINAL[:, None]
WRONG = jo.MDP.from_dense(*WRONG_TABLES, DISCOUNT, 0, TERMINAL)


@pytest.fixture
def episodes(x64):
    return jo.sample_episodes(KEY, TRUE, BEHAVIOR, 60, 512, discount_stops=False)


def weigh(episodes, target=TARGET):
    return importance.weigh(episodes, target, DISCOUNT, discount_stops=False)


def padded(episodes):
    """Return [N, L] weights, rewards, q and v. An ended episode is absorbed, with ratios of 1."""
    e = jax.tree.map(np.asarray, episodes)
    live = np.arange(e.lengths.max() + 1) < e.lengths[:, None]
    at = np.where(live, e.boundaries[:-1, None] + np.arange(live.shape[1]), 0)
    pair = e.state[at], e.action[at]
    v = dense_values(*WRONG_TABLES, DISCOUNT, TARGET)
    q = WRONG_TABLES[1] + DISCOUNT * WRONG_TABLES[0] @ v
    weight = np.where(live, (TARGET / BEHAVIOR)[pair], 1).cumprod(axis=1)
    return weight, live * e.reward[at], live * q[pair], live * v[pair[0]]


def partial_returns(weight, reward, q, v):
    """Return each episode's part of Thomas and Brunskill's g(j), for j = -1, 0, 1..."""
    share, decay = weight / weight.sum(axis=0), DISCOUNT ** np.arange(weight.shape[1])
    before = np.hstack([np.full((len(share), 1), 1 / len(share)), share[:, :-1]])
    steps = decay * (share * (reward - q) + before * v)
    return steps.cumsum(axis=1) - steps + decay * before * v


def simplex_minimum(matrix):
    root = np.linalg.cholesky(matrix + 1e-13 * np.trace(matrix) * np.eye(len(matrix)))
    y = optimize.nnls(root.T, np.linalg.solve(root, np.ones(len(matrix))))[0]
    return y / y.sum()


def test_weighted_per_decision_and_its_error_follow_the_formula(episodes):
    weight, reward, _, _ = padded(episodes)

    def formula(times):
        return (times @ (weight * reward) / (times @ weight)) @ DISCOUNT ** np.arange(len(weight.T))

    found, ones = importance.weighted_per_decision(weigh(episodes)), np.ones(60)
    influence = optimize.approx_fprime(ones, formula, 1e-7)
    assert found.value == pytest.approx(formula(ones), rel=1e-12)
    assert found.stderr == pytest.approx(np.sqrt((influence**2).sum() * 60 / 59), rel=1e-5)


def test_weighted_doubly_robust_follows_the_formula(episodes):
    found = importance.weighted_doubly_robust(weigh(episodes), WRONG).value
    assert found == pytest.approx(partial_returns(*padded(episodes))[:, -1].sum(), rel=1e-12)


@pytest.mark.slow
def test_magic_follows_the_published_algorithm(episodes):
    arrays = padded(episodes)
    terms = partial_returns(*arrays)[:, [0, 1, 2, 4, -1]]
    resamples = np.asarray(
        jax.vmap(lambda x: jax.random.randint(x, (60,), 0, 60, np.int32))(keys(200))
    )
    again = [partial_returns(*(x[rows] for x in arrays))[:, -1].sum() for rows in resamples]
    values = terms.sum(axis=0)
    bias = np.abs(values - np.clip(values, *np.quantile(again, [0.05, 0.95])))
    blend = simplex_minimum(60 * np.cov(terms.T) + np.outer(bias, bias))
    assert bias[0] > 0
    assert np.sort(blend)[-2] > 0.01, "the case must call for a real blend"
    found = importance.magic(KEY, weigh(episodes), WRONG, lengths=[0, 1, 2, 4])
    assert found.value == pytest.approx(blend @ values, rel=1e-7)


def test_the_least_quadratic_form_is_that_of_nonnegative_least_squares(dtype):
    random, solve = np.random.default_rng(1), jax.jit(least_quadratic)
    for rank, spread in itertools.product([1, 3, 8, 20], [0, 1, 3]):
        factor = (random.normal(size=(8, rank)) + 1).cumsum(axis=0)
        factor *= 10 ** random.uniform(0, spread, (8, 1))
        matrix = factor @ factor.T
        x, best = np.asarray(solve(matrix.astype(dtype)), float), simplex_minimum(matrix)
        assert x.min() >= 0
        assert x.sum() == pytest.approx(1, abs=1e-6)
        slack = (1e-3 if dtype is np.float32 else 1e-8) * np.diag(matrix).min()
        assert x @ matrix @ x <= best @ matrix @ best + slack
    np.testing.assert_allclose(solve(np.zeros((8, 8), dtype)), 1 / 8, rtol=1e-5)


@pytest.mark.slow
def test_weights_far_below_float32_still_count():
    # Each step's ratio is 1 / 500 on average, so the weights reach 1e-100.
    mdp = jo.MDP.from_dense(np.ones((1, 2, 1)), [[1.0, 1.0]], 1.0)
    episodes = jo.sample_episodes(KEY, mdp, [[1.0, 0.0]], 4, step_limit=40)
    weights = importance.weigh(episodes, [[0.002, 0.998]], 1.0, discount_stops=False)
    assert importance.weighted_per_decision(weights).value == pytest.approx(40, rel=1e-5)


@pytest.mark.slow
def test_they_transform(episodes):
    def estimates(logits):
        weights = weigh(episodes, jax.nn.softmax(logits))
        found = (
            importance.weighted_per_decision(weights),
            importance.weighted_doubly_robust(weights),
        )
        return jnp.stack([x.value for x in found])

    logits, step = np.log(TARGET), 1e-6 * np.random.default_rng(0).normal(size=(4, 2))
    ends = jax.jit(jax.vmap(estimates))(np.stack([logits + step, logits - step]))
    slopes = (jax.jit(jax.jacrev(estimates))(logits) * step).sum(axis=(1, 2))
    np.testing.assert_allclose(slopes, (ends[0] - ends[1]) / 2, rtol=1e-6)
    assert_lowers_for_cuda(jax.vmap(lambda key: importance.magic(key, weigh(episodes))), keys(2))


@pytest.mark.slow
def test_they_are_consistent_when_the_discount_stops_episodes_and_states_are_hidden():
    estimators = importance.weighted_per_decision, importance.weighted_doubly_robust
    methods = [*map(jo.methods.importance_sampling, [*estimators, importance.magic])]
    behavior = np.tile([0.88, 0.12], (4, 1))
    result = jo.study(
        KEY, jo.envs.model_fail(discount=0.9), behavior, [[0.12, 0.88]] * 2, 4000, 16,
        estimator=[*methods, jo.methods.model_based()], observation=[0, 0, 0, 1],
    )  # fmt: skip
    assert result.truth == pytest.approx(-0.76 * 0.9)
    assert (result.rmse[:3] < 0.12).all()
    assert result.bias[3] > 1
