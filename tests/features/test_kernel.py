import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.features import api

STATES, ACTIONS = 4, 2
TARGET = np.array([[0.2, 0.8], [0.5, 0.5], [1.0, 0.0], [0.3, 0.7]])


def walked(seed=0, episodes=150, length=6):
    """Return the same random log as a table, and as `Steps`."""
    random = np.random.default_rng(seed)
    path = random.integers(0, STATES, (episodes, length + 1))
    action = random.integers(0, ACTIONS, (episodes, length))
    ends = random.random(action.shape) < 0.1 + 0.1 * action
    alive = ends.cumsum(axis=1) - ends == 0
    episode, step = np.indices(alive.shape)
    reward = path[:, :-1] * action + random.normal(size=alive.shape)
    columns = {
        "episode": episode, "state": path[:, :-1], "action": action, "reward": reward,
        "next_state": path[:, 1:], "terminated": ends,
    }  # fmt: skip
    table = {name: x[alive] for name, x in columns.items()}
    return table, jo.features.Steps(*list(table.values())[1:], first=step[alive] == 0)


def one_hot(state):
    return jax.nn.one_hot(state, STATES)


def target(state):
    return jnp.asarray(TARGET)[state]


def estimate(steps, basis=one_hot, policy=target, discount=0.9, **options):
    return jax.jit(lambda x: jo.features.estimate(x, basis, policy, discount, **options))(steps)


@pytest.mark.parametrize(("discount", "horizon"), [(0.9, None), (1.0, None), (1.0, 4)])
def test_a_one_hot_basis_gives_the_tables_estimate(x64, discount, horizon):
    table, steps = walked()
    episodes = jo.logs.read(table).episodes
    model = jo.estimate(jo.count(episodes), discount)
    found = estimate(steps, discount=discount, horizon=horizon)
    assert found.value == pytest.approx(float(jo.value(model, TARGET, horizon=horizon)), rel=1e-10)
    if horizon is None:
        np.testing.assert_allclose(found.coefficients.T, jo.action_values(model, TARGET))
        use = np.zeros(TARGET.shape)
        np.add.at(use, (table["state"], table["action"]), found.weights)
        np.testing.assert_allclose(use, jo.occupancy(model, TARGET), atol=1e-10)


def test_the_standard_error_is_the_jackknifes(x64):
    table, steps = walked()

    def without(episode):
        kept = dataclasses.replace(steps, mask=table["episode"] != episode)
        return jo.features.estimate(kept, one_hot, target, 0.9).value

    values = jax.jit(jax.vmap(without))(np.arange(150))
    assert estimate(steps).stderr == pytest.approx(np.sqrt(149 * values.var()), rel=0.03)


@pytest.mark.parametrize("horizon", [None, 3])
def test_gradients_in_the_policy_and_the_basis_match_finite_differences(x64, horizon):
    steps, random = walked()[1], np.random.default_rng(1)

    def value(x):
        logits, functions = x[:8].reshape(4, 2), x[8:].reshape(4, 3)
        basis, policy = (lambda s: functions[s]), (lambda s: jax.nn.softmax(logits[s]))
        return jo.features.estimate(steps, basis, policy, 0.9, ridge=0.5, horizon=horizon).value

    both, point = jax.jit(jax.value_and_grad(value)), random.normal(size=20)
    slopes = [(both(point + x)[0] - both(point - x)[0]) / 2e-6 for x in 1e-6 * np.eye(20)]
    np.testing.assert_allclose(both(point)[1], slopes, rtol=1e-4, atol=1e-6)


def test_blocks_and_float32_change_nothing(monkeypatch):
    table, steps = walked()
    monkeypatch.setattr(api, "_BLOCK", 100)
    model = jo.estimate(jo.logs.read(table).counts, 0.9)
    assert estimate(steps).value == pytest.approx(float(jo.value(model, TARGET)), rel=1e-4)


def test_a_needed_pair_without_data_gives_no_number():
    table, steps = walked()

    def lacking(state, action):
        mask = (table["state"] != state) | (table["action"] != action)
        return dataclasses.replace(steps, mask=mask)

    compiled = jax.jit(lambda x: jo.features.estimate(x, one_hot, target, 0.9).value)
    assert np.isfinite(compiled(lacking(2, 1)))  # The target never takes this one.
    assert np.isnan(compiled(lacking(2, 0)))
    assert np.isnan(compiled(dataclasses.replace(lacking(2, 1), action=steps.action + 1)))


def test_a_policy_that_never_ends_gives_no_number():
    steps = walked()[1]
    endless = dataclasses.replace(steps, terminated=steps.terminated & False)
    assert np.isnan(estimate(endless, discount=1.0).value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros(3, int)}, "one leading axis"),
        ({"action": walked()[1].action + 1}, "the policy has 2 actions"),
        ({"first": walked()[1].first & False}, "no step is the first"),
    ],
)
def test_bad_steps_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        jo.features.estimate(dataclasses.replace(walked()[1], **change), one_hot, target, 0.9)
