"""The joint certificate: one bet on all pairs at once, read as a linear inequality in the values.

This is testing by betting; docs/proofs.md has the derivation, and `Atoms` defines the gap y. A
stake t multiplies a pair's wealth by (1 + t y) / (1 + t q) at each of its steps, where q is the
true mean of y. The product of all pairs' wealths is a martingale, so it stays below 1 / risk except
with probability `risk`. Chords and tangents make that statement linear in the unknown values. Each
pair splits its wealth over two stakes, and their lines are blended so that the unknown values
cancel. The *box* is the pairwise certificate's bounds on those values.

If the target uses a pair x times and the rest of the data shows it n times, its bet should have the
slope rate x x / n. The pilot sample only estimates that slope, so the two stakes bracket it. If the
estimate is off by d, in units of one over the standard deviation of the pair's total, the two
stakes lose about d in log wealth.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, rel_entr
from jaxtyping import Float

from jaxoff.certificates.outcomes import Atoms
from jaxoff.certificates.pairwise_bound import Box
from jaxoff.runtime import Array, divide

# Where in their ranges the values are guessed to lie at the bound. Any guess is valid.
_GUESS = 3 / 8
_RATES = 2.0 ** np.arange(-6, 1.1, 0.25)  # Multiples of the best rate for a normal error.
_MOST_LOSS = 0.8  # The share of its wealth that a pair expects to lose at a step with y = 0.
_ROOM = 2  # The stakes lie at least this many standard errors from the estimate.
# This many terminating steps are added to each pair, so that no flow circulates for ever.
_LEAK = 0.05


class Stakes(NamedTuple):
    """The bets, which must be chosen without seeing the steps that they are placed on.

    Attributes:
        low: Each pair's first stake, at least 0.
        high: Its second, which is no smaller.
        weight: The share of its wealth that it puts on the second, below 1.
        rate: The log wealth that a unit of error in the start's value is meant to earn.
    """

    low: Float[Array, "S A"]
    high: Float[Array, "S A"]
    weight: Float[Array, "S A"]
    rate: Float[Array, ""]


class Line(NamedTuple):
    """A lower bound on each pair's log wealth: level + (the sum of flow x y) - supply x q."""

    level: Float[Array, "S A"]
    flow: Float[Array, " E"]
    supply: Float[Array, "S A"]


def ranges(atoms: Atoms, lower: Box, upper: Box) -> tuple[Float[Array, " E"], Float[Array, " E"]]:
    """Return the least and the greatest that each outcome's y can be."""
    least = atoms.gaps(lower.states)
    return least, jnp.maximum(jnp.minimum(atoms.gaps(upper.states), 1), least)


def line(atoms: Atoms, stake: Float[Array, "S A"], least: Array, most: Array) -> Line:
    """Bound a stake's log wealth from below by a line.

    It uses a chord under each ln(1 + stake x y), and a tangent over ln(1 + stake x q).
    """
    t, visits = atoms.per_atom(stake), atoms.visits
    rise = t * (most - least) / (1 + t * least)
    slope = t / (1 + t * least) * jnp.where(rise > 0, divide(jnp.log1p(rise), rise), 1)
    level = jnp.minimum(*(jnp.log1p(t * y) - slope * y for y in (least, most)))
    flow = atoms.count * slope
    touch = divide(atoms.per_pair(flow * (least + _GUESS * (most - least))), atoms.per_pair(flow))
    supply = visits * stake / (1 + stake * touch)
    level = atoms.per_pair(atoms.count * level) - visits * jnp.log1p(stake * touch)
    return Line(level + supply * touch, flow, supply)


def settle(
    atoms: Atoms, route: Callable[[Array], Array], tolerance: Array, max_iterations: Array
) -> Float[Array, "S A"]:
    """Iterate to the flow into each pair, where `route` sends a pair's flow on to its outcomes."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mass, _, count = carry
        new = atoms.initial + atoms.arrivals(route(atoms.policy * mass[:, None]))
        return new, abs(new - mass).sum(), count + 1

    def unsettled(carry: tuple[Array, Array, Array]) -> Array:
        mass, change, count = carry
        noise = 2 * jnp.finfo(mass.dtype).eps * mass.sum()
        return (change > tolerance + noise) & (count < max_iterations)

    start = atoms.initial, jnp.full_like(atoms.floor, jnp.inf), 0
    return atoms.policy * jax.lax.while_loop(unsettled, advance, start)[0][:, None]


def joint_gap(
    atoms: Atoms, stakes: Stakes, lower: Box, upper: Box, risk: Array, max_iterations: Array
) -> Float[Array, ""]:
    """Bound the start's gap from below. It fails with probability `risk`, or if the box fails."""
    least, most = ranges(atoms, lower, upper)
    low, high = (line(atoms, stake, least, most) for stake in (stakes.low, stakes.high))
    extra = Line(*(y - x for x, y in zip(low, high, strict=True)))
    # Beyond this blend, the box gives a pair a tighter bound than its bet does.
    gain = atoms.per_pair(extra.flow * (least + _GUESS * (most - least)))
    gain += extra.level - extra.supply * lower.pairs
    limit = jax.nn.sigmoid(logit(stakes.weight) + gain)

    def blend(demand: Float[Array, "S A"]) -> Float[Array, "S A"]:
        wanted = divide(stakes.rate * demand - low.supply, extra.supply)
        return jnp.where(extra.supply > 0, jnp.clip(wanted, 0, limit), limit)

    def route(demand: Float[Array, "S A"]) -> Float[Array, " E"]:
        return (low.flow + atoms.per_atom(blend(demand)) * extra.flow) / stakes.rate

    share = blend(settle(atoms, route, 0.01 / stakes.rate, max_iterations))
    blended = Line(
        low.level + share * extra.level,
        low.flow + atoms.per_atom(share) * extra.flow,
        low.supply + share * extra.supply,
    )
    return _implied(atoms, stakes, share, blended, lower, upper, risk)


def _implied(
    atoms: Atoms, stakes: Stakes, share: Array, blended: Line, lower: Box, upper: Box, risk: Array
) -> Float[Array, ""]:
    """Return the bound that a blend implies, using the box for the terms that do not cancel."""
    level, flow, supply = (x / stakes.rate for x in blended)
    cost = rel_entr(share, stakes.weight) + rel_entr(1 - share, 1 - stakes.weight)
    demand = atoms.policy * (atoms.initial + atoms.arrivals(flow))[:, None]
    terms = level + atoms.per_pair(flow * atoms.base) - cost / stakes.rate
    terms += (demand - supply) * jnp.where(demand > supply, lower.pairs, upper.pairs)
    price = -jnp.log(risk) / stakes.rate

    logs = atoms.visits * (jnp.log1p(stakes.low) + share * jnp.log1p(stakes.high))
    size = demand + supply + atoms.per_pair(flow) + (2 * logs + cost + (share > 0)) / stakes.rate
    rounding = _depth(atoms) * (size.sum() + price) + (terms != 0).sum() * abs(terms).sum()
    return terms.sum() - price - jnp.finfo(terms.dtype).eps * rounding


def _depth(atoms: Atoms) -> Float[Array, ""]:
    """Count the most rounding errors that can accumulate in one pair's term."""
    seen = (atoms.count > 0).astype(atoms.count.dtype)
    entering = atoms.arrivals(divide(seen, atoms.carry)).max()
    return atoms.per_pair(seen).max() + entering + atoms.policy.shape[1] + 16


def choose_stakes(
    atoms: Atoms, growth: Array, lower: Box, upper: Box, risk: Array, max_iterations: Array
) -> Stakes:
    """Choose the bets from the pilot's outcomes, scaled up by `growth`, and from their box."""
    visits, (centre, variance) = atoms.visits, _moments(atoms, lower, upper)
    onward = divide(atoms.count, atoms.per_atom(visits + _LEAK * growth))
    tolerance = 0.01 / jnp.sqrt(visits.sum() + 1)
    mass = settle(atoms, lambda x: atoms.per_atom(x) * onward, tolerance, max_iterations)

    expected, doubt = jnp.maximum(visits, growth / 2), (upper.pairs - lower.pairs) / 2
    cap = _MOST_LOSS / (centre + 1e-3)
    top = jnp.minimum(0.9 * cap, doubt.clip(min=0) / variance)
    rate = _best_rate(mass * (visits > 0), visits, variance, doubt, top, risk)
    slope = jnp.minimum(rate * mass / expected, top)

    error = slope * jnp.sqrt(growth / expected)
    spread = error / jnp.sqrt(expected * variance) + (_ROOM * error) ** 2
    low = jnp.maximum(slope - jnp.sqrt(spread), 0)
    high = jnp.minimum(slope + divide(spread, slope - low), cap)
    weight = jnp.clip(divide(slope - low, high - low), 0, 0.95)
    return Stakes(low / (1 - low * centre), high / (1 - high * centre), weight, rate)


def _moments(atoms: Atoms, lower: Box, upper: Box) -> tuple[Array, Array]:
    """Return each pair's mean of y, and its variance plus an allowance for the chords' error."""
    (least, most), visits = ranges(atoms, lower, upper), atoms.visits
    share, middle = divide(atoms.count, atoms.per_atom(visits)), (least + most) / 2
    centre = atoms.per_pair(share * middle)
    squares = (middle - atoms.per_atom(centre)) ** 2 + (most - least) ** 2 / 4
    variance = atoms.per_pair(share * squares) + 1e-12
    return jnp.where(visits > 0, centre, 0.5), jnp.where(visits > 0, variance, 0.25)


def _best_rate(
    mass: Array, visits: Array, variance: Array, doubt: Array, top: Array, risk: Array
) -> Float[Array, ""]:
    """Choose the rate with the least predicted half-width.

    Where a pair's slope is capped at `top`, the width of the box is charged for the remainder.
    """
    each, price = divide(mass, visits), -jnp.log(risk)
    normal = jnp.sqrt(2 * price / ((mass * each * variance).sum() + 1e-30))
    rates = jnp.minimum(normal, (top * visits).sum() + 1) * _RATES.astype(mass.dtype)
    wanted = rates[:, None, None] * each[None]
    slope = jnp.minimum(wanted, top[None])
    loss = visits[None] * (variance[None] * slope**2 / 2 + (wanted - slope) * doubt[None])
    return rates[jnp.argmin((loss.sum(axis=(1, 2)) + price) / rates)]
