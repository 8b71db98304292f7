"""The gradient of a study's error, against finite differences of its exact or simulated value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, keys

KEY, TARGET = jax.random.key(0), np.array([[0.2, 0.8]])


def bandit(chance, prize):
    """Arm 0 pays 1 and arm 1 pays `prize`, each with its chance."""
    zeros, arms, ends = [0] * 4, [0, 0, 1, 1], [True] * 4
    probability = jnp.stack([0.5, 0.5, chance, 1 - chance])
    return jo.MDP.from_edges(
        zeros, arms, zeros, probability, jnp.stack([1, 0, prize, 0]), 1, 0, ends
    )


def enumerated(parameters, size=5):
    """Return the exact squared error. An arm that was never pulled is estimated at 0."""
    pull, chance, prize = parameters
    cells = [(1 - pull) / 2, (1 - pull) / 2, pull * chance, pull * (1 - chance)]
    n = np.array([x for x in itertools.product(range(size + 1), repeat=4) if sum(x) == size])
    means = n[:, ::2] / np.maximum(n[:, ::2] + n[:, 1::2], 1)
    errors = (means - [0.5, chance]) @ (TARGET[0] * [1, prize])
    return stats.multinomial.pmf(n, size, cells) @ errors**2


def test_the_gradient_is_that_of_the_enumerated_error(x64):
    def error(parameters, key):
        behavior = jnp.stack([1 - parameters[0], parameters[0]])[None]
        problem = key, bandit(*parameters[1:]), behavior, TARGET, 5, 2000
        return jo.study_error(*problem, estimate_reward=True, unseen="terminate")

    parameters, slope = np.array([0.4, 0.7, 2.0]), jax.jit(jax.value_and_grad(error))
    found = np.array([np.hstack(slope(parameters, key)) for key in keys(40)])
    expected = np.array([enumerated(parameters), *optimize.approx_fprime(parameters, enumerated)])
    stderr = found.std(axis=0) / np.sqrt(40)
    assert (abs(found.mean(axis=0) - expected) < 4 * stderr).all()
    assert (stderr < 0.05 * abs(expected)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "estimator": jo.methods.importance_sampling(),
            "estimate_reward": True,
            "step_limit": 3,
            "discount_stops": False,
        },
    ],
    ids=["model", "weights"],
)
def test_the_gradient_is_the_slope_of_a_study(x64, options):
    def problem(x):
        mdp = jo.envs.gridworld(1, 3, slip=x[0], discount=x[1])
        behavior = jnp.tile(jnp.stack([0.1, x[2], 0.1, 0.8 - x[2]]), (3, 1))
        return mdp, behavior, np.tile([0.1, 0.7, 0.1, 0.1], (3, 1))

    def error(x, key):
        return jo.study_error(key, *problem(x), 4, 5000, **options)

    def studied(x):
        result = jo.study(KEY, *problem(x), 4, 150_000, **options)
        return np.array([result.rmse**2, 2 * result.rmse * result.rmse_stderr])

    x, slope = np.array([0.4, 0.7, 0.5]), jax.jit(jax.grad(error))
    found = np.array([slope(x, key) for key in keys(16)])
    for index, step in enumerate(0.03 * np.eye(3)):
        up, down = studied(x + step), studied(x - step)
        noise = np.hypot(found[:, index].std() / 4, np.hypot(up[1], down[1]) / 0.06)
        expected = (up[0] - down[0]) / 0.06
        assert abs(found[:, index].mean() - expected) < 4 * noise + 0.03 * abs(expected)
        assert noise < 0.15 * np.abs(found.mean(axis=0)).max()


@pytest.mark.slow
def test_it_maps_over_behaviors_and_flags_what_fails():
    mdp, behaviors = jo.envs.garnet(0, 2, 2, 2), np.array([[[0.5, 0.5]] * 2, [[0.5, 0.6]] * 2])

    def bias(behavior):
        return jo.study_error(KEY, mdp, behavior, [1, 1], 10, 512, loss=jnp.subtract)

    found, study = jax.vmap(bias)(behaviors), jo.study(KEY, mdp, behaviors[0], [1, 1], 10, 512)
    assert abs(found[0] - study.bias) < 6 * study.bias_stderr
    assert np.isnan(found[1])
    assert_lowers_for_cuda(jax.grad(bias), behaviors[0])
    endless = jo.envs.figure_one(0.1)
    with pytest.raises(ValueError, match="sample_mean failed on dataset"):
        jo.study_error(KEY, endless, [0, 0], [0, 0], 1, 16, step_limit=2)
