"""The models whose rows lie within a Kullback-Leibler divergence of a given model's."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Memory, flagged, read_radius, read_value_range, written_out
from jaxoff.robust.support import Columns, OnSupport
from jaxoff.runtime import Array, ArrayLike, anywhere, divide, promoting, pytree
from jaxoff.solvers.backup import stored

_MAX_TURNS, _MAX_STEP = 64, 4  # A step of the search multiplies the tilt by at most exp(4).


@pytree
class KLBall(OnSupport):
    """The models within a divergence of a given one. Build it with `kl_ball`.

    For any tilt b > 0, -(log E[exp(-b x cost)] + radius) / b is at most the least mean cost, and
    the best tilt attains it (Iyengar, 2005). So a poor tilt widens a bound and never breaks it.
    """

    radius: Float[Array, "S A"]

    def backup(
        self, values: Float[Array, " S"], memory: Memory, sign: int
    ) -> tuple[Float[Array, "S A"], Memory]:
        cost, law = self.cost_columns(values, sign), self.mdp.probability.T
        least, memory = _least_mean(Columns(self.mdp.layout), cost, law, self.radius, memory)
        return self.mdp.pair_reward + sign * least, memory

    def first_memory(self, sign: int) -> Memory:
        return jnp.zeros_like(self.radius)

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        return 2 * super().rounding(size)  # The search for the tilt stops at rounding level too.


def _rescaled(cells: Columns, cost: Array, law: Array) -> tuple[Array, Array, Array]:
    """Return each pair's costs as a share of their span, the least of them, and that span."""
    low = cells.per_pair(jnp.where(law > 0, cost, jnp.inf), "min")
    high = cells.per_pair(jnp.where(law > 0, cost, -jnp.inf), "max")
    low, span = jnp.where(low <= high, low, 0), jnp.where(low < high, high - low, 1)
    above = cost - cells.per_cell(low)
    # XLA may compute `cost` twice and round it differently, so equality needs some slack.
    dearer = (law > 0) & (above > 2 * jnp.finfo(cost.dtype).eps * jnp.abs(cost))
    return jnp.where(dearer, above * cells.per_cell(1 / span), 0), low, span


@jax.custom_jvp
def _least_mean(
    cells: Columns, cost: Array, law: Array, radius: Array, guess: Array
) -> tuple[Float[Array, "S A"], Float[Array, "S A"]]:
    """Return the least mean cost, and its tilt for costs that span 1.

    The tilt is 0 if the row cannot move, and infinite if all its mass reaches the cheapest cells.
    """
    share, low, span = _rescaled(cells, cost, law)
    reached = radius >= -jnp.log(cells.per_pair(jnp.where(share > 0, 0, law)))
    fixed = (radius == 0) | (cells.per_pair(share) == 0)
    end = _search(cells, share, law, radius, guess, reached | fixed)
    least = jnp.where(fixed, cells.per_pair(law * share), jnp.where(reached, 0, end.value))
    return low + span * least, jnp.where(fixed, 0, jnp.where(reached, jnp.inf, end.tilt))


@_least_mean.defjvp
@promoting
def _least_mean_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Differentiate the dual at a fixed tilt, which the envelope theorem allows."""
    cells, cost, law, _, _ = primals = jax.lax.stop_gradient(primals)
    (least, tilt), (share, _, span) = _least_mean(*primals), _rescaled(cells, cost, law)
    exponent = jnp.where(share > 0, -cells.per_cell(tilt) * share, 0)
    factor = jnp.where(law > 0, jnp.exp(exponent), 0)
    ratio = divide(factor, cells.per_cell(cells.per_pair(law * factor)))
    price = jnp.where(tilt > 0, divide(span, tilt), 0)
    by_law = cells.per_cell(price) * (1 - ratio)
    by_law = jnp.where(cells.per_cell(tilt) > 0, by_law, cost) * (law > 0)
    moved = cells.per_pair(law * ratio * tangents[1] + by_law * tangents[2])
    return (least, tilt), (moved - price * tangents[3], jnp.zeros_like(tilt))


def _tilted(cells: Columns, cost: Array, law: Array, tilt: Array) -> tuple[Array, Array, Array]:
    """Return log E[exp(-tilt x cost)], and the cost's mean and variance under the tilted law."""

    def terms(tilt: Array) -> Array:
        x = -cells.per_cell(tilt) * cost
        # A small radius needs exp(x) - 1 to full precision, and `expm1` is not vectorised.
        series = functools.reduce(lambda total, k: 1 + total * x * (1 / k), range(14, 1, -1), 1)
        return jnp.stack([jnp.exp(x), jnp.where(x > -0.5, x * series, jnp.exp(x) - 1)])

    factor, less_one = stored(terms, tilt)
    total, change, first, second = (
        cells.per_pair(law * x) for x in (factor, less_one, factor * cost, factor * cost**2)
    )
    # XLA's `log1p` loses two digits near -0.4.
    log = jnp.where(change > -0.25, jnp.log1p(change), jnp.log(total))
    return log, first / total, second / total - (first / total) ** 2


class _Search(NamedTuple):
    value: Array
    tilt: Array
    low: Array
    high: Array
    done: Array
    count: Array


def _search(
    cells: Columns, cost: Array, law: Array, radius: Array, guess: Array, idle: Array
) -> _Search:
    """Solve divergence(tilt) = radius by Newton's method on their logarithms, within a bracket."""
    eps, radius = jnp.finfo(cost.dtype).eps, jnp.where(idle, 1, radius)

    def turn(old: _Search) -> _Search:
        log, mean, variance = _tilted(cells, cost, law, old.tilt)
        divergence, slope = -old.tilt * mean - log, old.tilt**2 * variance
        miss = radius - divergence
        # The dual is concave in 1 / tilt, with derivative -miss. This estimates what is left of it.
        done = old.done | (miss**2 <= eps * old.tilt * jnp.maximum(slope, miss))
        low, high = jnp.where(miss > 0, old.tilt, old.low), jnp.where(miss > 0, old.high, old.tilt)
        step = jnp.clip(jnp.log(radius / divergence) * divergence / slope, -_MAX_STEP, _MAX_STEP)
        tilt = old.tilt * jnp.exp(step)
        tilt = jnp.where((tilt > low) & (tilt < high), tilt, jnp.sqrt(low) * jnp.sqrt(high))
        done |= high <= low * (1 + 4 * eps)
        value, tilt = -(log + radius) / old.tilt, jnp.where(done, old.tilt, tilt)
        return _Search(value, tilt, low, high, done, old.count + 1)

    # Hoeffding's lemma bounds the divergence by tilt^2 / 8. Beyond `high`, less than eps is left.
    low = jnp.sqrt(8 * radius)
    high = jnp.maximum(radius / eps, low)
    guess = jnp.clip(jnp.where(guess < jnp.inf, guess, 0), low, high)
    start = _Search(0 * low, guess, low / 2, 2 * high, idle, jnp.int32(0))
    return jax.lax.while_loop(lambda s: anywhere(~s.done) & (s.count < _MAX_TURNS), turn, start)


@promoting
def kl_ball(mdp: MDP, radius: ArrayLike, *, value_range: ArrayLike = None) -> KLBall:
    """Return the models whose row p for each pair has KL(p || this model's row) <= `radius`.

    A transition that is impossible in `mdp` stays so, and each keeps its own reward.

    Args:
        mdp: The centre. Pooled and background mass is written out, up to 2^25 cells.
        radius: In nats: one number, or [S, A].
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> coin = jo.MDP.from_edges([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], discount=0)
    >>> print(f"{jo.robust.evaluate(jo.robust.kl_ball(coin, 0.02), [0]).value:.2f}")
    0.40
    """
    check_model(mdp)
    # No row is further than -log(the least probability), which is below this in any float width.
    radius, radius_valid = read_radius(radius, mdp, 1000)
    value_range, valid = read_value_range(value_range)
    return KLBall(flagged(written_out(mdp), valid & radius_valid), value_range, radius)
