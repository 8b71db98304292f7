"""What a log may have missed: pairs that it never shows, and outcomes of those that it does."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxoff.data.layout import successor_values
from jaxoff.intervals import corrections
from jaxoff.intervals.influence import Imputed, Values, unknown_successor
from jaxoff.intervals.problem import Problem, Target, hull, joined
from jaxoff.runtime import Array, divide, fetched, kernel, namespace, pytree
from jaxoff.solvers.chain import induce
from jaxoff.solvers.reachability import can_end, reachable


@pytree
class Plausible:
    """The lowest and highest that a step missing from the log might show, on the first axis.

    A step's *surprise* is its r + discount * v(s'), less the mean of that over its pair.

    Attributes:
        typical: The surprise of one more step of each pair, if it is like some step of the log
            or pays any stated reward.
        extreme: The same if it can pay anything seen or stated, and lead anywhere.
        returns: The return from a pair that the log never shows.
        scaleless: Whether nothing gives a scale, because every reward is 0 and none is stated.
    """

    typical: Float[Array, "2 S A"]
    extreme: Float[Array, "2 S A"]
    returns: Float[Array, " 2"]
    scaleless: Bool[Array, ""]


def plausible(
    problem: Problem, values: Values, returns: Float[Array, " 2"], number: Float[Array, ""]
) -> Plausible:
    """Combine the stated ranges, the fitted values, and the extremes of a `number` of `returns`."""
    xp, settings, available = (
        namespace(problem, values, returns),
        problem.settings,
        problem.layout.available,
    )
    later = settings.discount * successor_range(problem, values.later)
    samples, used = _samples(problem, values), problem.bins.count[None] > 0
    typical = extremes(samples - problem.per_bin(values.actions)[None], used)[:, None, None]
    if settings.reward is None:
        seen = _step_range(problem, extremes(samples, used), later)
        possible = seen[:, None, None]
        paid = settings.reward_range[:, None, None] - values.reward[None]
        typical = hull(typical, _finite_or(paid, typical))
    else:
        possible = values.reward[None] + later[:, None, None]
        seen = extremes(possible, available[None])
    returns = corrections.stretched(hull(seen, returns), number)
    if settings.horizon is not None:
        returns = hull(returns, extremes(values.reward, available))
    extreme = possible - values.actions[None]
    return Plausible(
        typical=xp.clip(typical, extreme[:1], extreme[1:]),
        extreme=extreme,
        returns=_finite_or(settings.return_range, returns),
        scaleless=(returns == 0).all() & (settings.reward is None),
    )


def _samples(problem: Problem, values: Values) -> Float[Array, "2 B"]:
    """Return the lowest and highest r + discount * v(s') in each bin."""
    bins, xp = problem.bins, namespace(problem, values)
    at_cells = problem.settings.discount * successor_values(problem.layout, values.later)
    paid = bins.minimum, bins.maximum
    if problem.settings.reward is not None:
        paid = (problem.per_bin(values.reward),) * 2
    return xp.stack(paid) + joined(at_cells, values.onward, values.onward)[None]


def _step_range(problem: Problem, seen: Array, later: Array) -> Float[Array, " 2"]:
    """Widen the range of r + discount * v(s') that the log shows to what has been stated."""
    xp, rewards = namespace(problem, seen, later), problem.settings.reward_range
    stated, seen = problem.settings.return_range, hull(seen, _finite_or(rewards + later, seen))
    # A return range alone says nothing of single rewards, so one step may span all of it.
    alone = xp.isfinite(stated) & ~xp.isfinite(rewards)
    return corrections.opened(xp.where(alone, stated, xp.clip(seen, stated[0], stated[1])), stated)


def successor_range(problem: Problem, values: Float[Array, " S"]) -> Float[Array, " 2"]:
    """Return the extremes of `values` over the live states, and 0 if episodes are seen to end."""
    live, ends = extremes(values, problem.layout.available.any(axis=1)), problem.steps.ended.any()
    return namespace(ends, live).where(ends, hull(live, np.zeros(2, live.dtype)), live)


def extremes(x: Float[Array, "..."], mask: Bool[Array, "..."]) -> Float[Array, " 2"]:
    """Return the lowest and the highest of `x` where `mask` holds."""
    xp = namespace(x, mask)
    return xp.stack([xp.where(mask, x, np.inf).min(), xp.where(mask, x, -np.inf).max()])


def _finite_or(x: Array, other: Array) -> Array:
    xp = namespace(x, other)
    return xp.where(xp.isfinite(x), x, other)


def num_returns(steps: Array, starts: Array, length: Array) -> Float[Array, ""]:
    """Return how many returns of mean `length` a log holds. A long episode counts as several."""
    return namespace(steps, starts, length).maximum(divide(steps, length), starts)


def unseen_pairs(problem: Problem, loops: Bool[Array, "S A"], value: Array, side: Array) -> Imputed:
    """Give the lowest or highest `value`, for `side` -1 or 1, to all that the log does not show."""
    xp, steps = namespace(problem, loops, value), problem.steps
    unshown = (steps.continued == 0) & (unknown_successor(steps) > 0)
    pairs = (unshown | loops) & problem.layout.available
    whole = pairs & (steps.visits == 0) & (problem.settings.reward is None)
    # A pair that is not known to go on may end at once, which is worth 0.
    ends = ~whole & (steps.censored == 0) & (side * value < 0)
    return Imputed(pairs, xp.where(ends, 0, value).astype(problem.dtype), whole)


def accidental_loops(problem: Problem, target: Target) -> Bool[Array, "S A"]:
    """Mark the pairs that trap a policy at discount 1 only for want of data.

    They are the unseen pairs in a trap, and those seen too seldom to expect an end. A trap that
    earns rewards, or that catches every episode, is taken at its word.
    """
    steps, found = problem.steps, fetched(traps(problem, target))
    used = found.trapped[:, None] & (target.policy(problem.counts) > 0)
    thin = corrections.accidental(steps.visits, divide(steps.ended.sum(), steps.decided.sum()))
    idle = ~(used & found.reached[:, None] & (steps.visits > 0) & found.pays).any()
    return used & ((steps.visits == 0) | (thin & idle & found.avoidable) | ~found.reached[:, None])


class Traps(NamedTuple):
    """Where a policy never ends in the estimated model.

    Attributes:
        trapped: The states from which it cannot end.
        reached: The states that it can visit.
        pays: The pairs whose mean reward is not 0.
        avoidable: Whether some start is not trapped.
    """

    trapped: Bool[Array, " S"]
    reached: Bool[Array, " S"]
    pays: Bool[Array, "S A"]
    avoidable: Bool[Array, ""]


@kernel()
def traps(problem: Problem, target: Target) -> Traps:
    """Find a policy's traps."""
    model = problem.settings.model(problem.counts)
    chain = induce(model, target.policy(problem.counts))
    ends, reached = can_end(chain), reachable(chain, model.initial)
    return Traps(~ends, reached, model.reward != 0, (ends & (model.initial > 0)).any())


@pytree
class Misses:
    """How far one kind of step that the log lacks would move an estimate, per unit of its chance.

    The first axis is down and up, and both are positive if the estimate moves that way.

    Attributes:
        typical: For a step of each pair with a typical surprise.
        extreme: For one with an extreme surprise.
        action: For an action that a state has not shown, where the policy follows the log.
    """

    typical: Float[Array, "2 S A"]
    extreme: Float[Array, "2 S A"]
    action: Float[Array, "2 S"]

    def margin(
        self,
        shown: Float[Array, " 2"],
        visits: Float[Array, "S A"],
        lacking: Shaped[Array, " S"],
        returns: Float[Array, ""],
        confidence: float,
    ) -> Float[Array, " 2"]:
        """Return the least margin that allows for a miss at the worst pair or state.

        `shown` is the margin that the data's own spread gives, `lacking` the chance that a state
        lacks some action, and `returns` the log's `num_returns`.
        """
        xp, chance = namespace(self, shown, visits), corrections.missable(visits, confidence)
        typical, extreme = (
            (x * chance[None]).max(axis=(1, 2)) for x in (self.typical, self.extreme)
        )
        by_state = corrections.missable(visits.sum(axis=1), confidence) * lacking
        extreme = xp.maximum(extreme, corrections.missed_action(self.action, by_state))
        trusted = corrections.trusted_margin(shown, returns, confidence)
        typical = corrections.typical_miss(typical, shown)
        return xp.maximum(typical, corrections.extreme_miss(extreme, trusted, confidence))
