"""Entropy-regularised control, against closed forms and plain value iteration."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import logsumexp, softmax

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, float64_is_slow, random_tables, thin_estimate

TRANSITION, REWARD, START, _ = random_tables(0, 4, 3)
AVAILABLE = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
MODEL = jo.MDP.from_dense(TRANSITION, REWARD, 0.9, START, ~AVAILABLE.any(1), available=AVAILABLE)


def iterated(mdp, temperature, steps):
    live, values, table = ~mdp.terminal, np.zeros(mdp.num_states), np.asarray(mdp.to_dense(), float)
    for _ in range(steps):
        q = np.where(mdp.available, mdp.reward + mdp.discount * table @ values, -np.inf)[live]
        values[live] = temperature * logsumexp(q / temperature, axis=1)
    return values, softmax(q / temperature, axis=1)


@pytest.mark.parametrize("horizon", [None, pytest.param(4, marks=pytest.mark.slow)])
@float64_is_slow
def test_it_matches_value_iteration(dtype, horizon):
    for temperature, discount in [(1e-4, 0.9), (0.3, 0.99), (50, 0.5), (0.1, 0)]:
        mdp = MODEL.replace(discount=discount)
        values, policy = iterated(mdp, temperature, horizon or 4000)
        solution = jo.solve(mdp, temperature=temperature, horizon=horizon)
        assert solution.converged
        assert np.abs(solution.values - values).max() <= solution.error_bound
        first = solution.policy[0] if horizon else solution.policy
        np.testing.assert_allclose(first, [*policy, np.zeros(3)], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("stay", "bounded"), [(-1, True), (-0.01, True), (0, False), (1, False)])
def test_a_loop_at_discount_1(dtype, stay, bounded):
    """Staying or leaving has exp(v / t) = exp((stay + v) / t) + exp(2 / t)."""
    transition = np.zeros((4, 3, 4))
    transition[:, 0, 0] = transition[:, 1:, 3] = 1
    available = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0]], bool)
    mdp = jo.MDP.from_dense(
        transition, [[stay, 2, 0]] * 4, 1, 0, [0, 0, 0, 1], available=available, width=4
    )
    solution = jo.solve(mdp, temperature=0.5)
    assert solution.converged == bounded
    exact = 2 - 0.5 * np.log(-np.expm1(stay / 0.5)) if bounded else np.nan
    np.testing.assert_allclose(solution.values[0], exact, atol=float(solution.error_bound))


@pytest.mark.parametrize("temperature", [0, -1, np.nan, np.inf])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature is"):
        jo.solve(MODEL, temperature=temperature)


@pytest.mark.slow
def test_derivatives_and_batches(x64):
    def outputs(reward, temperature):
        solution = jo.solve(MODEL.replace(reward=reward), temperature=temperature)
        return (START * solution.values).sum() + solution.policy[0, 1]

    check_grads(jax.jit(outputs), (REWARD, 0.7), order=2, modes=["rev"])
    found = jax.jit(jax.vmap(lambda t: jo.solve(MODEL, temperature=t)))(np.array([0.1, 2, -1]))
    assert found.converged.tolist() == [True, True, False]
    np.testing.assert_allclose(found.values[:2], [iterated(MODEL, t, 400)[0] for t in (0.1, 2)])
    assert_lowers_for_cuda(outputs, REWARD, 0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [thin_estimate, lambda: jo.envs.chain(400, discount=0.995)], ids=["shared", "line"]
)
def test_other_layouts(x64, make):
    mdp = jax.tree.map(np.asarray, make())
    solution = jo.solve(mdp, temperature=0.05, tolerance=1e-8)
    assert solution.converged
    np.testing.assert_allclose(solution.values, iterated(mdp, 0.05, 6000)[0], atol=2e-8, rtol=0)
