"""The published domains against closed forms, and the random ones against NumPy."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments.benchmarks import baseline_spibb
from jaxoff.envs.random import _hardest_goal
from tests.helpers import dense_values, keys


def finite_value(mdp, policy, steps):
    flow = np.einsum("sa,saq->sq", policy, mdp.to_dense()) * mdp.discount
    paid = (policy * mdp.reward).sum(axis=1)
    return sum(np.linalg.matrix_power(flow, t) @ paid for t in range(steps))[0]


def test_the_domains_have_their_closed_form_values():
    def policy(states):
        return np.tile([0.27, 0.73], (states, 1))

    assert finite_value(jo.envs.model_win(), policy(3), 20) == pytest.approx(10 * 0.2 * 0.46)
    assert finite_value(jo.envs.model_fail(), policy(4), 9) == pytest.approx(-0.46)
    # The last step pays again for the state that the one before entered.
    for sparse, decays in [(False, 0.98 ** np.arange(6)), (True, 0.98**5)]:
        found = finite_value(jo.envs.graph(6, slip=0.25, sparse=sparse), policy(12), 9)
        assert found == pytest.approx(-0.46 * 0.5 * np.sum(decays))


def test_noise_has_normal_moments_and_keeps_the_model():
    plain, scale = jo.envs.gridworld(2), np.arange(16).reshape(4, 4) / 4
    mdp = jo.envs.noisy(plain, scale)
    np.testing.assert_allclose(mdp.to_dense(), plain.to_dense(), atol=1e-15)
    noise = mdp.cell_reward - plain.cell_reward.repeat(5, axis=1)
    for power, moment in enumerate([0, 1, 0, 3, 0, 15, 0, 105], 1):
        found = mdp.layout.per_pair(mdp.probability * noise**power)
        np.testing.assert_allclose(found, moment * scale**power * mdp.available, atol=1e-8)
    with pytest.raises(ValueError, match="scale is -1"):
        jo.envs.noisy(plain, -1)
    assert np.isnan(jax.jit(lambda x: jo.envs.noisy(plain, x).discount)(-1.0))


def test_a_key_gives_the_same_garnet_under_vmap(dtype):
    stack = jax.jit(jax.vmap(jo.envs.garnet))(keys(3))
    assert stack.probability.dtype == dtype
    for index, key in enumerate(keys(3)):
        for x, y in zip(*map(jax.tree.leaves, (stack, jo.envs.garnet(key))), strict=True):
            np.testing.assert_array_equal(x[index], np.asarray(y, x.dtype))


def test_garnets_stay_those_of_stored_studies():
    for seed, expected in [(0, 406.856878), (jax.random.key(7), 373.145343)]:
        mdp = jo.envs.garnet(seed)
        assert (mdp.to_dense() @ np.arange(20) * mdp.reward).sum() == pytest.approx(expected)


@pytest.mark.slow
def test_the_baseline_has_the_quality_asked_for(x64):
    qualities = np.array([0.9, 0.5, 0.1, 0.9])
    draw = jax.vmap(lambda key, quality: jo.envs.random_goal(key, quality=quality))
    models, baselines, _ = jax.device_get(jax.jit(draw)(keys(4), qualities))
    for index, quality in enumerate(qualities):
        mdp = jax.tree.map(lambda x: x[index], models)  # noqa: B023
        tables, (goal,) = (mdp.to_dense(), mdp.reward, 0.95), np.flatnonzero(mdp.terminal)
        best = jo.solve(mdp).values[0]
        plain, own = (
            dense_values(*tables, x)[0] for x in (np.full((50, 4), 0.25), baselines[index])
        )
        assert quality - 0.01 < (own - plain) / (best - plain) <= quality + 1e-12
        assert mdp.reward == pytest.approx(mdp.to_dense()[..., goal])


@pytest.mark.slow
def test_the_hardest_goal_is_the_one_that_solving_for_each_finds(x64):
    hardest = jax.jit(_hardest_goal, static_argnums=3)
    for seed, branching in [(0, 4), (1, 4), (2, 4), (3, 1), (4, 9)]:
        mdp = jo.envs.garnet(seed, 50, 4, branching)
        found = hardest(mdp.layout.next_state, mdp.probability, 0.95, 50)
        assert found == baseline_spibb._goal_by_goal(mdp.to_dense().reshape(200, 50))
