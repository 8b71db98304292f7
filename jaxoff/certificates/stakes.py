"""Chooses the joint certificate's stakes for each batch, from the batches before it.

Any choice is valid if it is *predictable*. So nothing here may depend on a later batch, on a state
or a pair that no earlier batch shows, or on which other bets are run. The rest is about width.

A bet on source . gaps sends `rate` x source through the model. A step whose stake has the slope s
*supplies* s of its pair, and sends s x carry on to its next state, whose pairs it then *demands*.
The unknown gaps cancel where supply meets demand. So each batch plans the slopes that would settle
what is owed so far, and what is still to come, over the visits that remain.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.certificates.outcomes import Atoms
from jaxoff.runtime import Array, divide, lookup

MOST_STATES = 128  # The most states that get bets of their own.
_MOST_WORK = 2**20  # With them, the most that the states times the outcomes may be.
_RATES = 2.0 ** np.arange(-6, 0.1, 0.25)
_MOST_SWEEPS, _TOLERANCE = 1000, 0.01
_MOST_LOSS = 0.95  # The share of its wealth that a bet expects to lose at the worst possible step.
_LEAK = (
    0.1  # So many terminating steps are added to each pair, so that no flow circulates for ever.
)
_SURPRISE = (
    0.03  # The squared deviation of an imagined step, since few steps understate a variance.
)
_PAIR_PRICE, _STATE_PRICE = 14, 10  # Typical limits on the log wealth, to foresee the box.


class Bets(NamedTuple):
    """Q bets, each for a lower bound on the sum of source x gap over the states.

    Attributes:
        source: The weight of each state. The first bet's is the start law.
        owner: The state whose first step opens the bet, or -1 if it is open from the start.
        limit: The log wealth that it must not pass.
    """

    source: Float[Array, "S Q"]
    owner: Int[Array, " Q"]
    limit: Float[Array, " Q"]


class Plan(NamedTuple):
    """The stakes, the log wealth that a unit of error is meant to earn, and the estimated gaps."""

    stakes: Float[Array, "B P Q"]
    rate: Float[Array, " Q"]
    guess: Float[Array, " S"]


class _Ledger(NamedTuple):
    moments: Float[Array, "3 E"]  # The sums of 1, base and base^2 over each outcome's steps.
    values: Float[Array, "3 S"]  # The estimated gaps, and the pairwise box that is foreseen.
    occupancy: Float[Array, "S Q"]
    rate: Float[Array, " Q"]
    flow: Float[Array, "S Q"]  # What was planned to pass through each state, in all batches.
    arrived: Float[Array, "S Q"]
    supplied: Float[Array, "P Q"]


class _Estimate(NamedTuple):
    """The model of the earlier batches, with each pair's steps so far and those still expected."""

    atoms: Atoms
    moments: Float[Array, "3 E"]  # Those of the ledger, divided by the pair's steps.
    seen: Float[Array, " P"]
    coming: Float[Array, " P"]

    @property
    def total(self) -> Float[Array, " P"]:
        return self.seen + self.coming + 1e-9

    def onward(self, of_states: Float[Array, " S"]) -> Float[Array, " P"]:
        return self.atoms.per_pair(self.moments[0] * self.atoms.onward(of_states))

    def mean(self, gaps: Float[Array, " S"]) -> Float[Array, " P"]:
        mean = self.atoms.per_pair(self.moments[1]) + self.onward(gaps)
        return jnp.where(self.seen > 0, mean, 0.5).clip(0, 1)

    def variance(self, gaps: Float[Array, " S"]) -> Float[Array, " P"]:
        shift = self.atoms.onward(gaps) - self.atoms.per_atom(self.mean(gaps))
        share, first, second = self.moments
        return self.atoms.per_pair(second + shift * (2 * first + share * shift)).clip(min=0)


class _Outlook(NamedTuple):
    """For each pair: its likely gap, what a squared slope and an unmet demand cost, and limits."""

    centre: Float[Array, "P 1"]
    variance: Float[Array, "P 1"]
    doubt: Float[Array, "P 1"]
    least: Float[Array, "P 1"]
    most: Float[Array, "P 1"]


def affordable(num_states: Array | int, num_outcomes: Array | int) -> Bool[Array, ""] | bool:
    """Tell whether so many states may each have their own bets."""
    return (num_states <= MOST_STATES) & (1.0 * num_states * num_outcomes <= _MOST_WORK)


def choose_stakes(atoms: Atoms, shares: Float[Array, " B"], bets: Bets) -> Plan:
    """Plan the bets batch by batch. `shares` is the share of the data planned for each batch."""
    dtype, (states, size) = bets.source.dtype, bets.source.shape
    zeros = jnp.zeros((states, size), dtype)
    values = jnp.broadcast_to(jnp.array([[0.5], [0], [1]], dtype), (3, states))
    moments = jnp.zeros((3, len(atoms.pair)), dtype)
    start = _Ledger(moments, values, zeros, zeros[0], zeros, zeros, atoms.demand(zeros))
    batches = atoms.base[:, 0], atoms.count[:, 0], shares.cumsum() - shares
    end, stakes = jax.lax.scan(
        lambda old, x: _advance(atoms, bets, old, *x),
        start,
        (*batches, shares[::-1].cumsum()[::-1]),
    )
    return Plan(stakes, end.rate, end.values[0])


def _advance(
    atoms: Atoms, bets: Bets, old: _Ledger, base: Array, count: Array, done: Array, left: Array
) -> tuple[_Ledger, Float[Array, "P Q"]]:
    """Choose one batch's stakes, and only then enter its steps, `base` and `count`."""
    seen = atoms.per_pair(old.moments[0])
    moments = divide(old.moments, atoms.per_atom(seen)[None])
    model = _Estimate(atoms, moments, seen, (seen + 1) * divide(left, done))
    route, visited = _router(model, dense=len(bets.owner) > 2), atoms.mixed(seen) > 0
    is_open = ((bets.owner < 0) | lookup(visited, bets.owner.clip(min=0))) & (done > 0)
    source = bets.source * is_open[None]
    # The first bet alone decides how long to iterate, since it is always run.
    occupancy = _settled(
        lambda x: source + route(atoms.demand(x)), old.occupancy, lambda x: x[:, 0].sum()
    )
    sweeps = jnp.minimum(8.5 + occupancy[:, 0].sum(), _MOST_SWEEPS).astype(np.int32)
    use = atoms.demand(occupancy) * (seen > 0)[:, None]
    values = _foreseen(model, old.values, sweeps)
    outlook, middle = _outlook(model, values, use[:, 0], visited)

    # The rate moves ever less, as the batches that would have to make up for a change run out.
    best = _best_rate(use, model.total[:, None], outlook, bets.limit) * is_open
    rate = jnp.where(old.rate > 0, old.rate + left * (best - old.rate), best)

    def slopes(flow: Array) -> Array:
        owed = atoms.demand(flow) - old.supplied
        return jnp.clip(owed / (model.coming[:, None] + 1), outlook.least, outlook.most)

    certain, flow = rate[None] * source + old.arrived, (rate - old.rate)[None] * occupancy
    flow = jax.lax.fori_loop(
        0, sweeps, lambda _, x: certain + route(model.coming[:, None] * slopes(x)), old.flow + flow
    )
    slope = slopes(flow)
    stake = slope / (1 - slope * outlook.centre)

    t, y = atoms.per_atom(stake), (base + atoms.onward(middle)).clip(0, 1)[:, None]
    arrived = old.arrived + atoms.arrivals((count * atoms.carry)[:, None] * t / (1 + t * y))
    supplied = old.supplied + atoms.per_pair(count)[:, None] * slope
    moments = old.moments + jnp.stack([count, count * base, count * base**2])
    return _Ledger(moments, values, occupancy, rate, flow, arrived, supplied), stake


def _settled(step: Callable[[Array], Array], start: Array, size: Callable[[Array], Array]) -> Array:
    """Repeat a step until the `size` of its change is small."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        new = step(carry[0])
        return new, size(abs(new - carry[0])) > _TOLERANCE, carry[2] + 1

    return jax.lax.while_loop(lambda x: x[1] & (x[2] < _MOST_SWEEPS), advance, (start, True, 0))[0]


def _router(model: _Estimate, dense: bool) -> Callable[[Array], Array]:
    """Return the map from flows through the pairs to those into the next states."""
    atoms = model.atoms
    kept = atoms.per_atom(model.seen / (model.seen + _LEAK))
    onward = model.moments[0] * kept * atoms.carry
    if not dense:
        return lambda x: atoms.arrivals(onward[:, None] * atoms.per_atom(x))
    matrix = jnp.zeros((len(atoms.policy), len(model.seen)), onward.dtype)
    matrix = matrix.at[atoms.next_state, atoms.pair].add(onward)
    return lambda x: jnp.matmul(matrix, x, precision="highest")


def _radius(model: _Estimate, gaps: Float[Array, " S"]) -> Float[Array, " P"]:
    """Foresee half the width that the pairwise certificate adds at each pair."""
    each = _PAIR_PRICE / model.total
    return jnp.where(model.seen > 0, jnp.sqrt(2 * each * model.variance(gaps)) + each / 2, 0.5)


def _foreseen(model: _Estimate, values: Float[Array, "3 S"], sweeps: Array) -> Float[Array, "3 S"]:
    """Update the estimated gaps, and the ends that the pairwise box will have."""
    shifts = jnp.array([[0], [-1], [1]], values.dtype) * _radius(model, values[0])[None]

    def backup(gaps: Array, shift: Array) -> Array:
        return model.atoms.mixed((model.mean(gaps) + shift).clip(0, 1))

    return _settled(lambda x: jax.vmap(backup)(x, shifts), values, lambda x: sweeps * x.max())


def _outlook(
    model: _Estimate, values: Float[Array, "3 S"], use: Float[Array, " P"], visited: Array
) -> tuple[_Outlook, Float[Array, " S"]]:
    """Foresee the box that the bound will be evaluated in, and also return its middle."""
    atoms, (gaps, low, high) = model.atoms, values
    noise = jnp.sqrt(2 * _STATE_PRICE * (use**2 * model.variance(gaps) / model.total).sum())
    reach = noise + _STATE_PRICE * atoms.mixed(1 / (model.total + 2 * _STATE_PRICE))
    reach = jnp.where(affordable(visited.sum(), (model.moments[0] > 0).sum()), reach, 1)
    low, high = jnp.maximum(low, gaps - reach), jnp.minimum(high, gaps + reach)
    middle, half = (low + high) / 2, abs(high - low) / 2

    # A chord costs as much as a variance of its squared half-width would.
    variance = model.variance(middle) + atoms.per_pair(model.moments[0] * atoms.onward(half) ** 2)
    variance = jnp.where(model.seen > 0, variance + _SURPRISE / (model.seen + 1), 0.25)
    centre, doubt = model.mean(middle), (_radius(model, gaps) + model.onward(half)).clip(max=0.5)
    useful = doubt / variance  # Beyond this slope, the box is cheaper than the bet.
    least, most = (jnp.minimum(_MOST_LOSS / (x + 1e-3), useful) for x in (1 - centre, centre))
    return _Outlook(*(x[:, None] for x in (centre, variance, doubt, -least, most))), middle


def _best_rate(
    use: Float[Array, "P Q"], visits: Float[Array, "P 1"], outlook: _Outlook, limit: Array
) -> Float[Array, " Q"]:
    """Choose the rate with the least foreseen error. Demand beyond a slope's limit is not met."""
    each, (_, variance, doubt, least, most) = use / visits, outlook
    normal = jnp.sqrt(2 * limit / ((use * each * variance).sum(axis=0) + 1e-30))
    capped = (visits * use * jnp.where(use > 0, most, least)).sum(axis=0)
    top = jnp.minimum(2 * normal, 4 * divide(capped, (use**2).sum(axis=0)) + 1)

    def error(rate: Array) -> Array:
        wanted = rate[None] * each
        slope = jnp.clip(wanted, least, most)
        loss = visits * (variance * slope**2 / 2 + abs(wanted - slope) * doubt)
        return (limit + loss.sum(axis=0)) / rate

    factors = _RATES.astype(use.dtype)
    return top * lookup(factors, jax.vmap(error)(factors[:, None] * top[None]).argmin(axis=0))
