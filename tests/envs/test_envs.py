import gymnasium
import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.extras import require_extra
from tests.helpers import uniform


@pytest.mark.parametrize(
    ("name", "expected"),
    [("FrozenLake-v1", 0.542026), ("CliffWalking-v1", -12.247898), ("Taxi-v4", 6.327464)],
)
def test_gymnasium_optimal_values(x64, name, expected):
    mdp = jo.envs.from_gymnasium(gymnasium.make(name), discount=0.99)
    assert mdp.initial @ jo.solve(mdp).values == pytest.approx(expected, abs=1e-6)


def test_frozen_lake_with_and_without_its_time_limit(x64):
    mdp = jo.envs.from_gymnasium("FrozenLake-v1", discount=1)
    policy = jo.solve(mdp).policy
    assert jo.value(mdp, policy) == pytest.approx(14 / 17)
    assert 0.72 < jo.value(mdp, policy, horizon=100) <= 0.7442  # The best within 100 steps.


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gymnasium.make("Blackjack-v1"), "no transition table"),
        (gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), 0, 1), "ClipReward may change"),
    ],
)
def test_environments_that_do_not_follow_a_table_are_refused(env, message):
    with pytest.raises(ValueError, match=message):
        jo.envs.from_gymnasium(env)


@pytest.mark.slow
def test_icu_sepsis_has_its_published_values_and_can_be_studied(x64):
    mdp, expert = jo.envs.icu_sepsis(), jo.envs.icu_sepsis_expert()
    assert jo.value(mdp, uniform(mdp)) == pytest.approx(0.7800709, abs=1e-7)
    assert mdp.initial @ jo.solve(mdp).values == pytest.approx(0.8751417, abs=1e-7)
    result = jo.study(jax.random.key(0), mdp, expert, expert, 17_000, 4)
    assert result.truth == pytest.approx(0.7818449, abs=1e-7)
    assert result.rmse < 0.02


def test_riverswim_has_its_known_optimum(x64):
    assert jo.solve(jo.envs.riverswim()).values[0] == pytest.approx(6137.931464, abs=1e-6)


def test_a_gridworld_without_slip_is_worth_its_shortest_path():
    mdp = jo.envs.gridworld(3, 4, slip=0, pits=[(1, 1)], discount=0.5)
    assert jo.solve(mdp).values[0] == pytest.approx(0.5**4)
    assert jo.envs.gridworld(3).to_dense()[4, 1, [5, 1, 7]].tolist() == [0.8, 0.1, 0.1]


def test_garnet_successors_are_distinct_and_uniform():
    possible = jo.envs.garnet(jax.random.key(0), 10, 2000, 4).to_dense() > 0
    assert (possible.sum(-1) == 4).all()
    np.testing.assert_allclose(possible.mean((0, 1)), 0.4, atol=0.015)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[sepsis\]"'):
        require_extra("a_package_that_is_absent", "sepsis")


def test_only_wrappers_that_are_known_to_be_harmless_are_accepted():
    gymnasium = pytest.importorskip("gymnasium")
    wrappers, env = gymnasium.wrappers, gymnasium.make("FrozenLake-v1")

    class Own(wrappers.TimeLimit):
        pass

    assert jo.envs.from_gymnasium(wrappers.RecordEpisodeStatistics(env)).num_states == 16
    relabelled = wrappers.TransformObservation(env, lambda s: 15 - s, env.observation_space)
    for wrapped in (wrappers.NormalizeReward(env), relabelled, Own(env, 5)):
        with pytest.raises(ValueError, match=type(wrapped).__name__ + " may change"):
            jo.envs.from_gymnasium(wrappers.RecordEpisodeStatistics(wrapped))
