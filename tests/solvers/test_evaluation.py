import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jaxoff as jo
from jaxoff.solvers.evaluation import _visits
from tests.helpers import (
    REF_BEHAVIOR,
    REF_TARGET,
    assert_lowers_for_cuda,
    dense_values,
    random_tables,
    uniform,
)

T, R, START, POLICY = random_tables(0)
MDP = jo.MDP.from_dense(T, R, 0.9, START)


def flow_matrix(mdp, policy):
    layout = mdp.layout
    weight = policy.ravel()[layout.cell_pair] * mdp.probability * ~layout.terminated
    index = (layout.cell_pair // mdp.num_actions).ravel(), layout.next_state.ravel()
    return scipy.sparse.csc_matrix((weight.ravel(), index), (mdp.num_states,) * 2)


def test_every_quantity_matches_numpy_under_jit_and_vmap(dtype):
    policies = np.stack([random_tables(seed)[3] for seed in range(4)]).astype(dtype)
    functions = jo.value, jo.state_values, jo.action_values, jo.occupancy
    batched = jax.vmap(lambda mdp, policy: [f(mdp, policy) for f in functions], (None, 0))
    results = jax.jit(batched)(MDP, policies)
    assert_lowers_for_cuda(batched, MDP, policies)
    for policy, *got in zip(policies, *results, strict=True):
        v = dense_values(T, R, 0.9, policy)
        x = START @ np.linalg.inv(np.eye(6) - 0.9 * np.einsum("sa,saq->sq", policy, T))
        for one, expected in zip(
            got, [START @ v, v, R + 0.9 * T @ v, x[:, None] * policy], strict=True
        ):
            assert one.dtype == dtype
            np.testing.assert_allclose(one, expected, atol=200 * np.finfo(dtype).eps)


def test_reference_values(x64):
    mdp = jo.envs.chain()
    assert jo.value(mdp, REF_TARGET) == pytest.approx(6.013151634099, abs=1e-11)
    assert jo.value(mdp, REF_BEHAVIOR) == pytest.approx(2.980613893376, abs=1e-11)
    assert jo.value(mdp, [1] * 5) == pytest.approx(7.300904075044, abs=1e-11)
    table = np.stack(jax.tree.leaves(jo.visits(mdp, REF_BEHAVIOR)), axis=-1)
    np.testing.assert_allclose(table[0, 1], [2.060645201090, 0.909090909091, 0.558831909244])
    np.testing.assert_allclose(table[4, 1], [0.404748593659, 0.141789158862, 0.649685851704])


def test_visit_and_return_probabilities_match_first_passage(dtype):
    policies = POLICY[None].astype(dtype)
    result = jax.jit(jax.vmap(jo.visits, (None, 0)))(MDP, policies)
    assert_lowers_for_cuda(jo.visits, MDP, policies[0])
    for pair in np.ndindex(6, 3):
        # Make the pair pay 1 and end; the value is then the chance of ever using it.
        transition, reward = T.copy(), np.zeros((6, 3))
        transition[pair], reward[pair] = 0, 1
        hit = dense_values(transition, reward, 0.9, POLICY)
        assert result.visit_probability[0][pair] == pytest.approx(START @ hit, rel=1e-5)
        assert result.return_probability[0][pair] == pytest.approx(0.9 * T[pair] @ hit, rel=1e-5)


def test_visits_in_blocks_match_visits_at_once(x64, monkeypatch):
    mdp = jo.envs.garnet(0, 7, 2, 3)
    expected = jo.visits(mdp, uniform(mdp))
    monkeypatch.setattr("jaxoff.solvers.evaluation._DIRECT_STATES", 2)
    monkeypatch.setattr("jaxoff.solvers.evaluation._BLOCK_CELLS", 3 * mdp.probability.size)
    result, solved = jax.jit(_visits, static_argnums=2)(mdp, uniform(mdp), None)
    assert solved
    np.testing.assert_allclose(result.return_probability, expected.return_probability)


def test_finite_horizon_matches_backward_induction(x64):
    v = np.zeros(6)
    for _ in range(4):
        q = R + T @ v
        v = (POLICY * q).sum(1)
    mdp = jo.MDP.from_dense(T, R, 1.0, START)
    np.testing.assert_allclose(jo.action_values(mdp, POLICY, horizon=4), q)
    assert jo.value(mdp, POLICY, horizon=4) == pytest.approx(START @ v)
    assert (jo.occupancy(mdp, POLICY, horizon=4) * R).sum() == pytest.approx(START @ v)


def test_iterative_solves_match_sparse_lu(dtype):
    size = 900
    state, action = np.indices((size, 4)).reshape(2, -1)
    ones, payoff = np.ones(4 * size), np.random.default_rng(0).normal(size=4 * size)
    cycle = state, action, (state + 1) % size, ones, payoff
    grid = jo.envs.gridworld(30, discount=0.999)
    models = [
        grid,
        dataclasses.replace(grid, discount=np.array(1.0)),
        jo.MDP.from_edges(*cycle, 0.999),
        jo.MDP.from_edges(*cycle, 1.0, terminated=state == size - 1),
    ]
    both = jax.jit(lambda mdp, policy: (jo.state_values(mdp, policy), jo.occupancy(mdp, policy)))
    for mdp in models:
        policy = uniform(mdp)
        system = scipy.sparse.identity(size, format="csc") - mdp.discount * flow_matrix(mdp, policy)
        lu = scipy.sparse.linalg.splu(system)
        expected = (
            lu.solve((policy * mdp.reward).sum(1)),
            lu.solve(mdp.initial, "T")[:, None] * policy,
        )
        length = lu.solve(np.ones(size)).max()
        for got, exact in zip(both(mdp, policy), expected, strict=True):
            tolerance = 16 * np.finfo(dtype).eps * length * np.abs(exact).max()
            np.testing.assert_allclose(got, exact, atol=tolerance, rtol=0)
    assert_lowers_for_cuda(both, mdp, policy)


def test_gradient_reaches_zero_transitions(x64):
    def value(transition, discount):
        return jo.value(jo.MDP.from_dense(transition, R, discount, START), POLICY)

    to_transition, to_discount = jax.jit(jax.grad(value, (0, 1)))(T, 0.9)
    v = dense_values(T, R, 0.9, POLICY)
    x = START @ np.linalg.inv(np.eye(6) - 0.9 * np.einsum("sa,saq->sq", POLICY, T))
    assert (T == 0).any()
    np.testing.assert_allclose(to_transition, 0.9 * (x[:, None] * POLICY)[..., None] * v)
    nearby = [START @ dense_values(T, R, 0.9 + h, POLICY) for h in (1e-6, -1e-6)]
    assert to_discount == pytest.approx((nearby[0] - nearby[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("size", [6, 400], ids=["direct", "iterative"])
def test_derivatives_to_second_order_match_finite_differences(x64, size):
    mdp = jo.envs.garnet(0, size, 2, 3)
    tilt, transition = np.random.default_rng(1).normal(size=(size, 2)), mdp.to_dense()

    def value(t):
        return jo.value(mdp, jax.nn.softmax(t * tilt))

    def exact(t):
        policy = np.exp(t * tilt) / np.exp(t * tilt).sum(1, keepdims=True)
        return dense_values(transition, mdp.reward, 0.9, policy)[0]

    def derivatives(t):
        (_, reverse), (forward, second) = jax.jvp(jax.value_and_grad(value), (t,), (1.0,))
        return forward, reverse, second

    low, mid, high = (exact(0.3 + h) for h in (-1e-3, 0, 1e-3))
    slope, curvature = (high - low) / 2e-3, (high - 2 * mid + low) / 1e-6
    np.testing.assert_allclose(jax.jit(derivatives)(0.3), [slope, slope, curvature], rtol=1e-5)


def test_a_policy_that_may_never_end_is_never_a_number():
    # State 0 can end, or go to the loop 1 <-> 2.
    mdp = jo.MDP.from_edges(
        [0, 0, 1, 2], [0, 1, 0, 0], [0, 1, 2, 1], [1, 1, 1, 1], [3, 0, 0, 0], 1, 0, [1, 0, 0, 0]
    )
    risky = np.array([[1 - 1e-6, 1e-6], [1, 0], [1, 0]])
    with pytest.raises(ValueError, match="never ends once it reaches state 1"):
        jo.value(mdp, risky)
    flagged = jax.jit(lambda p: (jax.value_and_grad(jo.value, 1)(mdp, p), jo.occupancy(mdp, p)))
    (value, gradient), occupancy = flagged(risky)
    assert np.isnan([value, gradient[0, 0], *occupancy.ravel()]).all()
    np.testing.assert_array_equal(jo.state_values(mdp, [0, 0, 0]), [3, np.nan, np.nan])
    np.testing.assert_array_equal(jo.action_values(mdp, [0, 0, 0])[0], [3, np.nan])


def test_a_nearly_singular_solve_is_refused():
    with pytest.raises(ValueError, match=r"too long.*float32"):
        jo.value(jo.envs.figure_one(1e-7), [0, 0])
    with jax.enable_x64():
        assert jo.value(jo.envs.figure_one(1e-7), [0, 0]) == pytest.approx(1e7)


def test_batches_of_solves_side_by_side_finish():
    # As many batched LAPACK calls at once as there are cores would block each other for ever.
    mdp = jo.envs.garnet(0)
    policies = jax.nn.softmax(jax.random.normal(jax.random.key(0), (4, 1024, 20, 4)))
    values = jax.jit(lambda all: [jax.vmap(lambda p: jo.value(mdp, p))(x) for x in all])(policies)
    expected = dense_values(mdp.to_dense(), mdp.reward, 0.9, np.asarray(policies[3, -1]))[0]
    assert jnp.stack(values)[3, -1] == pytest.approx(expected, rel=1e-5)


def test_occupancy_of_a_huge_chain_balances_its_flows(x64):
    mdp = jo.envs.garnet(0, 20_000)
    visits = np.asarray(jo.occupancy(mdp, uniform(mdp))).sum(1)
    arrivals = mdp.initial + 0.9 * visits @ flow_matrix(mdp, uniform(mdp))
    np.testing.assert_allclose(visits, arrivals, atol=1e-14)


@pytest.mark.parametrize("size", [12, 70])
def test_a_large_batch_goes_in_tiles_and_gives_the_same_values(size, x64):
    count, random = 2**19 // size**2 + 7, np.random.default_rng(size)
    transition = random.dirichlet(np.ones(size), (count, size, 1))
    reward, policy = random.normal(size=(count, size, 1)), np.ones((size, 1))
    transition[3, 0, 0, :2] += [-1, 1]  # It still sums to 1.
    exact = np.linalg.solve(np.eye(size) - 0.99 * transition[:, :, 0], reward)[..., 0]
    exact[3] = np.nan
    models = jax.jit(jax.vmap(lambda *x: jo.MDP.from_dense(*x, 0.99)))(transition, reward)
    values = jax.vmap(jo.state_values, (0, None))
    for function in (values, jax.jit(values)):
        np.testing.assert_allclose(function(models, policy), exact, atol=1e-10)


def test_full_width_rows_need_not_be_in_the_order_of_their_successors(x64):
    transition, reward, start, policy = random_tables(0, density=0.6)
    mdp = jo.MDP.from_dense(transition, reward, 0.9, start, width=len(start))
    exact = dense_values(transition, reward, 0.9, policy)
    np.testing.assert_allclose(jo.state_values(mdp, policy), exact, rtol=1e-12)


def test_a_batch_of_dense_models_has_each_ones_occupancy_and_gradient(x64):
    tables = [random_tables(seed, 44, 2) for seed in range(2)]
    transition, reward, start, policy = map(np.stack, zip(*tables, strict=True))
    terminal = np.arange(44) == 5

    def both(transition, reward, start, policy):
        def model(reward):
            return jo.MDP.from_dense(transition, reward, 1.0, start, terminal)

        by_reward = jax.grad(lambda r: jo.value(model(r), policy))(reward)
        return by_reward, jo.occupancy(model(reward), policy)

    live = policy * ~terminal[None, :, None]
    system = np.eye(44) - np.einsum("dsa,dsaq->dqs", live, transition)
    exact = np.linalg.solve(system, start[..., None]) * live
    for result in jax.jit(jax.vmap(both))(transition, reward, start, policy):
        np.testing.assert_allclose(result, exact, rtol=1e-11, atol=1e-13)


@pytest.mark.slow
def test_a_large_estimate_from_few_steps_is_solved_as_its_table_is(x64):
    transition, reward, start, policy = random_tables(0, 300, 2)
    mdp = jo.MDP.from_dense(transition, reward, 0.9, start)
    counts = jo.sample_counts(jax.random.key(0), mdp, policy, 40)
    model = jo.estimate(counts, 0.9, reward, start, unseen="self_loop")
    assert model.probability.shape[1] == 2
    exact = dense_values(np.asarray(model.to_dense()), reward, 0.9, policy)
    np.testing.assert_allclose(jo.state_values(model, policy), exact, atol=1e-12)
    assert (jo.occupancy(model, policy) * reward).sum() == pytest.approx(start @ exact)


def test_a_large_constant_batch_can_be_mapped_inside_jit(x64):
    transition, reward, start, policy = random_tables(0, 12, 3)
    mdp, scales = jo.MDP.from_dense(transition, reward, 0.9, start), np.linspace(1, 2, 2000)
    rewards = scales[:, None, None] * reward

    def values():
        scaled = jax.vmap(lambda r: jo.value(dataclasses.replace(mdp, pair_reward=r), policy))
        return scaled(rewards)

    exact = start @ dense_values(transition, reward, 0.9, policy)
    np.testing.assert_allclose(jax.jit(values)(), scales * exact)
