"""The models whose rows lie within a Kullback-Leibler divergence of a given model's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, check_model
from jaxoff.robust.sets import Memory, flagged, read_radius, read_value_range, written_out
from jaxoff.robust.support import OnSupport
from jaxoff.runtime import Array, ArrayLike, anywhere, divide, promoting, pytree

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
        layout, law, cost = self.mdp.layout, self.mdp.probability, self.cost(values, sign)
        low = layout.per_pair(jnp.where(law > 0, cost, jnp.inf), "min")
        high = layout.per_pair(jnp.where(law > 0, cost, -jnp.inf), "max")
        # Shifting and scaling the costs changes no derivative.
        low, span = jax.lax.stop_gradient((jnp.where(low <= high, low, 0), high - low))
        span = jnp.where(span > 0, span, 1)
        excess = (cost - layout.per_cell(low)) / layout.per_cell(span)
        # XLA may compute `cost` twice and round it differently, so equality needs some slack.
        tied = excess * layout.per_cell(span) <= 2 * jnp.finfo(cost.dtype).eps * jnp.abs(cost)
        excess = jnp.where(law > 0, excess - jax.lax.stop_gradient(excess * tied), 0)
        least, memory = _least_mean(layout, excess, law, self.radius, memory)
        return self.mdp.pair_reward + sign * (low + span * least), memory

    def first_memory(self, sign: int) -> Memory:
        return jnp.zeros_like(self.radius)

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        return 2 * super().rounding(size)  # The search for the tilt stops at rounding level too.


def _least_mean(
    layout: Layout, cost: Array, law: Array, radius: Array, guess: Array
) -> tuple[Float[Array, "S A"], Float[Array, "S A"]]:
    """Return the least mean of costs from 0 to 1 that attain 0, and the tilt that gives it."""
    fixed = jax.lax.stop_gradient((cost, law, radius))
    cheapest = layout.per_pair(jnp.where(fixed[0] > 0, 0, fixed[1]))
    free = (fixed[2] >= -jnp.log(cheapest)) | (layout.per_pair(fixed[0]) == 0)
    tilt = _best_tilt(layout, *fixed, guess, free | (fixed[2] == 0))
    dual = -(_tilted(layout, cost, law, tilt)[0] + radius) / tilt
    # If the ball holds a row on the cheapest cells alone, their mean is 0 but has a derivative.
    lowest = divide(layout.per_pair(jnp.where(fixed[0] > 0, 0, fixed[1] * cost)), cheapest)
    return jnp.where(radius == 0, layout.per_pair(law * cost), jnp.where(free, lowest, dual)), tilt


def _tilted(layout: Layout, cost: Array, law: Array, tilt: Array) -> tuple[Array, Array, Array]:
    """Return log E[exp(-tilt x cost)], and the cost's mean and variance under the tilted law."""
    exponent = -layout.per_cell(tilt) * cost
    weight = law * jnp.exp(exponent)
    total, change = layout.per_pair(weight), layout.per_pair(law * jnp.expm1(exponent))
    near = change > -0.5
    log = jnp.where(near, jnp.log1p(jnp.where(near, change, 0)), jnp.log(jnp.where(near, 1, total)))
    mean = divide(layout.per_pair(weight * cost), total)
    return log, mean, divide(layout.per_pair(weight * (cost - layout.per_cell(mean)) ** 2), total)


class _Search(NamedTuple):
    tilt: Array
    low: Array
    high: Array
    done: Array
    count: Array


def _best_tilt(
    layout: Layout, cost: Array, law: Array, radius: Array, guess: Array, idle: Array
) -> Float[Array, "S A"]:
    """Solve divergence(tilt) = radius by Newton's method on their logarithms, within a bracket."""
    eps, radius = jnp.finfo(cost.dtype).eps, jnp.where(idle, 1, radius)

    def turn(old: _Search) -> _Search:
        log, mean, variance = _tilted(layout, cost, law, old.tilt)
        divergence, slope = -old.tilt * mean - log, old.tilt**2 * variance
        miss = radius - divergence
        # The dual is concave in 1 / tilt, with derivative -miss. This estimates what is left of it.
        done = old.done | (miss**2 <= eps * old.tilt * jnp.maximum(slope, miss))
        low, high = jnp.where(miss > 0, old.tilt, old.low), jnp.where(miss > 0, old.high, old.tilt)
        step = jnp.clip(jnp.log(radius / divergence) * divergence / slope, -_MAX_STEP, _MAX_STEP)
        tilt = old.tilt * jnp.exp(step)
        tilt = jnp.where((tilt > low) & (tilt < high), tilt, jnp.sqrt(low) * jnp.sqrt(high))
        done |= high <= low * (1 + 4 * eps)
        return _Search(jnp.where(done, old.tilt, tilt), low, high, done, old.count + 1)

    # Hoeffding's lemma bounds the divergence by tilt^2 / 8. Beyond `high`, less than eps is left.
    low = jnp.sqrt(8 * radius)
    high = jnp.maximum(radius / eps, low)
    start = _Search(jnp.clip(guess, low, high), low / 2, 2 * high, idle, jnp.int32(0))
    end = jax.lax.while_loop(lambda s: anywhere(~s.done) & (s.count < _MAX_TURNS), turn, start)
    return end.tilt


@promoting
def kl_ball(mdp: MDP, radius: ArrayLike, *, value_range: ArrayLike = None) -> KLBall:
    """Return the models whose row p for each pair has KL(p || this model's row) <= `radius`.

    A transition that is impossible in `mdp` stays so, and each keeps its own reward.

    Args:
        mdp: The centre. Pooled and background mass is written out, up to 2^25 cells.
        radius: In nats: one number, or [S, A].
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> ball = jo.robust.kl_ball(jo.envs.chain(), 0.05)
    >>> bool(jo.robust.evaluate(ball, [1] * 5).value < jo.value(jo.envs.chain(), [1] * 5))
    True
    """
    check_model(mdp)
    # No row is further than -log(the least probability), which is below this in any float width.
    radius, radius_valid = read_radius(radius, mdp, 1000)
    value_range, valid = read_value_range(value_range)
    return KLBall(flagged(written_out(mdp), valid & radius_valid), value_range, radius)
