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
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Memory, flagged, read_radius, read_value_range, written_out
from jaxoff.robust.support import Columns, OnSupport, widened
from jaxoff.runtime import Array, ArrayLike, anywhere, cast, divide, namespace, promoting, pytree
from jaxoff.solvers.backup import stored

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
        cost, law = self.cost_columns(values, sign), self.mdp.probability.T
        rows = _Rows(cost, law, self.weight.T, self.radius)
        least, memory = _least_mean(Columns(self.mdp.layout), rows, memory)
        return self.mdp.pair_reward + sign * least, memory

    def first_memory(self, sign: int) -> Memory:
        return (_centre(self.mdp.probability.T, self.radius),) * 2

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        return 2 * super().rounding(size)  # The search for the price stops at rounding level too.


class _Rows(NamedTuple):
    cost: Float[Array, "K R"]
    law: Float[Array, "K R"]
    weight: Float[Array, "K R"]
    radius: Float[Array, "S A"]


class _Response(NamedTuple):
    """The best row at a price, and its distance less the radius. It is the centre at infinity."""

    law: Float[Array, "K R"]
    price: Float[Array, "S A"]
    excess: Float[Array, "S A"]


def _centre(law: Float[Array, "K R"], radius: Float[Array, "S A"]) -> _Response:
    return _Response(law, jnp.full_like(radius, jnp.inf), -radius)


def _respond(cells: Columns, rows: _Rows, price: Float[Array, "S A"]) -> _Response:
    cost, law, weight, radius = rows

    def offers(price: Array) -> Array:
        return jnp.where(weight > 0, cost + cells.per_cell(price) * weight, jnp.inf)

    def roles(best: Array) -> Array:
        """Mark the cells that receive with 1, and those that send with -1."""
        best, charge = cells.per_cell(best), cells.per_cell(price) * weight
        # XLA may compute an offer twice and round it differently, so equality needs some slack.
        slack = 2 * jnp.finfo(cost.dtype).eps * (abs(cost) + charge)
        receives = (weight > 0) & (cost + charge - best <= slack)
        return jnp.where(receives, 1, -1 * (cost - charge > best)).astype(jnp.int8)

    role = stored(roles, stored(lambda x: cells.per_pair(offers(x), "min"), price))
    sent, receives = jnp.where(role < 0, law, 0), (role > 0).astype(law.dtype)
    share = stored(lambda _: divide(cells.per_pair(sent), cells.per_pair(receives)), price)
    got = receives * cells.per_cell(share)
    return _Response(law - sent + got, price, cells.per_pair((sent + got) * weight) - radius)


def _search(cells: Columns, rows: _Rows, start: Memory) -> tuple[Float[Array, "S A"], Memory]:
    """Maximise over the price by cutting planes, from a row that is too far and one that is not.

    Each row bounds the function by a line, whatever the costs, so the next search can start from
    the two that this one ends with.
    """
    size = cells.per_pair(jnp.where(rows.weight > 0, abs(rows.cost), 0), "max")
    slack = 4 * jnp.finfo(size.dtype).eps * size

    def turn(carry: tuple) -> tuple:
        value, (far, near), means, going, count = carry
        price = jnp.maximum(divide(means[1] - means[0], far.excess - near.excess), 0)
        new = _respond(cells, rows, jnp.where(far.excess > 0, price, 0))
        mean = cells.per_pair(new.law * rows.cost)
        found = mean + new.price * new.excess
        value = jnp.where(going, jnp.maximum(value, found), value)
        going &= means[1] + new.price * near.excess - found > slack
        sides = stored(lambda _: jnp.stack([new.excess > 0, new.excess <= 0]) & going[None], price)
        pair = tuple(_either(cells, x, new, old) for x, old in zip(sides, (far, near), strict=True))
        return value, pair, jnp.where(sides, mean[None], means), sides.any(axis=0), count + 1

    means = jnp.stack([cells.per_pair(x.law * rows.cost) for x in start])
    first = size - jnp.inf, start, means, jnp.ones(size.shape, bool), jnp.int32(0)
    return jax.lax.while_loop(lambda c: anywhere(c[3]) & (c[4] < _MAX_TURNS), turn, first)[:2]


def _either(cells: Columns, pairs: Bool[Array, "S A"], x: _Response, y: _Response) -> _Response:
    return _Response(*map(jnp.where, (cells.per_cell(pairs), pairs, pairs), x, y))


_least_mean = jax.custom_jvp(_search)


@_least_mean.defjvp
@promoting
def _least_mean_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Differentiate the mixture of the last two rows that uses the whole radius."""
    cells, rows, _ = primals
    fixed = jax.lax.stop_gradient(rows)
    least, ends = _search(cells, fixed, (_centre(fixed.law, fixed.radius),) * 2)

    def mixed(rows: _Rows) -> Array:
        def again(price: Array) -> _Response:
            moved = _respond(cells, rows, jnp.where(price < jnp.inf, price, 0))
            return _either(cells, price < jnp.inf, moved, _centre(rows.law, rows.radius))

        far, near = (again(x.price) for x in ends)
        means = [cells.per_pair(x.law * rows.cost) for x in (far, near)]
        share = jnp.where(far.excess > 0, divide(-near.excess, far.excess - near.excess), 0)
        return means[1] + share * (means[0] - means[1])

    slope = jax.jvp(mixed, (rows,), tangents[1:2])[1]
    return (least, ends), (slope, jax.tree.map(jnp.zeros_like, ends))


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
    unchanged = support is None and mdp.pooled is None and mdp.background is None
    used = centre.probability > 0
    if support is not None:
        centre, used, covers = widened(centre, support)
        valid &= covers
    layout, shapes = centre.layout, [(), (*mdp.available.shape, mdp.num_states)]
    weights = checks.numeric("weights", weights, *shapes, *[used.shape] * unchanged)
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
