"""The robust solver, against linear programs, enumeration and the plain solvers."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxoff as jo
from jaxoff.data.layout import Layout
from jaxoff.robust.sets import cheapest
from tests.helpers import assert_lowers_for_cuda, dense_values, random_tables

TRANSITION, REWARD, START, POLICY = random_tables(0, states=5, actions=2)
MODEL = jo.MDP.from_dense(TRANSITION, REWARD, 0.8, START)
RADIUS = np.random.default_rng(1).random((5, 2)) * np.array([[0, 0.3, 0.6, 1, 4]]).T


def least_in_ball(row, radius, values):
    """Minimise p . values over |p - row|_1 <= radius; the other variables are |p - row|."""
    eye, zeros, ones = np.eye(len(row)), np.zeros(len(row)), np.ones(len(row))
    limits = np.block([[eye, -eye], [-eye, -eye], [zeros, ones]]), [*row, *-row, radius]
    return linprog([*values, *zeros], *limits, [[*ones, *zeros]], [1]).fun


def least_in_box(lower, upper, values):
    bounds = np.stack([lower, upper], axis=1)
    return linprog(values, A_eq=[np.ones(len(values))], b_eq=[1], bounds=bounds).fun


def hub_model():
    """One pair leads everywhere, so that it spills over several rows."""
    transition, reward, start, _ = random_tables(2, states=12, actions=2, density=0.1)
    transition[0, 0] = start
    mdp = jo.MDP.from_dense(transition, reward, 0.8, start)
    assert mdp.layout.spill.size
    return mdp


@pytest.mark.parametrize(("mdp", "side"), [(MODEL, "lower"), (hub_model(), "upper")])
def test_l1_values_are_a_fixed_point_of_the_linear_program(x64, mdp, side):
    sign, random = 1 if side == "lower" else -1, np.random.default_rng(1)
    radius = RADIUS if mdp is MODEL else random.random(mdp.available.shape)
    policy = random.dirichlet([1, 1], mdp.num_states)
    bound = jo.robust.evaluate(jo.robust.l1_ball(mdp, radius), policy, side=side)
    values, rows = np.asarray(bound.values), mdp.to_dense()
    least = [least_in_ball(rows[at], radius[at], sign * values) for at in np.ndindex(radius.shape)]
    q = mdp.reward + 0.8 * sign * np.reshape(least, radius.shape)
    np.testing.assert_allclose((policy * q).sum(1), values, atol=1e-8)
    assert bound.converged
    assert bound.value == pytest.approx(mdp.initial @ values)


@pytest.mark.parametrize(("mdp", "side"), [(MODEL, "upper"), (hub_model(), "lower")])
def test_interval_control_is_a_fixed_point_of_the_linear_program(x64, mdp, side):
    sign, rows = 1 if side == "lower" else -1, mdp.to_dense()
    models = jo.robust.interval_set(mdp, mdp.probability - 0.1, 1.5 * mdp.probability)
    bound = jo.robust.solve(models, side=side)
    values, shape = np.asarray(bound.values), mdp.available.shape
    least = [
        least_in_box(np.maximum(rows[at] - 0.1, 0), 1.5 * rows[at], sign * values)
        for at in np.ndindex(shape)
    ]
    q = mdp.reward + 0.8 * sign * np.reshape(least, shape)
    np.testing.assert_allclose(q.max(1), values, atol=1e-8)
    np.testing.assert_array_equal(q.argmax(1), bound.policy)


@pytest.mark.parametrize("width", [6, 40])
def test_the_knapsack_matches_sorting_with_ties_and_any_warm_start(x64, width):
    random, shape = np.random.default_rng(width), (500, width)
    layout = Layout(
        np.zeros(shape, int), np.zeros(shape, bool), np.zeros(0, int), np.ones((500, 1))
    )
    cost = random.integers(-4, 5, shape) * 10.0 ** random.integers(-3, 3, shape)
    capacity = random.integers(0, 3, shape) / 4
    mass = capacity.sum(1, keepdims=True) * random.integers(0, 5, (500, 1)) / 4
    warm = None if width == 6 else random.random(shape) < 0.05
    found, _ = jax.jit(cheapest)(layout, cost, capacity, mass, warm)
    cost, capacity = (np.take_along_axis(x, cost.argsort(1), 1) for x in (cost, capacity))
    used = np.diff(np.minimum(capacity.cumsum(1), mass), prepend=0)
    np.testing.assert_allclose(found[:, 0], (used * cost).sum(1), atol=1e-10)


def test_stopping_early_only_widens_and_the_error_bound_covers_it(x64):
    ball = jo.robust.l1_ball(MODEL, RADIUS)
    exact, before = jo.robust.evaluate(ball, POLICY).values, -np.inf
    for limit in (1, 2, 3, 5, 8):
        bound = jo.robust.evaluate(ball, POLICY, max_iterations=limit)
        assert not bound.converged
        assert np.all((before <= bound.values) & (bound.values <= exact))
        assert np.all(exact - bound.values <= bound.error_bound)
        before = bound.values


def test_no_radius_brackets_the_value_rounding_included(dtype):
    truth = dense_values(TRANSITION, REWARD, 0.8, POLICY)
    bound = jo.robust.evaluate(jo.robust.l1_ball(MODEL, 0), POLICY)
    gap = truth - np.asarray(bound.values, np.float64)
    assert bound.values.dtype == dtype
    assert bound.converged
    assert np.all((gap >= 0) & (gap <= bound.error_bound))
    assert bound.error_bound < 2e4 * np.finfo(dtype).eps


def test_robust_control_is_the_best_of_all_policies_under_jit_and_vmap(x64):
    ball = jo.robust.l1_ball(MODEL, RADIUS)
    policies = np.array(list(itertools.product(range(2), repeat=5)))
    values = jax.jit(jax.vmap(lambda p: jo.robust.evaluate(ball, p).value))(policies)
    best = jo.robust.solve(ball)
    assert best.value == pytest.approx(float(values.max()), abs=1e-10)
    np.testing.assert_array_equal(best.policy, policies[values.argmax()])


def test_horizon_at_discount_one_has_the_closed_form():
    ball = jo.robust.l1_ball(jo.envs.figure_one(0.5), 0.5)
    bound = jo.robust.solve(ball, side="upper", horizon=3)
    assert bound.value == pytest.approx(1 + 0.75 + 0.75**2, rel=1e-4)
    assert bound.policy.shape == (3, 2)


def test_discount_one_needs_a_range_only_where_values_are_unbounded():
    ball = jo.robust.l1_ball(jo.envs.figure_one(0.5), 0.5)
    assert jo.robust.evaluate(ball, [0, 0]).value == pytest.approx(1 / 0.75, rel=1e-4)
    with pytest.raises(ValueError, match="no known upper limit"):
        jo.robust.evaluate(ball, [0, 0], side="upper")


def test_pessimistic_control_at_discount_one_does_not_choose_a_tying_loop():
    mdp = jo.MDP.from_edges([0, 0], [0, 1], [0, 0], [1, 1], [0, 1], 1, terminated=[False, True])
    bound = jo.robust.solve(jo.robust.interval_set(mdp, 0, 1, value_range=(0, 1)))
    assert bound.policy.tolist() == [1]
    assert bound.value == pytest.approx(1, rel=1e-4)


def test_a_row_that_may_be_anything_can_end_only_if_allowed(x64):
    mdp = dataclasses.replace(MODEL, pair_reward=np.ones((5, 2)))
    for may_end, expected in [(False, 5), (True, 1)]:
        bound = jo.robust.evaluate(jo.robust.l1_ball(mdp, 2, may_end=may_end), POLICY)
        assert bound.value == pytest.approx(expected)


def test_gradient_matches_finite_differences(x64):
    def worst(radius, policy):
        return jo.robust.evaluate(jo.robust.l1_ball(MODEL, radius), policy).value

    radius, random = np.clip(RADIUS, 0.05, 1.5), np.random.default_rng(3)
    steps = 1e-5 * random.normal(size=(5, 2)), 1e-5 * random.normal(size=(5, 1)) * [1, -1]
    gradients = jax.jit(jax.grad(worst, (0, 1)))(radius, POLICY)
    change = worst(radius + steps[0], POLICY + steps[1]) - worst(
        radius - steps[0], POLICY - steps[1]
    )
    assert sum(map(jnp.vdot, gradients, steps)) == pytest.approx(float(change) / 2, rel=1e-5)


def test_the_slope_at_radius_zero_over_a_horizon_is_one_sided(x64):
    def best(radius):
        ball = jo.robust.l1_ball(hub_model(), radius)
        return jo.robust.solve(ball, side="upper", horizon=4).value

    value_and_slope = jax.jit(jax.value_and_grad(best))
    (here, slope), (there, _) = value_and_slope(0.0), value_and_slope(1e-7)
    assert slope == pytest.approx(float(there - here) / 1e-7, rel=1e-5)


def test_traced_bad_input_is_flagged_and_it_lowers_for_cuda():
    def worst(radius):
        return jo.robust.solve(jo.robust.l1_ball(hub_model(), radius))

    bound = jax.jit(jax.vmap(worst))(jnp.array([0.1, -0.1]))
    assert np.isnan(bound.value).tolist() == [False, True]
    assert bound.converged.tolist() == [True, False]
    assert_lowers_for_cuda(lambda radius: worst(radius).value, 0.1)


BALL, BOX = (functools.partial(f, MODEL) for f in (jo.robust.l1_ball, jo.robust.interval_set))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BALL(-1), "radius is -1"),
        (lambda: BALL(np.nan), "radius is nan"),
        (lambda: BALL(np.ones(5)), "radius has shape"),
        (lambda: BALL(1, value_range=(1, 0)), "in that order"),
        (lambda: BOX(0.5, 0.4), "leave no probability"),
        (lambda: BOX(0.9, 1), "lower bounds of state ., action"),
        (lambda: BOX(0, 0.1), "upper bounds of state 0, action 0"),
        (lambda: jo.robust.solve(BALL(1), side="worst"), "side is 'worst'"),
        (lambda: jo.robust.solve(BALL(1), tolerance=0), "tolerance is 0"),
        (lambda: jo.robust.solve(MODEL), "expected a set of models"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
