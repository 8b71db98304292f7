"""Sets that keep to a support, against linear programs and a one-dimensional root."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.optimize import brentq, linprog
from scipy.special import rel_entr, softmax

import jaxoff as jo
from tests.helpers import assert_lowers_for_cuda, random_tables, thin_estimate, uniform

RANDOM = np.random.default_rng(0)
TRANSITION, _, START, POLICY = random_tables(2, states=10, actions=2, density=0.15)
TRANSITION[0, 0] = START  # This pair spills over several rows.
REWARD, WEIGHTS = RANDOM.normal(size=TRANSITION.shape), np.exp(RANDOM.normal(size=TRANSITION.shape))
ENDS = np.arange(10) == 9
MODEL = jo.MDP.from_dense(TRANSITION, REWARD, 0.8, START, ENDS)
RADIUS = RANDOM.choice([0, 1e-7, 0.01, 0.2, 0.7, 3, np.inf], size=(10, 2))
RADIUS[0, 0] = 0.4


def least_in_kl(row, cost, radius):
    row, cost = row[row > 0], cost[row > 0]
    if radius == 0 or radius >= -np.log(row[cost.argmin()]):
        return cost.min() if radius else row @ cost

    def tilted(log_tilt):
        return softmax(np.log(row) - np.exp(log_tilt) * cost)

    return tilted(brentq(lambda x: rel_entr(tilted(x), row).sum() - radius, -30, 30)) @ cost


def least_in_l1(row, cost, radius, weights, support):
    """The variables are what each outcome gains and loses."""
    bounds = [(0, 1.0 * x) for x in support] + [(0, x) for x in row]
    ones, spent = np.ones(len(row)), ([[*weights, *weights]], [min(radius, 1e3)])
    return row @ cost + linprog([*cost, *-cost], *spent, [[*ones, *-ones]], [0], bounds).fun


def assert_fixed_point(models, least, side, dtype):
    sign, bound = 1 if side == "lower" else -1, jo.robust.evaluate(models, POLICY, side=side)
    values = np.asarray(bound.values, float)
    cost, q = sign * (REWARD + 0.8 * values), np.zeros((10, 2))
    for at in np.ndindex(9, 2):
        q[at] = sign * least(at, cost[at])
    gap = sign * ((POLICY * q).sum(1) - values)
    assert bound.converged
    assert gap.min() > -1e-9
    assert gap.max() <= bound.error_bound + 1e-9 < (1e-8 if dtype is np.float64 else 0.05)


SIDES = ["lower", pytest.param("upper", marks=pytest.mark.slow)]


@pytest.mark.parametrize("side", SIDES)
def test_kl_values_are_a_fixed_point(dtype, side):
    assert MODEL.layout.spill.size
    ball = jo.robust.kl_ball(MODEL, RADIUS)
    assert_fixed_point(ball, lambda at, c: least_in_kl(TRANSITION[at], c, RADIUS[at]), side, dtype)


@pytest.mark.parametrize("side", SIDES)
def test_weighted_l1_values_are_a_fixed_point(dtype, side):
    wider = (TRANSITION > 0) | (np.random.default_rng(1).random(TRANSITION.shape) < 0.3)
    support = jo.MDP.from_dense(wider / wider.sum(2, keepdims=True), REWARD, 0.8, 0, ENDS)

    def least(at, cost):
        return least_in_l1(TRANSITION[at], cost, RADIUS[at], WEIGHTS[at], wider[at])

    ball = jo.robust.weighted_l1_ball(MODEL, RADIUS, WEIGHTS, support=support)
    assert_fixed_point(ball, least, side, dtype)


@pytest.mark.slow
def test_full_support_and_unit_weights_give_the_l1_ball(x64):
    mdp = jax.tree.map(np.asarray, thin_estimate())
    ball = jo.robust.weighted_l1_ball(mdp, 0.3, support=np.ones((4, 2, 4), bool))
    expected = jo.robust.solve(jo.robust.l1_ball(mdp, 0.3))
    np.testing.assert_allclose(jo.robust.solve(ball).values, expected.values, atol=1e-9)
    centre = jo.robust.evaluate(jo.robust.kl_ball(mdp, 0), uniform(mdp)).value
    assert centre == pytest.approx(float(jo.value(mdp, uniform(mdp))))


def test_refusals():
    with pytest.raises(
        ValueError, match="state 0, action 0 has an outcome that is not in the supp"
    ):
        jo.robust.weighted_l1_ball(MODEL, 0.1, support=np.eye(10)[:, None].repeat(2, 1))
    with pytest.raises(ValueError, match="weights of state 0, action 0 must be positive"):
        jo.robust.weighted_l1_ball(MODEL, 0.1, 0)
    with pytest.raises(ValueError, match="radius is -1"):
        jo.robust.kl_ball(MODEL, -1)


@pytest.mark.slow
@pytest.mark.parametrize("make", [jo.robust.kl_ball, jo.robust.weighted_l1_ball])
def test_derivatives_and_batches(x64, make):
    @jax.jit
    def worst(radius, reward):
        return jo.robust.evaluate(make(MODEL.replace(reward=reward), radius), POLICY).value

    check_grads(worst, (0.21, REWARD), order=1, modes=["rev"], eps=1e-6, rtol=1e-4)
    found = jax.vmap(worst, (0, None))(np.array([0.21, -1]), REWARD)
    np.testing.assert_allclose(found, [worst(0.21, REWARD), np.nan])
    assert_lowers_for_cuda(worst, 0.21, REWARD)
