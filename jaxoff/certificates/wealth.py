"""Turns a limit on the log wealth of some bets into bounds on linear functions of the gaps.

A stake t > -1 multiplies a bet's wealth by (1 + t y) / (1 + t q) at a step with the gap y, where q
is the true gap of the step's pair. The log wealth is concave in each state's gap and convex in each
pair's, so chords and tangents make it linear. All that is done here is algebra, which
docs/proofs.md derives under "From wealth to a bound". Arrays have a last axis of Q bets.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.certificates.outcomes import Atoms
from jaxoff.runtime import Array, divide, lookup


class Gains(NamedTuple):
    """Sums that bound the sum of n ln(1 + s x) from below, for x between two ends.

    They are those of n s and n s^2, and at each end that of n (s x - ln(1 + s x)).
    """

    first: Float[Array, "N Q"]
    second: Float[Array, "N Q"]
    below: Float[Array, "N Q"]
    above: Float[Array, "N Q"]


class Losses(NamedTuple):
    """Sums that bound the sum of n ln(1 + s x) from above: those of n s, n s^2 and n s^3."""

    first: Float[Array, "P Q"]
    second: Float[Array, "P Q"]
    third: Float[Array, "P Q"]


class Wealth(NamedTuple):
    """Each bet's log wealth as a function of the unknown gaps, expanded about a guess of them.

    Attributes:
        states: The guess of each state's gap.
        pairs: The guess of each pair's.
        ends: The least and the greatest distance x of each state's gap from its guess.
        level: Each pair's part of the log wealth at the guess.
        gains: What the distance of each state's gap from its guess adds to that.
        losses: What the distance of each pair's gap takes away.
        size: The sum, over the steps, of the steepest slope that ln(1 + t y) has on [0, 1].
        rounding: The relative error that a step's contribution to a bound can have.
    """

    states: Float[Array, "S 1"]
    pairs: Float[Array, "P 1"]
    ends: Float[Array, "2 S 1"]
    level: Float[Array, "P Q"]
    gains: Gains
    losses: Losses
    size: Float[Array, " Q"]
    rounding: Float[Array, ""]


def expand(
    atoms: Atoms, stakes: Float[Array, "B P Q"], guess: Float[Array, " S"], box: Float[Array, "2 S"]
) -> Wealth:
    """Sum over the batches. `box` bounds the states' gaps, and keeps every y in [0, 1]."""
    states = jnp.clip(guess, box[0], box[1])
    ends = (box - states[None])[..., None]
    # A negative stake gains from a low y, so it takes the outcomes that err upwards.
    base = jnp.stack([atoms.base[:, 0], 1 - atoms.carry[None] - atoms.base[:, 1]], axis=1)
    gaps = (base + atoms.onward(states)[None, None]).clip(0, 1)
    totals = (atoms.per_pair(x.sum(axis=(0, 1))) for x in (atoms.count * gaps, atoms.count))
    pairs = divide(*totals).clip(0, 1)[:, None]

    def add(sums: tuple, batch: tuple[Array, Array, Array]) -> tuple[tuple, None]:
        return jax.tree.map(jnp.add, sums, _sums(atoms, pairs, ends, *batch)), None

    batches = stakes, gaps, atoms.count
    shapes = jax.eval_shape(_sums, atoms, pairs, ends, *(x[0] for x in batches))
    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    level, gains, losses, size = jax.lax.scan(add, start, batches)[0]
    level, gains = atoms.per_pair(level), jax.tree.map(atoms.arrivals, gains)
    rounding = _depth(atoms) * jnp.finfo(stakes.dtype).eps
    return Wealth(states[:, None], pairs, ends, level, gains, losses, size.sum(axis=0), rounding)


def _sums(
    atoms: Atoms, pairs: Array, ends: Array, stake: Array, gaps: Array, count: Array
) -> tuple[Float[Array, "E Q"], Gains, Losses, Float[Array, "P Q"]]:
    """Return one batch's share of a `Wealth`, with the level and the gains still by outcome."""
    t, visits = atoms.per_atom(stake), atoms.per_pair(count[0])[:, None]
    y, n = (jnp.where(t < 0, x[1, :, None], x[0, :, None]) for x in (gaps, count))
    slope = stake / (1 + stake * pairs)
    level = n * jnp.log1p(atoms.per_atom(slope) * (y - atoms.per_atom(pairs)))
    gain = jnp.where(n > 0, atoms.carry[:, None] * t / (1 + t * y), 0)
    rises = [gain * lookup(x, atoms.next_state) for x in ends]
    gains = Gains(n * gain, n * gain**2, *(n * (u - jnp.log1p(u)) for u in rises))
    losses = Losses(visits * slope, visits * slope**2, visits * slope**3)
    return level, gains, losses, visits * abs(stake) / jnp.minimum(1 + stake, 1)


def _depth(atoms: Atoms) -> Float[Array, ""]:
    """Count the most roundings that one step's contribution to a bound goes through."""
    seen = (atoms.count > 0).any(axis=(0, 1)).astype(atoms.count.dtype)
    entering = atoms.arrivals(seen * (atoms.carry > 0)).max()
    return len(atoms.count) + atoms.per_pair(seen).max() + entering + atoms.policy.shape[1] + 32


def implied(
    atoms: Atoms,
    wealth: Wealth,
    source: Float[Array, "S Q"],
    limit: Float[Array, " Q"],
    states: Float[Array, "2 S"],
    pairs: Float[Array, "2 P"],
) -> Float[Array, " Q"]:
    """Bound the sum of source x gap over the states from below, if the log wealth is <= `limit`.

    `states` and `pairs` are lower and upper bounds on the gaps. The former must lie within the box
    that `wealth` was expanded in.
    """
    level, slope, bent = _chord(wealth, *(x[:, None] - wealth.states for x in states))
    demand = atoms.demand(source + slope)
    least, curved = _least_loss(wealth.losses, demand, *(x[:, None] - wealth.pairs for x in pairs))
    of_pairs = wealth.level + demand * wealth.pairs + least
    terms = jnp.concatenate([level - slope * wealth.states, of_pairs, -limit[None]])
    size = 4 * wealth.size + (abs(source) + abs(slope) + bent).sum(axis=0) + 8 * curved.sum(axis=0)
    summing = (terms != 0).sum(axis=0) * jnp.finfo(terms.dtype).eps * abs(terms).sum(axis=0)
    bound = terms.sum(axis=0) - wealth.rounding * size - summing
    return jnp.where(jnp.isfinite(bound), bound, -jnp.inf)


def _chord(wealth: Wealth, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Return the level and slope of a line under each state's gains, between two distances.

    The third result is the size of what the curvature added, for the bound on rounding.
    """
    gains = wealth.gains

    def shortfall(x: Array) -> Array:
        way = divide(abs(x), jnp.where(x < 0, -wealth.ends[0], wealth.ends[1])).clip(max=1)
        at_end = jnp.where(x < 0, gains.below, gains.above)
        return (1 - way) * gains.second / 2 * x**2 + way**3 * at_end

    left, right = shortfall(low), shortfall(high)
    tilt = jnp.where(high > low, divide(right - left, high - low), 0)
    return (
        jnp.minimum(tilt * low - left, tilt * high - right),
        gains.first - tilt,
        abs(left) + abs(right),
    )


def _least_loss(losses: Losses, demand: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Bound demand x distance less each pair's losses from below, by a tangent near its minimum.

    The second result is the size of what the curvature added, for the bound on rounding.
    """
    excess, bend = demand - losses.first, 2 / 3 * divide(losses.third, losses.second)
    free = divide(excess, losses.second)
    root = jnp.sqrt(jnp.maximum(1 + 2 * free * bend, 1e-6))
    x = jnp.clip(-2 * free / (root * (1 + root)), low, high)
    curved = losses.second / 2 * x / (1 + bend * x)
    slope = excess + curved * (1 + 1 / (1 + bend * x))
    least = (excess + curved) * x + jnp.minimum(slope * (low - x), slope * (high - x))
    return least, abs(curved)
