"""Finite-horizon control, and policies and models that change by step, against enumeration."""

import itertools

import jax
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, random_tables, thin_estimate

TABLES = [random_tables(seed, 3, 2, density) for seed, density in enumerate([0.9, 0.1, 0.5])]
DISCOUNTS, START = [0.9, 1.0, 0.5], TABLES[0][2]
MODELS = [jo.MDP.from_dense(*x[:2], g, x[2]) for x, g in zip(TABLES, DISCOUNTS, strict=True)]


def forward(policy, order):
    """Return each step's discounted use of each pair, from each state, and the states' values."""
    law, uses = np.eye(3), []
    for choice, index in zip(policy, order, strict=True):
        uses.append(law[..., None] * choice)
        law = DISCOUNTS[index] * np.einsum("isa,saq->iq", uses[-1], TABLES[index][0])
    return uses, sum((x * TABLES[i][1]).sum((1, 2)) for x, i in zip(uses, order, strict=True))


@pytest.mark.parametrize(("mdp", "order"), [(MODELS[0], [0, 0, 0]), (MODELS, [0, 1, 2])])
def test_control_finds_the_best_of_all_policies(dtype, mdp, order):
    policies = np.reshape(list(itertools.product(range(2), repeat=9)), (-1, 3, 3))
    best = np.max([forward(np.eye(2)[x], order)[1] for x in policies], axis=0)
    solution = jo.solve(mdp, horizon=3)
    assert solution.converged
    assert np.abs(solution.values - best).max() <= solution.error_bound < 1e-4
    assert jo.value(mdp, solution.policy, horizon=3) == pytest.approx(START @ best, abs=1e-5)


def test_each_quantity_follows_the_steps(x64):
    policy = np.stack([x[3] for x in TABLES])
    uses, values = forward(policy, range(3))
    np.testing.assert_allclose(jo.state_values(MODELS, policy), values)
    np.testing.assert_allclose(jo.occupancy(MODELS, policy), np.tensordot(START, sum(uses), 1))
    first = [forward([np.eye(2)[[a] * 3], *policy[1:]], range(3))[1] for a in range(2)]
    np.testing.assert_allclose(jo.action_values(MODELS, policy), np.transpose(first))
    fixed = forward([policy[0]] * 3, range(3))[1]
    np.testing.assert_allclose(jo.state_values(MODELS, policy[0]), fixed)


@pytest.mark.slow
def test_a_robust_policy_can_be_evaluated():
    ball = jo.robust.l1_ball(MODELS[0], 0.3)
    bound = jo.robust.solve(ball, horizon=3)
    assert jo.robust.evaluate(ball, bound.policy, horizon=3).value == pytest.approx(bound.value)
    assert jo.value(MODELS[0], bound.policy, horizon=3) > bound.value


def test_actions_that_come_and_go():
    def model(available):
        return jo.MDP.from_dense(np.ones((1, 2, 1)), [[-1, -5]], 1, available=[available])

    models = [model([1, 1]), model([0, 1])]
    assert jo.solve(models).policy.tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="step 1's policy uses action 0 in state 0"):
        jo.value(models, [0])


def test_shapes_that_could_mislead_are_refused():
    square = jo.MDP.from_dense(np.full((2, 2, 2), 0.5), [[1, 2], [4, 8]], 1)
    assert jo.value(square, np.eye(2), horizon=2) == 1 + 4.5
    assert jo.value(square, np.eye(2, dtype=np.int32), horizon=2) == 2 + 4.5
    with pytest.raises(ValueError, match="could be"):
        jo.value(square, [[1, 0], [0, 1]], horizon=2)
    with pytest.raises(ValueError, match="needs horizon=4"):
        jo.value(MODELS[0], np.zeros((4, 3), int), horizon=3)
    with pytest.raises(ValueError, match="models for 3 steps"):
        jo.solve(MODELS, horizon=2)
    with pytest.raises(ValueError, match="differ in their numbers"):
        jo.solve([square, MODELS[0]])


@pytest.mark.slow
def test_transformations(x64):
    def best(reward):
        return (START * jo.solve([x.replace(reward=reward) for x in MODELS]).values).sum()

    rewards = np.stack([x[1] for x in TABLES])
    for reward, gradient in zip(rewards, jax.jit(jax.vmap(jax.grad(best)))(rewards), strict=True):
        policy = jo.solve([x.replace(reward=reward) for x in MODELS]).policy
        uses = sum(forward(np.eye(2)[policy], range(3))[0])
        np.testing.assert_allclose(gradient, np.tensordot(START, uses, 1), atol=1e-12)
    policies = np.stack([np.full((3, 3, 2), 0.5), np.full((3, 3, 2), 0.6)])
    found = jax.jit(jax.vmap(lambda x: jo.value(MODELS, x)))(policies)
    np.testing.assert_allclose(found, [START @ forward(policies[0], range(3))[1], np.nan])
    assert_lowers_for_cuda(best, rewards[0])


@pytest.mark.slow
def test_a_traced_function_may_close_over_device_arrays():
    """Operations on them give tracers there, although the arrays themselves are concrete."""
    mdp, even, key = thin_estimate(), jax.numpy.full((4, 2), 0.5), jax.random.key(0)
    plain = jax.device_put(jo.envs.garnet(0, 4, 2, 2))
    path = jo.sample_episodes(key, plain.replace(discount=1), even, 1, step_limit=20)
    counts, table = jax.device_put(jo.count(path)), jax.numpy.ones((4, 2, 4))
    actions = jax.numpy.zeros((3, 4), int)

    def everything(x):
        balls = [
            jo.robust.kl_ball(mdp, x),
            jo.robust.weighted_l1_ball(mdp, x, table, support=table > 0),
            jo.robust.weighted_l1_ball(plain, 0.1, support=mdp.replace(reward=x * table)),
        ]
        return [
            *(jo.robust.evaluate(ball, actions, horizon=3).value for ball in balls),
            jo.value([mdp, plain, mdp.replace(reward=table)], actions),
            jo.value([mdp, plain.replace(discount=x)], even),
            jo.return_distribution(mdp, actions, horizon=3).cvar(x),
            jo.return_distribution(mdp, x * even).quantile(0.5),
            jo.sample_model(key, counts, x, prior=mdp).discount,
            jo.sample_model(key, counts, 0.5, table, prior=x).discount,
            jo.intervals.average_reward(path, x * even).upper,
        ]

    assert [x.shape for x in jax.eval_shape(everything, 1.0)] == [()] * 10
