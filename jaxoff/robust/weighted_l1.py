"""The models whose rows lie within a weighted L1 distance of a given model's, on a support.

At a price t >= 0 for each unit of distance, a cell keeps its mass or sends all of it to the cell
with the least cost + t x weight. That gives a concave, piecewise linear function of t, whose
maximum is the least mean cost. So a poor price widens a bound and never breaks it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Memory, flagged, read_radius, read_value_range, written_out
from jaxoff.robust.support import OnSupport, widened
from jaxoff.runtime import Array, ArrayLike, anywhere, cast, divide, namespace, promoting, pytree

_MAX_TURNS = 128


@pytree
class WeightedL1Ball(OnSupport):
    """The models within a weighted distance of a given one. Build it with `weighted_l1_ball`.

    Attributes:
        radius: How far each row may move.
        weight: The weight of each cell, and 0 outside the support.
    """

    radius: Float[Array, "S A"]
    weight: Float[Array, "R K"]

    @property
    def support(self) -> Bool[Array, "R K"]:
        return self.weight > 0

    def backup(
        self, values: Float[Array, " S"], memory: Memory, sign: int
    ) -> tuple[Float[Array, "S A"], Memory]:
        rows = _Rows(self.cost(values, sign), self.mdp.probability, self.weight, self.radius)
        return self.mdp.pair_reward + sign * _least_mean(self.mdp.layout, rows), None

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        return 2 * super().rounding(size)  # The search for the price stops at rounding level too.


class _Rows(NamedTuple):
    cost: Float[Array, "R K"]
    law: Float[Array, "R K"]
    weight: Float[Array, "R K"]
    radius: Float[Array, "S A"]


class _Line(NamedTuple):
    """The best row at some price: its mean cost, and its distance less the radius."""

    price: Array
    mean: Array
    excess: Array


def _line(layout: Layout, rows: _Rows, price: Float[Array, "S A"]) -> _Line:
    cost, law, weight, radius = rows
    charge = layout.per_cell(price) * weight
    offer = jax.lax.stop_gradient(jnp.where(weight > 0, cost + charge, jnp.inf))
    best = layout.per_cell(layout.per_pair(offer, "min"))
    # XLA may compute `offer` twice and round it differently, so equality needs some slack.
    receives = (weight > 0) & (offer - best <= 2 * jnp.finfo(cost.dtype).eps * (abs(cost) + charge))
    sent = jnp.where((cost - charge > best) & ~receives, law, 0)
    share = divide(layout.per_pair(sent), layout.per_pair(receives.astype(cost.dtype)))
    got = jnp.where(receives, layout.per_cell(share), 0)
    distance = layout.per_pair((sent + got) * weight)
    return _Line(price, layout.per_pair((law - sent + got) * cost), distance - radius)


def _crossing(far: _Line, near: _Line) -> Float[Array, "S A"]:
    """Mix a row that is too far with one that is near enough, so as to use the whole radius."""
    share = jnp.where(far.excess > 0, divide(-near.excess, far.excess - near.excess), 1)
    return near.mean + share * (far.mean - near.mean)


def _search(layout: Layout, rows: _Rows) -> tuple[Float[Array, "S A"], _Line, _Line]:
    """Maximise over the price by cutting planes; also return the last two rows."""
    mean = layout.per_pair(rows.law * rows.cost)
    size = layout.per_pair(jnp.where(rows.weight > 0, abs(rows.cost), 0), "max")
    slack = 4 * jnp.finfo(mean.dtype).eps * size

    def turn(carry: tuple) -> tuple:
        value, far, near, going, count = carry
        price = jnp.maximum(divide(near.mean - far.mean, far.excess - near.excess), 0)
        new = _line(layout, rows, jnp.where(count > 0, price, 0))
        found = new.mean + new.price * new.excess
        going &= (count == 0) | (near.mean + new.price * near.excess - found > slack)
        inside = new.excess <= 0

        def kept(old: _Line, replaced: Array) -> _Line:
            return jax.tree.map(lambda x, y: jnp.where(replaced & going, x, y), new, old)

        far, near = kept(far, ~inside | (count == 0)), kept(near, inside)
        value = jnp.where(carry[3], jnp.maximum(value, found), value)
        return value, far, near, going & (far.excess > 0), count + 1

    centre = _Line(mean + jnp.inf, mean, -rows.radius)
    start = mean - jnp.inf, centre, centre, jnp.ones(mean.shape, bool), jnp.int32(0)
    return jax.lax.while_loop(lambda c: anywhere(c[3]) & (c[4] < _MAX_TURNS), turn, start)[:3]


@jax.custom_jvp
def _least_mean(layout: Layout, rows: _Rows) -> Float[Array, "S A"]:
    return _search(layout, rows)[0]


@_least_mean.defjvp
@promoting
def _least_mean_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    layout, rows = primals
    value, far, near = _search(layout, jax.lax.stop_gradient(rows))
    moved = jnp.isfinite(near.price)

    def mixed(rows: _Rows) -> Array:
        inner = _line(layout, rows, jnp.where(moved, near.price, 0))
        centre = _Line(inner.price, layout.per_pair(rows.law * rows.cost), -rows.radius)
        inner = jax.tree.map(lambda x, y: jnp.where(moved, x, y), inner, centre)
        return _crossing(_line(layout, rows, far.price), inner)

    return value, jax.jvp(mixed, (rows,), tangents[1:])[1]


@promoting
def weighted_l1_ball(
    mdp: MDP,
    radius: ArrayLike,
    weights: ArrayLike = 1,
    *,
    support: ArrayLike | MDP = None,
    value_range: ArrayLike = None,
) -> WeightedL1Ball:
    """Return the models whose rows p have sum(weights x |p - this model's row|) <= `radius`.

    Mass stays on the support, and each outcome keeps its own reward.

    Args:
        mdp: The centre. Pooled and background mass is written out, up to 2^25 cells.
        radius: One number, or [S, A].
        weights: One number, [S, A, S], or an array like `mdp.probability`; positive on the support.
        support: The possible outcomes, if they are more than those of `mdp`. It is a model, whose
            other outcomes bring their rewards, or [S, A, S] booleans, whose pay their pair's mean.
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> ball = jo.robust.weighted_l1_ball(jo.envs.figure_one(0.5), 0.5, value_range=(0, 100))
    >>> print(f"{jo.robust.evaluate(ball, [0, 0], side='upper').value:.2f}")
    4.00
    """
    check_model(mdp)
    value_range, valid = read_value_range(value_range)
    centre = written_out(mdp)
    used = centre.probability > 0
    if support is not None:
        centre, used, covers = widened(centre, support)
        valid &= covers
    layout, shapes = centre.layout, [(), (*mdp.available.shape, mdp.num_states)]
    weights = checks.numeric("weights", weights, *shapes, *[used.shape] * (centre is mdp))
    xp = namespace(centre, weights, radius)
    if weights.ndim == 3:
        weights = xp.asarray(weights).reshape(-1, mdp.num_states)[
            layout.cell_pair, layout.next_state
        ]
    weights = cast(xp.where(used, weights, 0), np.float64)
    proper = layout.per_pair(used & ~((weights > 0) & (weights < np.inf)), "max") == 0
    valid &= checks.require(
        proper, "the weights of state {0}, action {1} must be positive and finite"
    )
    radius, radius_valid = read_radius(radius, mdp, 4 * layout.per_pair(weights, "max"))
    return WeightedL1Ball(flagged(centre, valid & radius_valid), value_range, radius, weights)
