import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxoff as jo
from jaxoff.planning.lifetime import Lifetime, episode_visits
from tests.helpers import assert_lowers_for_cuda, random_tables

LIMIT = 12


def problem(seed):
    transition, reward, start, target = random_tables(seed, states=4, actions=2)
    return jo.MDP.from_dense(transition, reward, 0.8, start, width=4), target


def dense_visits(mdp, behavior, uncut):
    flow, mass, total = np.einsum("sa,saq->sq", behavior, mdp.to_dense()), mdp.initial, 0
    for chance in uncut:
        total, mass = total + chance * mass, mass @ flow
    return total[:, None] * behavior


def earned(mdp, behavior):
    return (dense_visits(mdp, behavior, 0.8 ** np.arange(LIMIT)) * mdp.reward).sum()


def variance(mdp, behavior, target):
    options = {"estimate_reward": True, "discount_stops": False, "step_limit": LIMIT}
    return float(jo.derivatives.asymptotic_variance(mdp, behavior, target, **options))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("floor", "max_loss"), [(0, 100), (0.3, 100), (0, 0), (0.02, 0.1)])
def test_the_search_meets_its_limits_and_matches_slsqp(x64, seed, floor, max_loss):
    mdp, target = problem(seed)
    design = jo.planning.best_behavior(mdp, target, LIMIT, exploration=floor, max_loss=max_loss)
    behavior, least = np.asarray(design.behavior), earned(mdp, target) - max_loss
    np.testing.assert_allclose(behavior.sum(axis=1), 1)
    assert behavior.min() >= floor
    assert earned(mdp, behavior) >= least - 1e-12
    assert design.loss == pytest.approx(earned(mdp, target) - earned(mdp, behavior), abs=1e-12)
    assert design.variance == pytest.approx(variance(mdp, behavior, target))

    def policy(p):
        return np.stack([p, 1 - p], axis=1)

    excess = np.maximum(target - floor, 0)  # The target keeps 2% of what the floor leaves.
    reserved = floor + 0.02 * (1 - 2 * floor) * excess / excess.sum(axis=1, keepdims=True)
    peer = optimize.minimize(
        lambda p: np.log(variance(mdp, policy(p), target)),
        np.full(4, 0.5),
        bounds=[(low, 1 - high) for low, high in reserved + 1e-9],
        constraints={"type": "ineq", "fun": lambda p: earned(mdp, policy(p)) - least},
    )
    assert peer.success
    assert design.variance == pytest.approx(np.exp(peer.fun), rel=0.02)


def test_what_cannot_be_met_raises(x64):
    mdp, _ = problem(0)
    best = max(np.eye(2)[list(np.ndindex(2, 2, 2, 2)),], key=lambda x: earned(mdp, x))
    with pytest.raises(ValueError, match="no behavior was found"):
        jo.planning.best_behavior(mdp, best, LIMIT, exploration=0.4, max_loss=0.0)
    with pytest.raises(ValueError, match="within step_limit"):
        jo.planning.best_behavior(
            dataclasses.replace(mdp, initial=np.eye(4)[0]), best, 1, max_loss=1.0
        )


def test_float32_under_jit_and_vmap_flags_bad_input():
    mdp, target = problem(0)

    def floored(floor):
        return jo.planning.best_behavior(mdp, target, LIMIT, exploration=floor, num_iterations=50)

    batched, floors = jax.jit(jax.vmap(floored)), jnp.array([0, 0.5, 0.6])
    designs = batched(floors)
    assert designs.behavior.dtype == np.float32
    np.testing.assert_allclose(designs.behavior[1], 0.5)
    assert designs.variance[0] < designs.variance[1]
    assert np.isnan(designs.behavior[2]).all()
    assert_lowers_for_cuda(batched, floors)


@pytest.mark.parametrize(("limit", "error"), [(70, 1e-12), (1000, 0.01)])
def test_visits_of_sparse_models_and_long_episodes(x64, limit, error):
    mdp, behavior = jo.envs.chain(60), np.tile([0.3, 0.7], (60, 1))
    found = jax.jit(episode_visits)(mdp, behavior, Lifetime.limited(limit), 0.999)
    exact = dense_visits(mdp, behavior, 0.999 ** np.arange(limit))
    assert abs(found - exact).sum() <= error * exact.sum()


def test_cuts_are_estimated_among_the_episodes_that_went_on():
    # After step 1, one has ended and one of the other four is cut; after step 2, one of two.
    lifetime = Lifetime.like(np.array([1, 1, 2, 2, 4]), np.array([0, 1, 0, 1, 0], bool))
    np.testing.assert_allclose(lifetime.uncut[:5], [1, 3 / 4, 3 / 8, 3 / 8, 0])
