"""Each resample, against the general estimator and solver on the same reweighted counts."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff.data.blocks import Tallied, padded
from jaxoff.data.tally import count_cells
from jaxoff.intervals.analysis import analyse
from jaxoff.intervals.clusters import locate
from jaxoff.intervals.problem import Settings, Target
from jaxoff.intervals.refits import Chains, Listed, start_values
from jaxoff.intervals.resamples import prepare, reestimate, resample, weights
from jaxoff.intervals.support import Sums
from tests.helpers import logged

KEY, NUMBERS = jax.random.key(3), np.arange(4, dtype=np.uint32)


def ragged(states, episodes, whole=False):
    """Return episodes so sparse that some pairs and states have no data, or none on successors."""
    random, rows, boundaries = np.random.default_rng(0), [], [0]
    for _ in range(episodes):
        state, kind = random.integers(states // 2), 9
        while kind > (1 if whole else 4):
            after, kind = (
                (state + random.choice([-2, -1, 1, 2, 3])) % (states - 1),
                random.integers(16),
            )
            # Some episodes are cut off on entering the last state, which has no data.
            after = states - 1 if kind == 4 and not whole else after
            shown = -1 if kind in (2, 3) and not whole else after
            reward = random.normal(state / states) * (random.random() < 0.7)
            action = random.choice(3, p=[0.7, 0.2, 0.1])
            rows.append((state, action, reward, shown, kind < 2, kind == 2 and not whole))
            state = after
        boundaries.append(len(rows))
    columns = list(map(np.array, zip(*rows, strict=True)))
    first, available = columns[0][boundaries[:-1]], np.ones((states, 3), bool)
    first[1] = first[1] if whole else -1
    cluster = np.arange(episodes) % (episodes // 2)
    rest = np.array(boundaries), first, available, np.False_, np.True_
    return dataclasses.replace(jo.Episodes(*columns, *rest), cluster=cluster)


def posed(data, discount, policy=None, pad=False, **known):
    """Fit a policy that follows the log in every third state, and the logged behavior."""
    tallied, size = Tallied(data, *count_cells(data)), data.num_states
    follows = (np.arange(size) % 3 == 0) & (policy is None)
    policy = np.random.default_rng(1).dirichlet([1] * 3, size) if policy is None else policy
    targets = [Target(policy, x) for x in (follows, np.ones(size, bool))]
    tallied = padded(tallied) if pad else tallied
    found = analyse(tallied, targets, Settings(discount, **known))
    return found.problem, locate(data, tallied.cell, found.problem), found.fits


def assert_refits(data, discount, policy=None, **known):
    problem, steps, fits = posed(data, discount, policy, **known)
    shared, policies = prepare(problem, steps, fits), [(x.target, x.loops) for x in fits]
    tallied = Tallied(data, *count_cells(data))
    expected = reestimate(tallied, problem.settings, policies, KEY, NUMBERS)
    assert np.std(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(resample(shared, KEY, NUMBERS), expected, rtol=1e-9)
    return shared, fits


@pytest.mark.parametrize("discount", [0.9, 1.0])
@pytest.mark.parametrize(("states", "episodes"), [(24, 10), (140, 100)], ids=["LU", "iterative"])
def test_resamples_follow_every_rule_of_the_estimator(x64, states, episodes, discount):
    data = ragged(states, episodes)
    _, (first, _) = assert_refits(data, discount)
    model, used = jo.estimate(jo.count(data), discount), first.point.occupancy > 0
    assert all(np.any(x * used) for x in (model.pooled.going_on, model.background.weight[..., 0]))


def test_known_rewards_and_starts_and_a_horizon(x64):
    known = {"reward": np.arange(72.0).reshape(24, 3) % 5, "initial": np.full(24, 1 / 24)}
    assert_refits(ragged(24, 10), 0.9, horizon=4, **known)


def test_only_whole_episodes_make_the_logged_value_their_mean_return(x64):
    data = ragged(24, 10, whole=True)
    assert assert_refits(data, 1.0)[0].column.tolist() == [0, -1]
    assert prepare(*posed(data, 1.0, pad=True)).column.tolist() == [0, -1]
    elsewhere = dataclasses.replace(data, next_state=np.roll(data.next_state, 1))
    other_start = dataclasses.replace(data, initial_state=data.initial_state[::-1])
    for case in (elsewhere, other_start):
        assert prepare(*posed(case, 1.0)).column.tolist() == [0, 1]
    assert prepare(*posed(data, 0.99)).column.tolist() == [0, 1]


def test_a_loop_that_was_taken_for_an_accident_stays_so(x64):
    ends = [(0, 0, reward, 0, "terminated") for reward in range(4)]
    data = logged([*ends, (0, 0, 1, 1, ""), (1, 0, 0, 1, ""), (1, 1, 3, 0, "terminated")], 2, 2)
    _, (first, _) = assert_refits(data, 1.0, np.array([[1.0, 0], [1, 0]]))
    assert first.loops.pairs[1, 0]


def test_weights_are_positive_exponential_and_independent():
    table = np.asarray(weights(KEY, np.arange(300, dtype=np.uint32), 301))
    assert not table[0].any()
    assert table[1:].min() > 0
    assert stats.kstest(table[1:].ravel(), "expon").pvalue > 0.01
    for x in (table[1:], table[1:].T):
        assert abs(np.corrcoef(x) - np.eye(300)).max() < 0.35
        assert x.mean(axis=0).std() == pytest.approx(300**-0.5, rel=0.15)


@pytest.mark.slow
def test_traced_and_padded_logs_give_the_same_resamples(dtype):
    data = ragged(24, 10)
    problem, steps, fits = posed(data, 0.9)
    names = ("state", "action", "reward", "next_state", "terminated", "stopped")
    longer = dataclasses.replace(
        data, **{x: np.pad(getattr(data, x), (0, 5), "edge") for x in names}
    )
    inputs = problem, locate(longer, count_cells(longer)[1], problem), fits
    batch = jax.tree.map(lambda x: np.stack([x, x]), inputs)
    found = jax.jit(jax.vmap(lambda x: resample(prepare(*x), KEY, NUMBERS)))(batch)
    assert found.dtype == dtype
    with jax.enable_x64():
        expected = resample(prepare(problem, steps, fits), KEY, NUMBERS)
    np.testing.assert_allclose(found[1], expected, rtol=0, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("exit_chance", "value"), [(0.25, 4), (2e-16, np.nan)])
def test_a_chain_that_is_singular_but_for_rounding_has_no_value(x64, exit_chance, value):
    one, links = np.ones((1, 1)), Sums(np.zeros(1, int), (np.zeros((1, 1), int),), 1)
    chains = Chains(links, (1 - exit_chance) * one[None], 0 * one, one, one)
    target = Listed(None, None, None, None, one[0], one[0])
    np.testing.assert_allclose(jax.jit(start_values)(chains, one, target, None), value)
