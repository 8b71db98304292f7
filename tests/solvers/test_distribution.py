"""The return's distribution, against enumerated paths and closed forms."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from tests.helpers import (
    assert_lowers_for_cuda,
    float64_is_slow,
    random_tables,
    thin_estimate,
    uniform,
)

LEVELS = np.array([0.013, 0.11, 0.37, 0.52, 0.83, 0.991])


def enumerated(mdp, policy, horizon):
    """Return every path's return, in order, and its probability."""
    mdp = jax.tree.map(np.asarray, mdp).unshared()
    layout, paths, done = mdp.layout, [(s, 0.0, p) for s, p in enumerate(mdp.initial) if p], []
    paid = layout.per_cell(mdp.pair_reward) + mdp.cell_reward
    for step, choice in enumerate(np.broadcast_to(policy, (horizon, *mdp.available.shape))):
        chance = layout.per_cell(choice) * mdp.probability
        done += [path[1:] for path in paths if mdp.terminal[path[0]]]
        moved = [
            (layout.next_state[at], z + mdp.discount**step * paid[at], p * chance[at], at)
            for s, z, p in paths
            for at in map(tuple, np.argwhere((layout.cell_pair // mdp.num_actions == s) * chance))
        ]
        done += [x[1:3] for x in moved if layout.terminated[x[3]]]
        paths = [x[:3] for x in moved if not layout.terminated[x[3]]]
    return np.transpose(sorted(done + [path[1:] for path in paths]))


def assert_within_bound(found, returns, chances, largest):
    below = np.cumsum(chances)
    tails = [returns @ np.diff(np.minimum(below, x), prepend=0) / x for x in LEVELS]
    bound = float(found.error_bound)
    assert bound < largest
    assert np.abs(found.quantile(LEVELS) - returns[np.searchsorted(below, LEVELS)]).max() <= bound
    assert np.abs(found.cvar(LEVELS) - np.array(tails)).max() <= bound + 1e-5
    assert found.mean == pytest.approx(returns @ chances, abs=1e-5)


@float64_is_slow
def test_a_horizon_matches_every_path(dtype):
    transition, _, start, policy = random_tables(3, 4, 2)
    reward = np.random.default_rng(0).normal(size=transition.shape)
    for discount in (0, 0.7, 1):
        mdp = jo.MDP.from_dense(transition, reward, discount, start, [0, 0, 0, 1])
        found = jo.return_distribution(mdp, policy, horizon=4)
        assert_within_bound(found, *enumerated(mdp, policy * mdp.available, 4), 0.02)


@pytest.mark.slow
def test_a_policy_may_change_by_step():
    transition, reward, start, _ = random_tables(3, 4, 2)
    mdp = jo.MDP.from_dense(transition, reward[..., None] + np.arange(4), 0.9, start, [0, 0, 0, 1])
    actions = np.array([[0, 1, 1, 0], [1, 1, 0, 0], [0, 1, 0, 0]])
    found = jo.return_distribution(mdp, actions, horizon=3)
    assert_within_bound(found, *enumerated(mdp, np.eye(2)[actions], 3), 0.02)


def loop(rewards, chances, discount, ends=(0, 0)):
    return jo.MDP.from_edges([0, 0], [0, 0], [0, 0], chances, rewards, discount, 0, ends)


@pytest.mark.parametrize("offset", [0, -1000])
def test_fair_bits_at_discount_one_half_are_uniform(offset):
    found = jo.return_distribution(loop([offset, offset + 1], [0.5, 0.5], 0.5), [0])
    assert found.error_bound < 0.015
    assert np.abs(found.quantile(LEVELS) - 2 * (offset + LEVELS)).max() <= found.error_bound
    assert np.abs(found.cvar(LEVELS) - (2 * offset + LEVELS)).max() <= found.error_bound


@pytest.mark.parametrize(("cost", "largest"), [(1, 0.02), (0.3, 0.02), (np.pi, 25)])
def test_geometric_lengths_at_discount_1(cost, largest):
    found = jo.return_distribution(loop([-cost, 0], [0.8, 0.2], 1, [0, 1]), [0])
    steps = np.arange(200)[::-1]
    assert_within_bound(found, -cost * steps, stats.geom.pmf(steps + 1, 0.2), largest)


def test_refusals():
    with pytest.raises(ValueError, match="never ends"):
        jo.return_distribution(loop([0, 1], [0.5, 0.5], 1), [0])
    with pytest.raises(ValueError, match="steps of an episode count"):
        jo.return_distribution(loop([0, 1], [1 - 2e-5, 2e-5], 1, [0, 1]), [0])
    with pytest.raises(ValueError, match="smaller num_atoms"):
        jo.return_distribution(loop([0, 1], [0.5, 0.5], 0.5), [0], num_atoms=2**29)
    with pytest.raises(ValueError, match="level is 0"):
        jo.return_distribution(loop([0, 1], [0.5, 0.5], 0.5), [0]).cvar(0)


@pytest.mark.slow
def test_shared_mass(x64):
    mdp = thin_estimate()
    found = jo.return_distribution(mdp, uniform(mdp), horizon=4)
    assert_within_bound(found, *enumerated(mdp, np.asarray(uniform(mdp)), 4), 0.01)


@pytest.mark.slow
def test_derivatives_and_batches(x64):
    transition, reward, start, policy = random_tables(1, 4, 2, density=0.9)
    mdp = jo.MDP.from_dense(transition, reward, 0.7, start)

    @jax.jit
    def tail(logits):
        return jo.return_distribution(mdp, jax.nn.softmax(logits), num_atoms=2048).cvar(0.2)

    direction = np.random.default_rng(0).normal(size=policy.shape)
    ends = jax.vmap(tail)(np.stack([policy + 1e-3 * direction, policy - 1e-3 * direction]))
    slope = (jax.grad(tail)(policy) * direction).sum()
    assert slope == pytest.approx(float(ends[0] - ends[1]) / 2e-3, rel=0.01)
    assert np.isnan(tail(policy * np.nan))
    assert_lowers_for_cuda(tail, policy)
