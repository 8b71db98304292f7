import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.sparse
from quantecon.markov import DiscreteDP

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, dense_values, public_data, random_tables


def quantecon_values(mdp):
    """Policy iteration by QuantEcon. Terminal states loop in place for nothing."""
    layout, (states, actions) = mdp.layout, mdp.available.shape
    index = layout.cell_pair.ravel(), layout.next_state.ravel()
    table = scipy.sparse.csr_matrix((mdp.probability.ravel(), index), (states * actions, states))
    idle = np.repeat(mdp.terminal, actions)
    table += scipy.sparse.csr_matrix(
        (idle * 1.0, (layout.pair[: idle.size], np.repeat(range(states), actions))), table.shape
    )
    pairs = np.indices((states, actions)).reshape(2, -1)
    return DiscreteDP(mdp.reward.ravel(), table, mdp.discount, *pairs).solve("policy_iteration").v


def stacked(models):
    return jax.tree.map(lambda *x: np.stack(x), *models)


def test_random_models_match_quantecon_within_the_bound(dtype):
    discounts = [0.0, 0.5, 0.9, 0.99, 0.999]
    models = [jo.envs.garnet(seed, discount=x) for seed, x in enumerate(discounts)]
    solutions = jax.jit(jax.vmap(jo.solve))(stacked(models))
    assert solutions.converged.all()
    assert solutions.values.dtype == dtype
    for index, mdp in enumerate(models):
        exact, bound = quantecon_values(mdp), solutions.error_bound[index]
        own = dense_values(
            mdp.to_dense(), mdp.reward, mdp.discount, np.eye(4)[solutions.policy[index]]
        )
        assert np.abs(solutions.values[index] - exact).max() <= bound
        assert (exact - own).max() <= 2 * bound
        assert bound <= 30 * np.finfo(dtype).eps * (exact.max() + 1) / (1 - mdp.discount)
    assert_lowers_for_cuda(jo.solve, models[0])


@pytest.mark.parametrize("name", ["garnet", "grid"])
def test_large_models_meet_their_tolerance(x64, name):
    mdp = jo.envs.garnet(1, 600, discount=0.99)
    if name == "grid":
        mdp = jo.envs.gridworld(25, pits=[(3, 3), (20, 21)], discount=0.99)
    exact = quantecon_values(mdp)
    for tolerance in (1e-2, 1e-6, 1e-10):
        solution = jo.solve(mdp, tolerance=tolerance)
        assert solution.converged
        assert np.abs(solution.values - exact).max() <= solution.error_bound <= tolerance
    if name == "grid":
        solution = jo.solve(dataclasses.replace(mdp, discount=np.array(1.0)), tolerance=1e-6)
        assert solution.converged
        assert solution.values[0] == pytest.approx(1, abs=1e-6)


def test_float32_does_not_claim_what_it_cannot_reach():
    mdp = jo.envs.garnet(0, discount=0.999)
    solution = jo.solve(mdp, tolerance=1e-6)
    assert not solution.converged
    assert 1e-6 < np.abs(solution.values - quantecon_values(mdp)).max() <= solution.error_bound


def test_frozen_lake_at_discount_one_ends_and_is_worth_one(dtype):
    mdp = jo.envs.from_gymnasium("FrozenLake8x8-v1", discount=1)
    solution = jo.solve(mdp)
    assert solution.converged
    assert abs(solution.values[0] - 1) <= solution.error_bound
    assert jo.value(mdp, solution.policy) == pytest.approx(1, abs=300 * float(np.finfo(dtype).eps))


def test_discount_one_matches_enumeration_of_the_policies_that_end(x64):
    terminal, models, best = np.arange(5) == 4, [], []
    for seed in range(40):
        transition, reward, _, _ = random_tables(seed, states=5, actions=2, density=0.15)
        # Loops cost or are free, so that the optimum is finite and ties are common.
        reward = np.where(transition[..., 4] > 0, reward, np.minimum(reward, 0))
        models.append(jo.MDP.from_dense(transition, reward, 1, 0, terminal, width=5))
        values = []
        for actions in itertools.product(range(2), repeat=4):
            flow, paid = transition[range(4), actions, :4], reward[range(4), actions]
            later = np.linalg.matrix_power(flow, 2**20)
            if later[0].sum() < 1e-9:
                ends = later.sum(1) < 1e-9
                values.append(np.linalg.solve(np.eye(4) - flow * ends[:, None], paid)[0])
        best.append(max(values, default=np.nan))
    solutions = jax.jit(jax.vmap(jo.solve))(stacked(models))
    assert 0 < np.isnan(best).sum() < 20
    np.testing.assert_array_equal(solutions.converged, np.isfinite(best))
    np.testing.assert_allclose(solutions.values[:, 0], best, atol=1e-9)


def test_a_loop_that_pays_for_ever_is_flagged():
    mdp = jo.MDP.from_edges([0, 0], [0, 1], [0, 0], [1, 1], [1, 1e-3], 1, 0, [True, False])
    solution = jo.solve(mdp)
    assert not solution.converged
    assert np.isnan(solution.values).all()
    assert solution.error_bound == np.inf


def test_unavailable_actions_are_never_chosen():
    solution = jo.solve(jo.MDP.from_edges([0, 1], [1, 0], [1, 0], [1, 1], [-1, -1], 0.5))
    assert solution.policy.tolist() == [1, 0]
    np.testing.assert_allclose(solution.values, -2)


def test_optimal_values_have_two_derivatives(x64):
    def optimum(discount):
        return jo.solve(jo.envs.chain(discount=discount)).values[0]

    mdp, right = jo.envs.chain(), np.tile([0, 1], (5, 1))
    low, mid, high = (
        dense_values(mdp.to_dense(), mdp.reward, 0.9 + h, right)[0] for h in (-1e-5, 0, 1e-5)
    )
    got = jax.jit(lambda x: jax.jvp(jax.grad(optimum), (x,), (1.0,)))(0.9)
    np.testing.assert_allclose(
        got, [(high - low) / 2e-5, (high - 2 * mid + low) / 1e-10], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "discount", "expected"),
    [("mdp_riverswim.csv", 0.95, 6137.931464), ("mdp_inventory.csv", 0.9, 219.401983)],
)
def test_public_models(x64, name, discount, expected):
    columns = np.loadtxt(public_data(name), delimiter=",", skiprows=1, unpack=True)
    solution = jo.solve(jo.MDP.from_edges(*columns, discount))
    assert solution.values[0] == pytest.approx(expected, abs=1e-6)
