import chex
import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.solvers.horizon import range_of_returns
from tests.helpers import REF_TARGET

INF = np.inf


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["concrete", "traced"])
@pytest.mark.parametrize(
    ("rewards", "discount", "horizon", "expected"),
    [
        ((-1, 2), 0.5, None, (-2, 4)),
        ((-1, 2), 0.5, 2, (-1.5, 3)),
        ((1, 2), 1, 3, (1, 6)),
        ((-2, -1), 1, None, (-INF, -1)),
        ((0, INF), 1, None, (0, INF)),
        ((-INF, 2), 0, 5, (-INF, 2)),
    ],
)
def test_the_range_of_returns_by_hand(transform, dtype, rewards, discount, horizon, expected):
    def both(*x):
        return [range_of_returns(*x, horizon, round_outwards=flag) for flag in (False, True)]

    plain, outer = transform(both)(np.array(rewards, dtype), np.array(discount, dtype))
    assert plain.dtype == outer.dtype == dtype
    np.testing.assert_allclose([plain, outer], [expected] * 2, rtol=16 * np.finfo(dtype).eps)
    assert outer[0] <= expected[0]
    assert outer[1] >= expected[1]


def test_a_sweep_of_the_discount_is_traced_once():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def steps(discount):
        return jo.occupancy(jo.envs.chain(discount=discount), REF_TARGET, horizon=3).sum()

    chex.assert_trees_all_close([steps(x) for x in (0.0, 0.5, 1.0)], [1.0, 1.75, 3.0], rtol=1e-5)


def test_a_robust_bound_at_the_largest_return_keeps_its_derivative(x64):
    def upper(discount):
        ball = jo.robust.l1_ball(jo.MDP.from_dense([[[1.0]]], [[1.0]], discount), 0.1)
        return jo.robust.evaluate(ball, [0], side="upper", horizon=3).value

    assert jax.grad(upper)(0.5) == pytest.approx(2)
