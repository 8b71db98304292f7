"""What a sample that the log lacks might show: the stated range, or else the range seen."""

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.data.layout import successor_values
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.slopes import Solved
from jaxoff.runtime import Array, divide, lookup, namespace, pytree, scatter


@pytree
class Ranges:
    """Lowest and highest possibilities, on the first axis.

    A sample's *surprise* is its r + discount * v(s'), less the mean of that over its pair.

    Attributes:
        familiar: The surprises that one more step of each pair could bring, if it is like some
            step of the log, or pays any stated reward.
        extreme: The same if it could pay anything seen or stated, and lead anywhere.
        worth: The return that follows an unseen pair.
        blind: Whether nothing gives a scale, because every reward is 0 and no range is stated.
    """

    familiar: Float[Array, "2 S A"]
    extreme: Float[Array, "2 S A"]
    worth: Float[Array, " 2"]
    blind: Bool[Array, ""]


def ranges(problem: Problem, solved: Solved, returns: Float[Array, " 2"]) -> Ranges:
    """Combine what is stated, the extremes of the episodes' `returns`, and those of the fit."""
    xp, model, stated = namespace(problem, solved, returns), problem.model, problem.return_range
    later = model.discount * successor_range(problem, solved.later)
    samples, used = _samples(problem, solved), problem.bins.count[None] > 0
    mean = model.pair_reward + solved.expected
    familiar = extremes(samples - problem.per_bin(mean)[None], used)[:, None, None]
    if problem.known_reward:
        possible = model.pair_reward[None] + later[:, None, None]
        seen = extremes(possible, model.available[None])
    else:
        seen = extremes(samples, used)
        seen = hull(seen, _finite_or(problem.reward_range + later, seen))
        # A return range alone says nothing of single rewards, so one step may span all of it.
        lone = xp.isfinite(stated) & ~xp.isfinite(problem.reward_range)
        seen = _opened(xp.where(lone, stated, xp.clip(seen, stated[0], stated[1])), stated)
        possible = seen[:, None, None]
        paid = problem.reward_range[:, None, None] - model.pair_reward[None]
        familiar = hull(familiar, _finite_or(paid, familiar))
    worth, extreme = _stretched(problem, solved, hull(seen, returns)), possible - mean[None]
    if problem.horizon is not None:
        worth = hull(worth, extremes(model.pair_reward, model.available))
    blind = (worth == 0).all() & (not problem.known_reward)
    familiar = xp.clip(familiar, extreme[:1], extreme[1:])
    return Ranges(familiar, extreme, _finite_or(stated, worth), blind)


def _samples(problem: Problem, solved: Solved) -> Float[Array, "2 B"]:
    """Return the lowest and highest r + discount * v(s') in each bin."""
    layout, bins, xp = problem.counts.layout, problem.bins, namespace(problem, solved)
    at_cells = problem.model.discount * successor_values(layout, solved.later)
    unshown = solved.expected.ravel()
    later = xp.concatenate([at_cells.ravel(), unshown, unshown])
    given = [problem.per_bin(problem.model.pair_reward)] * 2 if problem.known_reward else None
    return xp.stack(given or [bins.minimum, bins.maximum]) + later[None]


def num_returns(steps: Array, starts: Array, length: Array) -> Float[Array, ""]:
    """Return how many returns a log is worth, if one takes `length` steps on average.

    A long episode counts as several.
    """
    return namespace(steps, starts, length).maximum(divide(steps, length), starts)


def returns_in(problem: Problem, solved: Solved) -> Float[Array, ""]:
    """Return `num_returns` for a policy in its log."""
    counts = problem.counts
    return num_returns(counts.visits.sum(), counts.starts.sum(), solved.slopes.occupancy.sum())


def _stretched(problem: Problem, solved: Solved, returns: Array) -> Float[Array, " 2"]:
    """The extremes of n returns fall short of what is possible, so move each outwards.

    The margin is the 97.5% bound on the end of a uniform law.
    """
    number = namespace(problem, solved).maximum(returns_in(problem, solved), 3)
    margin = (returns[1] - returns[0]) * (40 ** (1 / number) - 1)
    return returns + margin * np.array([-1, 1], returns.dtype)


def _opened(seen: Array, stated: Array) -> Float[Array, " 2"]:
    """Where all samples agree, their size is the only scale: allow that much either way."""
    xp, size = namespace(seen, stated), abs(seen).max()
    flat = seen[1] - seen[0] <= np.finfo(seen.dtype).eps ** 0.75 * size
    opened = xp.clip(seen + size * np.array([-1, 1], seen.dtype), stated[0], stated[1])
    return xp.where(flat, opened, seen)


def successor_range(problem: Problem, values: Float[Array, " S"]) -> Float[Array, " 2"]:
    """Return the extremes of `values` over the live states, and 0 if episodes are seen to end."""
    counts = problem.counts
    live = extremes(values, ~problem.model.terminal)
    ends = (counts.layout.terminated & (counts.cells.count > 0)).any()
    return namespace(ends, live).where(ends, hull(live, np.zeros(2, live.dtype)), live)


def extremes(x: Float[Array, "..."], mask: Bool[Array, "..."]) -> Float[Array, " 2"]:
    """Return the lowest and the highest of `x` where `mask` holds."""
    xp = namespace(x, mask)
    return xp.stack([xp.where(mask, x, np.inf).min(), xp.where(mask, x, -np.inf).max()])


def hull(first: Float[Array, "2 ..."], second: Float[Array, "2 ..."]) -> Float[Array, "2 ..."]:
    """Return the narrowest range that holds both."""
    xp = namespace(first, second)
    return xp.stack([xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])])


def _finite_or(x: Array, other: Array) -> Array:
    xp = namespace(x, other)
    return xp.where(xp.isfinite(x), x, other)


def step_discount(counts: Counts, discount: Float[Array, ""]) -> Float[Array, ""]:
    """Return the discount left to apply to logged rewards: none, if it stopped the episodes."""
    return namespace(counts, discount).where((counts.stopped.count > 0).any(), 1, discount)


def episode_returns(
    episodes: Episodes, discount: Float[Array, ""], horizon: int | None
) -> Float[Array, " N"]:
    """Return each episode's sum of rewards as far as it goes, weighted by `step_discount`."""
    xp, reward = namespace(episodes, discount), episodes.reward
    episode = episodes.episode
    step = xp.arange(len(reward), dtype=np.int32) - lookup(episodes.boundaries, episode)
    times = np.arange(step.max(initial=0) + 1 if xp is np else len(reward))
    weight = discount ** times.astype(reward.dtype) * (times < (horizon or len(times)))
    total = xp.zeros(episodes.num_episodes + 1, reward.dtype)
    return scatter(total, episode, lookup(weight, step) * reward)[:-1]
