import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import minimize

import jaxoff as jo
from jaxoff.decisions.proposal import tilted
from tests.helpers import assert_lowers_for_cuda, dense_values, logged, random_tables

STATES, ACTIONS, DISCOUNT = 4, 3, 0.8
TRANSITION, REWARD, START, BEHAVIOR = random_tables(3, STATES, ACTIONS)
REWARD = (REWARD - REWARD.min()) / np.ptp(REWARD)
FULL = 2 * STATES * ACTIONS * STATES


def draw(seed, size=150, dtype=np.float64, behavior=BEHAVIOR):
    """Count independent steps, at full width so that every dataset has one shape."""
    random = np.random.default_rng(seed)
    state = random.integers(STATES, size=size)
    action = (random.random((size, 1)) > behavior[state].cumsum(1)[:, :-1]).sum(1)
    onward = (random.random((size, 1)) > TRANSITION[state, action].cumsum(1)[:, :-1]).sum(1)
    steps = zip(state, action, REWARD[state, action], onward, [""] * size, strict=True)
    episodes = logged(steps, STATES, ACTIONS)
    episodes = dataclasses.replace(episodes, reward=episodes.reward.astype(dtype))
    return jo.count(episodes, capacity=FULL)


def stacked(*trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def worth(policy, transition=TRANSITION):
    return START @ dense_values(transition, REWARD, DISCOUNT, np.asarray(policy, float))


def bootstrapped(counts, threshold):
    return jo.decisions.baseline_bootstrapping(
        counts, DISCOUNT, REWARD, START, threshold=threshold, behavior=BEHAVIOR
    )


def penalised(counts, scale):
    return jo.decisions.lower_bound_penalty(
        counts, DISCOUNT, REWARD, START, value_range=(0, 5), scale=scale
    )


def test_bootstrapping_is_the_best_policy_of_its_class(dtype):
    datasets, thresholds = [draw(i, dtype=dtype) for i in range(4)], np.array([1, 8, 15, 1000])
    found = jax.jit(jax.vmap(bootstrapped))(stacked(*datasets), thresholds)
    assert found.policy.dtype == dtype
    for counts, threshold, policy, value in zip(
        datasets, thresholds, found.policy, found.value, strict=True
    ):
        dense, free = counts.to_dense(), counts.visits >= threshold
        rows = np.where(dense.any(2, keepdims=True), dense, dense.sum(1, keepdims=True))
        rows = rows / rows.sum(2, keepdims=True)
        moved = (BEHAVIOR * free).sum(1, keepdims=True)
        corners = itertools.product(*(np.flatnonzero(x) if x.any() else [0] for x in free))
        best = max(worth(BEHAVIOR * ~free + moved * np.eye(ACTIONS)[[*x]], rows) for x in corners)
        assert value == pytest.approx(best, rel=1e-5)
        assert worth(policy, rows) == pytest.approx(best, rel=1e-5)
        np.testing.assert_allclose(np.asarray(policy)[~free], BEHAVIOR[~free], rtol=1e-6)


def test_the_penalty_follows_the_papers_recursion(dtype):
    datasets, scales = [draw(i, 400, dtype) for i in range(4)], np.array([0, 0.01, 0.05, -1])
    found = jax.jit(jax.vmap(penalised))(stacked(*datasets), scales)
    assert found.policy.dtype == dtype
    assert np.isnan(found.value[3])
    for i, (counts, scale) in enumerate(zip(datasets, scales[:3], strict=False)):
        n, values = np.maximum(counts.visits, 1), np.zeros(STATES)
        rows, level = counts.to_dense() / n[..., None], scale * np.log(400 / (0.2 * 0.05))
        for _ in range(200):
            variance = DISCOUNT**2 * np.maximum(rows @ values**2 - (rows @ values) ** 2, 0)
            bound = np.minimum(np.maximum(np.sqrt(level * variance / n), 2 * level * 5 / n), 5)
            penalty = np.where(counts.visits > 0, bound, 5) + 5 / 400
            q = np.maximum(REWARD + DISCOUNT * rows @ values - penalty, 0)
            values = q.max(1)
        assert found.value[i] == pytest.approx(START @ values, abs=1e-4)
        assert found.policy[i].argmax(1).tolist() == q.argmax(1).tolist()


def test_bootstrapping_flags_a_loop_that_pays_for_ever(x64):
    steps = [(0, 0, 1, 0, "")] * 5 + [(0, 1, 0, 0, "terminated")] * 5
    counts = jo.count(logged(steps, STATES, ACTIONS), capacity=FULL)
    found = jo.decisions.baseline_bootstrapping(counts, 1, threshold=2)
    assert not found.converged
    assert np.isnan(found.value)
    assert found.policy[0].tolist() == [0.5, 0.5, 0]


def test_the_methods_pass_their_options_on(x64):
    counts = draw(0)
    known = BEHAVIOR, BEHAVIOR, DISCOUNT, REWARD, START, "pooled", None, None
    data, methods = jo.methods.Dataset(counts, None, None, *known), jo.methods
    assert (
        methods.lower_bound_penalty((0, 5), scale=0.02).run(data).value
        == penalised(counts, 0.02).value
    )
    np.testing.assert_allclose(methods.baseline_bootstrapping(999).run(data).policy, BEHAVIOR)
    fitted = methods.baseline_bootstrapping(999, known_behavior=False).run(data).policy
    np.testing.assert_allclose(fitted, counts.visits / counts.visits.sum(1, keepdims=True))


def test_tilting_solves_its_quadratic_program(x64):
    random = np.random.default_rng(0)
    behavior, scores = random.dirichlet(np.ones(4), 6), random.normal(size=(6, 4))
    behavior[:, 3], stiffness = 0, np.array([[0], [1e-30], [0.1], [0.5], [2], [50]])
    behavior /= behavior.sum(1, keepdims=True)
    found = np.asarray(jax.jit(tilted)(behavior, scores, stiffness))
    assert not found[:, 3].any()
    for b, x, [tau], policy in zip(behavior[:, :3], scores[:, :3], stiffness, found, strict=True):
        best = minimize(
            lambda p, b=b, x=x, tau=tau: tau / 2 * ((p - b) ** 2 / b).sum() - p @ x,
            b, bounds=[(0, 1)] * 3, constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
            tol=1e-12,
        )  # fmt: skip
        np.testing.assert_allclose(policy[:3], best.x, atol=1e-5)


propose_each = jax.jit(jax.vmap(jo.decisions.propose))


def test_proposals_keep_to_the_data_and_reach_the_optimum_in_float32():
    corners = map(list, itertools.product(range(ACTIONS), repeat=STATES))
    best = max((np.eye(ACTIONS)[x] for x in corners), key=worth)
    blind = BEHAVIOR * (1 - best) / (BEHAVIOR * (1 - best)).sum(1, keepdims=True)
    cases = [(20_000, BEHAVIOR), (20_000, blind), (2, BEHAVIOR), (200, BEHAVIOR)]
    halves = [stacked(*(draw(i, n, np.float32, b) for n, b in cases)) for i in range(2)]
    found = propose_each(*halves, np.array([DISCOUNT, DISCOUNT, DISCOUNT, 2], np.float32))
    ample, never_shown, tiny, invalid = np.asarray(found.policy)
    assert found.policy.dtype == np.float32
    assert worth(ample) == pytest.approx(worth(best), rel=1e-3)
    assert worth(never_shown) > worth(blind)
    assert not (never_shown * best).any()
    assert not tiny.any(1).all()
    assert np.isnan(invalid).all()
    np.testing.assert_allclose(found.scores[0], worth(best) - worth(BEHAVIOR), rtol=0.1)


def test_an_accidental_loop_leaves_the_scores_finite():
    def half(steps):
        episodes = logged(steps + [(0, 1, 0, 0, "terminated")] * 20, STATES, ACTIONS)
        episodes = dataclasses.replace(episodes, reward=episodes.reward.astype(np.float32))
        return stacked(*[jo.count(episodes, capacity=FULL)] * 4)

    halves = half([(0, 0, 1, 0, "terminated")] * 20), half([(0, 0, 0, 0, "")])
    found = propose_each(*halves, np.ones(4, np.float32))
    assert np.isfinite(found.scores).all()
    assert found.policy[0, 0].tolist() == [1, 0, 0]


def test_a_horizon_gives_the_best_policy_that_ignores_the_step(x64):
    mdp = jo.MDP.from_dense(TRANSITION, REWARD, DISCOUNT, START)
    corners = np.array(list(itertools.product(range(ACTIONS), repeat=STATES)))
    values = jax.vmap(lambda x: jo.value(mdp, x, horizon=3))(corners)
    halves = (draw(i, 20_000) for i in range(2))
    found = jo.decisions.propose(*halves, DISCOUNT, initial=START, horizon=3, deterministic=True)
    assert found.policy.tolist() == np.eye(ACTIONS)[corners[values.argmax()]].tolist()


def test_the_kernels_lower_for_cuda():
    def run(counts):
        proposal = jo.decisions.propose(counts, counts, DISCOUNT)
        return proposal.policy, bootstrapped(counts, 5).policy, penalised(counts, 0.1).policy

    assert_lowers_for_cuda(run, draw(0, dtype=np.float32))


def test_bad_arguments_are_named():
    counts, decisions = draw(0), jo.decisions
    with pytest.raises(ValueError, match="threshold is -1"):
        decisions.baseline_bootstrapping(counts, 0.9, threshold=-1)
    with pytest.raises(ValueError, match="value_range must be"):
        decisions.lower_bound_penalty(counts, 0.9, value_range=(1, 0))
    with pytest.raises(ValueError, match="different layouts"):
        decisions.propose(counts, jo.merge(counts), 0.9)
    with pytest.raises(ValueError, match="leaves state 0 without an action"):
        decisions.propose(counts, counts, 0.9, allowed=np.zeros((STATES, ACTIONS), bool))
