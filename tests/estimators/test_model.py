import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxoff as jo
from jaxoff.estimators import Rows, projected, sample_mean
from tests.helpers import assert_lowers_for_cuda, dense_values, keys, logged, uniform

# State 0 shows actions 0 and 1, state 1 shows action 0, and state 2 nothing.
STEPS = [
    (0, 0, 1, 1, ""),
    (0, 0, 3, 1, ""),
    (0, 0, 2, 2, "terminated"),
    (0, 0, 6, -1, "stopped"),
    (0, 1, 8, 0, ""),
    (1, 0, 4, 2, ""),
]
COUNTS = jo.count(logged(STEPS, 3, 3))
POLICY = np.full((3, 3), 1 / 3)


def row(counts, stops):
    steps = [(0, 0, 0, q, "") for q, n in enumerate(counts) for _ in range(n)]
    return jo.count(logged(steps + [(0, 0, 0, -1, "stopped")] * stops, 3, 1), capacity=3)


def test_the_pooled_rule_by_hand(dtype):
    model = jo.estimate(COUNTS, 0.9)
    transition, reward = np.tile(np.array([1, 2, 2]) / 5, (3, 3, 1)), np.full((3, 3), 4.0)
    transition[0], transition[1] = [[0, 2 / 3, 1 / 3], [1, 0, 0], [1 / 4, 1 / 2, 1 / 4]], [0, 0, 1]
    reward[0] = 3, 8, 4
    np.testing.assert_allclose(model.to_dense(), transition, atol=1e-6)
    np.testing.assert_allclose(model.reward, reward, atol=1e-6)
    np.testing.assert_allclose(model.initial, [5 / 6, 1 / 6, 0], atol=1e-6)
    transition[0, :, 2], transition[2, :, 2] = 0, 1 / 5  # What is left once terminations are gone.
    expected = dense_values(transition, reward, 0.9, POLICY)
    np.testing.assert_allclose(jo.state_values(model, POLICY), expected, rtol=1e-5)
    assert model.probability.dtype == dtype


@pytest.mark.parametrize(("unseen", "expected"), [("self_loop", 10), ("terminate", 1)])
def test_the_other_rules(unseen, expected):
    model = jo.estimate(COUNTS, 0.9, np.ones((3, 3)), 2, unseen=unseen)
    np.testing.assert_allclose(model.to_dense()[[0, 2], 2], [[1, 0, 0], [0, 0, 1]])
    assert jo.value(model, POLICY) == pytest.approx(expected, rel=1e-5)


def test_censored_steps_count_as_going_on():
    steps = [(0, 0, 1, 0, ""), (0, 0, 1, -1, ""), (0, 0, 1, -1, ""), (0, 0, 1, 1, "terminated")]
    steps += [(0, 1, 1, -1, ""), (0, 1, 1, 1, "terminated")]
    model = jo.estimate(jo.count(logged(steps, 2, 2)), 1)
    np.testing.assert_allclose(model.to_dense()[0], [[0.75, 0.25], [0.5, 0.5]])
    assert jo.value(model, [0, 0]) == pytest.approx(4)


@pytest.mark.parametrize(
    ("counts", "stops", "expected"),
    [
        ((3, 1, 0), 2, np.array([26, 11, 3.5]) / 45),
        ((19, 1, 0), 0, [0.9, 0, 0]),
        ((0, 0, 0), 2, [0.3, 0.3, 0.3]),
    ],
)
def test_projection_by_hand(counts, stops, expected):
    model = jo.estimate(row(counts, stops), 0.9, estimator=projected)
    np.testing.assert_allclose(0.9 * model.to_dense()[0, 0], expected, atol=1e-6)


def test_projection_is_the_nearest_row(x64):
    random = np.random.default_rng(0)
    for _ in range(25):
        counts, stops, discount = (
            random.geometric(0.15, 3),
            random.integers(8),
            random.uniform(0.1, 1),
        )
        frequency = counts / (counts.sum() + stops)
        nearest = optimize.minimize(
            lambda p, f=frequency: ((p - f) ** 2).sum(),
            np.full(3, discount / 3),
            bounds=[(0, 1)] * 3,
            constraints=optimize.LinearConstraint(np.ones(3), discount, discount),
            tol=1e-14,
        )
        model = jo.estimate(row(counts, stops), discount, estimator=projected)
        np.testing.assert_allclose(discount * model.to_dense()[0, 0], nearest.x, atol=1e-6)


def test_shared_mass_acts_as_if_written_out(x64):
    mdp = jo.envs.gridworld(3, pits=[(1, 1)], discount=0.8)
    model = jo.estimate(
        jo.sample_counts(keys(1)[0], mdp, uniform(mdp), 4), 0.8, estimator=projected
    )
    assert all(x.any() for x in (model.pooled.going_on, *model.background.weight.T[:2]))

    @jax.jit
    def results(model):
        policy = uniform(mdp)
        return jo.action_values(model, policy), jo.visits(model, policy), jo.solve(model).values

    for got, expected in zip(
        *(jax.tree.leaves(results(x)) for x in (model, model.unshared())), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-12)


def test_a_large_estimate_stays_sparse():
    mdp = jo.envs.garnet(0, 5000, 2, 2)
    counts = jo.sample_counts(keys(1)[0], mdp, uniform(mdp), 100)
    model = jo.estimate(counts, 0.9, np.ones((5000, 2)), estimator=projected)
    assert sum(x.size for x in jax.tree.leaves(model)) < 12 * mdp.probability.size
    assert jo.value(model, uniform(mdp)) == pytest.approx(10, rel=1e-4)


def test_a_users_estimator_is_used_and_checked():
    def add_one(counts, discount):
        total = counts.outcomes + counts.num_states
        return Rows(counts.cells.count / counts.layout.per_cell(total), counts.num_states / total)

    expected = (COUNTS.to_dense() + 1) / (COUNTS.to_dense() + 1).sum(-1, keepdims=True)
    np.testing.assert_allclose(
        jo.estimate(COUNTS, 0.9, estimator=add_one).to_dense(), expected, 1e-6
    )
    with pytest.raises(ValueError, match="row for state 0, action 0 is not a distribution"):
        jo.estimate(COUNTS, 0.9, estimator=lambda counts, discount: Rows(counts.cells.count))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unseen": "zero"}, "unseen is 'zero'; expected one of 'pooled'"),
        ({"reward": np.ones(3)}, r"reward has shape \(3,\)"),
        ({"initial": 3}, "initial is 3"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jo.estimate(COUNTS, 0.9, **options)


@pytest.mark.parametrize("estimator", [sample_mean, projected])
def test_sample_estimate_and_value_compose_with_their_gradient(dtype, estimator):
    mdp = jo.envs.garnet(1, 6, 2, 3)
    target = np.random.default_rng(0).dirichlet(np.ones(2), 6).astype(dtype)

    def one(key, target):
        counts = jo.sample_counts(key, mdp, uniform(mdp), 300)
        model = jo.estimate(counts, discount=0.9, estimator=estimator)
        return jo.value(model, target), model

    batch = jax.vmap(jax.value_and_grad(one, 1, has_aux=True), (0, None))
    with jax.numpy_rank_promotion("raise"):
        (values, models), gradients = jax.jit(batch)(keys(64), target)
    assert_lowers_for_cuda(lambda *args: batch(*args)[1], keys(64), target)
    assert values.dtype == dtype
    truth = dense_values(mdp.to_dense(), mdp.reward, 0.9, target)[0]
    assert jnp.mean(values) == pytest.approx(truth, abs=0.05)
    model = jax.tree.map(lambda x: np.asarray(x)[0], models)
    nudges = 1e-6 * np.eye(12).reshape(12, 6, 2)
    nearby = [
        dense_values(model.to_dense(), model.reward, 0.9, target + x)[0]
        for x in (0 * nudges[0], *nudges)
    ]
    np.testing.assert_allclose(gradients[0].ravel(), (nearby[1:] - nearby[0]) / 1e-6, rtol=1e-3)
