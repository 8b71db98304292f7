"""Long, layered, periodic and slowly mixing chains, against SciPy and closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxoff as jo
from jaxoff.solvers import host
from jaxoff.solvers.linear import krylov

# One size stays on the device, and one goes to the host.
SIZES = [300, 2400]


def targets(family, size, random):
    """Return [S, 2, 2] successors, of which S terminates, and the discount."""
    state, action, slip = np.indices((size, 2, 2))
    if family == "line":
        return state + 1 + 0 * slip, 1.0
    if family == "walk":
        return np.maximum(state + 1 - 2 * slip * action, 0), 1.0
    if family == "symmetric":
        return (state + 1 - 2 * slip) % (size + 1), 1.0
    if family == "layers":
        return np.minimum(state // 2 * 2 + 2 + slip, size), 1.0
    if family == "ring":
        return (state + 1 + 2 * action * slip) % size, 0.9999
    if family == "restarts":
        return np.where(slip & action & (state % 97 == 0), 0, (state + 1) % size), 0.9999
    assert family == "hub and tail"
    half = size // 2
    return np.where(state < half, random.integers(0, half + 2, state.shape), state + 1), 1.0


FAMILIES = ["line", "walk", "symmetric", "layers", "ring", "restarts", "hub and tail"]


def drawn(family, size, seed=0):
    """Return a model whose states are numbered at random. Those of one size share their shapes."""
    random = np.random.default_rng([seed, size])
    goal, discount = targets(family, size, random)
    state, action, slip = np.indices(goal.shape)
    slips = 0.5 if family == "symmetric" else random.uniform(0.05, 0.45, (size, 2, 1))
    name, reward = random.permutation(size), random.normal(size=(size, 2, 1)) + 0 * slip
    columns = name[state], action, name[goal % size], np.where(slip, slips, 1 - slips), reward
    ends = (goal >= size).ravel()
    return jo.MDP.from_edges(*map(np.ravel, columns), discount, name[0], ends, width=2)


def system(mdp, policy):
    layout, size = mdp.layout, mdp.num_states
    flow = mdp.probability * ~layout.terminated * np.ravel(policy)[layout.cell_pair]
    index = (layout.cell_pair // mdp.num_actions).ravel(), layout.next_state.ravel()
    moves = scipy.sparse.csc_array((flow.ravel(), index), (size, size))
    return scipy.sparse.eye_array(size, format="csc") - mdp.discount * moves


def reference(mdp, policy):
    """Return the value and the occupancy."""
    states = spsolve(system(mdp, policy).T.tocsc(), mdp.initial)
    return (states[:, None] * policy * mdp.reward).sum(), states[:, None] * policy


def policies(size, count, seed=1):
    return np.random.default_rng(seed).dirichlet([1, 1], (count, size))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_occupancies_match_sparse_lu(x64, family, size):
    for seed in range(2):
        mdp, policy = drawn(family, size, seed), policies(size, 1, seed)[0]
        value, occupancy = reference(mdp, policy)
        assert jo.value(mdp, policy) == pytest.approx(value, rel=1e-7)
        np.testing.assert_allclose(jo.occupancy(mdp, policy), occupancy, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("size", SIZES)
def test_a_batch_of_all_families_and_its_gradients_match_sparse_lu(x64, size):
    models = [drawn(family, size) for family in FAMILIES]
    models.append(dataclasses.replace(models[0], discount=np.float64(0.5)))  # This one iterates.
    stacked, chosen = jax.tree.map(lambda *x: np.stack(x), *models), policies(size, len(models))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(jo.value, 1)))(stacked, chosen)
    for mdp, policy, value, slope in zip(models, chosen, values, slopes, strict=True):
        expected, occupancy = reference(mdp, policy)
        v = spsolve(system(mdp, policy), (policy * mdp.reward).sum(1))
        later = (mdp.probability * ~mdp.layout.terminated * v[mdp.layout.next_state]).sum(1)
        gradient = occupancy.sum(1)[:, None] * (mdp.reward + mdp.discount * later.reshape(-1, 2))
        assert value == pytest.approx(expected, rel=1e-7)
        np.testing.assert_allclose(slope, gradient, rtol=1e-6, atol=1e-8 * abs(gradient).max())


@pytest.mark.parametrize("layers", [128, 600])
def test_layered_models_give_no_nan_under_vmap_in_float32(layers):
    mdp, chosen = drawn("layers", 2 * layers), policies(2 * layers, 200 if layers < 200 else 8)
    values = jax.jit(jax.vmap(jo.value, (None, 0)))(mdp, chosen)
    np.testing.assert_allclose(values, [reference(mdp, x)[0] for x in chosen], atol=5e-3)


@pytest.mark.slow
def test_a_breakdown_is_not_taken_for_progress():
    # BiCGSTAB overflows on a long path. The plain iteration then finishes it.
    def solve(rhs):
        return krylov.solve(lambda v: v - jnp.append(v[1:], 0), rhs, norm=krylov.max_norm)

    rhs = np.random.default_rng(0).normal(size=(64, 600)).astype(np.float32)
    np.testing.assert_allclose(jax.vmap(solve)(rhs), rhs[:, ::-1].cumsum(1)[:, ::-1], atol=2e-2)


def test_a_well_connected_graph_with_a_tail_is_not_factorised_in_full(x64, monkeypatch):
    random, half = np.random.default_rng(0), 4000
    state = np.repeat(np.arange(2 * half), 8)
    goal = np.where(state < half, random.integers(0, half + 20, len(state)), state + 1)
    edges = state, 0 * state, goal % (2 * half), np.full(len(state), 1 / 8), 1.0 * (state >= half)
    mdp = jo.MDP.from_edges(*edges, discount=1, terminated=goal == 2 * half)
    monkeypatch.setattr("scipy.sparse.linalg.splu", None)
    # An episode enters the tail at one of its first 20 states, and is paid 1 in each from there.
    assert half - 20 < jo.value(mdp, np.zeros(2 * half, int)) <= half


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_shared_mass_is_part_of_the_elimination(x64, size):
    mdp, policy = drawn("ring", size), policies(size, 1)[0]
    counts = jo.sample_counts(jax.random.key(0), mdp, policy, 20, sampler=jo.sampling.walk)

    def leaky(counts, _):
        own = jo.estimators.sample_mean(counts, 0).probability * (1 - 1e-4)
        return jo.estimators.Rows(own, 1e-4 * (counts.outcomes > 0))

    model = jo.estimate(counts, 0.99999, mdp.reward, 0, estimator=leaky)
    moves = np.einsum("sa,saq->sq", policy, jax.tree.map(np.asarray, model).to_dense())
    expected = np.linalg.solve(np.eye(size) - 0.99999 * moves, (policy * mdp.reward).sum(1))
    np.testing.assert_allclose(jo.state_values(model, policy), expected, rtol=1e-7)


def corridor(size, success, discount, exits=(1e-3, 1.0), width=2):
    """Action 1 points up and action 0 down, and leaving by either end pays its prize."""
    state, action, slip = (x.ravel() for x in np.indices((size, 2, 2)))
    goal, name = state + np.where(action != slip, 1, -1), np.random.default_rng(0).permutation(size)
    paid = exits[0] * (goal < 0) + exits[1] * (goal == size)
    edges = name[state], action, name[goal % size], np.where(slip, 1 - success, success), paid
    return jo.MDP.from_edges(*edges, discount, name[size // 2], goal % size != goal, width=width)


@pytest.mark.parametrize(("success", "discount"), [(1, 1), (0.7, 1), (0.9, 0.9999)])
@pytest.mark.slow
def test_control_carries_a_far_reward_in_few_rounds(x64, monkeypatch, success, discount):
    mdp, solves, real = corridor(5000, success, discount), [], host._System.solve
    monkeypatch.setattr(host._System, "solve", lambda *x: solves.append(1) or real(*x))
    solution, up = jo.solve(mdp), np.tile([0.0, 1.0], (5000, 1))
    assert solution.converged
    expected = spsolve(system(mdp, up), mdp.reward[:, 1])
    np.testing.assert_allclose(solution.values, expected, atol=1e-8)
    assert 0 < len(solves) < 100  # Plain policy iteration needs 2,500 rounds.


@pytest.mark.slow
def test_control_of_a_batch_of_long_models(x64):
    models = [corridor(400, 0.8, 1), corridor(400, 0.8, 0.999, (1, 0.5)), corridor(400, 0.8, 0.5)]
    found = jax.vmap(jo.solve)(jax.tree.map(lambda *x: np.stack(x), *models))
    assert found.converged.all()
    for mdp, values in zip(models, found.values, strict=True):
        moves, expected = mdp.probability * ~mdp.layout.terminated, np.zeros(400)
        for _ in range(4000):
            later = (moves * expected[mdp.layout.next_state]).sum(1).reshape(-1, 2)
            expected = (mdp.reward + mdp.discount * later).max(1)
        np.testing.assert_allclose(values, expected, atol=1e-8)


def test_a_long_walk_that_may_be_trapped_is_flagged_in_few_searches(x64, monkeypatch):
    # Only states from 3000 up can avoid the trap at the bottom, by their sure action 1.
    state, action, slip = (x.ravel() for x in np.indices((5000, 2, 2)))
    down = (slip == 1) & ((action == 0) | (state < 3000))
    goal = np.where(state == 0, 0, state + 1 - 2 * down)
    edges = state, action, goal % 5000, np.full(len(state), 0.5), 1.0 * (goal == 5000)
    mdp = jo.MDP.from_edges(*edges, 1, 3000, goal == 5000, width=2)
    searches, real = [], host._matrices
    monkeypatch.setattr(host, "_matrices", lambda x: searches.append(1) or real(x))
    solution = jo.solve(mdp)
    assert solution.converged
    np.testing.assert_allclose(solution.values, np.where(np.arange(5000) < 3000, np.nan, 1))
    assert len(searches) < 50


def test_refusals_give_the_true_reason():
    mdp, up = corridor(1200, 0.5, 1), np.ones(1200, int)
    with pytest.raises(ValueError, match=r"too long for float32: beyond 8\.4e\+04"):
        jo.value(mdp, up)
    with pytest.raises(ValueError, match="returns are too large for float32"):
        jo.value(jo.MDP.from_dense([[[1.0]]], [[1e38]], 0.9), [0])
    with pytest.raises(ValueError, match="rounds to 1 in float32"):
        jo.value(jo.envs.chain(discount=1 - 1e-9), [1] * 5)


def test_a_way_out_that_is_lost_to_rounding_spoils_only_its_own_states(x64):
    state = np.arange(2000)
    edges = [*state, 1999], [0] * 2001, [*state[1:], 1999, 0], [1] * 2000 + [1e-20], [1] * 2001
    ends = [*(state == 1998), True]
    values = jo.state_values(jo.MDP.from_edges(*edges, 1, 0, ends), 0 * state)
    np.testing.assert_allclose(values, [*(1999 - state[:-1]), np.nan], rtol=1e-9)


@pytest.mark.parametrize("bootstrap", [0, 20])
def test_a_log_of_three_long_episodes_is_worth_its_mean_return(bootstrap):
    reward = np.random.default_rng(0).random(12_000)
    log = {
        "episode": np.arange(12_000) // 4000,
        "state": np.arange(12_000) % 4000,
        "reward": reward,
    }
    log["action"], weights = np.zeros(12_000, int), 0.9999 ** np.arange(4000)
    policy = dict.fromkeys(range(4000), 0)
    report = jo.evaluate(log, policy, 0.9999, ends="terminated", bootstrap=bootstrap)
    assert report.value == pytest.approx((reward.reshape(3, -1) @ weights).mean(), rel=1e-9)
    assert np.isfinite(report.interval).all()


@pytest.mark.slow
def test_a_study_drops_no_dataset_of_a_layered_model():
    mdp, even = drawn("layers", 512), np.full((512, 2), 0.5)
    result = jo.study(jax.random.key(0), mdp, even, policies(512, 1)[0], 50, 32)
    assert result.num_failed == 0
    assert abs(result.bias) < 4 * result.bias_stderr


def test_an_overflow_spares_the_rest_of_its_batch(x64):
    mdp, policy = drawn("line", 2400), np.zeros(2400, int)

    def value(pay):
        paid = dataclasses.replace(mdp, pair_reward=pay + mdp.pair_reward, cell_reward=None)
        return jo.value(paid, policy)

    np.testing.assert_allclose(jax.vmap(value)(jnp.array([1, 1e306, 2])), [2400, np.nan, 4800])
