"""Confidence sets of models, and the L1 concentration bound that gives their radii."""

import math

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.checks import number
from jaxoff.data.counts import Counts, check_counts
from jaxoff.data.mdp import MDP
from jaxoff.robust.l1 import L1Ball
from jaxoff.robust.sets import read_value_range
from jaxoff.runtime import Array, ArrayLike, cast, divide, namespace, promoting


@promoting
def confidence_set(
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    confidence: ArrayLike = 0.95,
    reward_range: ArrayLike = None,
    may_end: ArrayLike = True,
    value_range: ArrayLike = None,
) -> L1Ball:
    """Return an L1 ball that holds the true model with probability `confidence`.

    This is so at any sample size and under any logging policy, if the process is Markov and its
    states and actions are those of `counts`. Its bounds therefore hold for all policies at once,
    also for one chosen from the same data. Each radius is `jo.bounds.l1_radius`; a censored step
    may have gone anywhere.

    Args:
        counts: The data.
        discount: From 0 to 1.
        reward: The [S, A] mean rewards, if known. Otherwise they get intervals too.
        initial: The [S] start probabilities or the start state, if known.
        confidence: Between 0 and 1.
        reward_range: A (low, high) known to hold every reward. Needed without `reward`.
        may_end: Pass False if no transition can terminate, which narrows the set.
        value_range: A (low, high) known to hold every state's value. Discount 1 needs it.

    >>> mdp = jo.envs.chain()
    >>> counts = jo.sample_counts(jax.random.key(0), mdp, np.full((5, 2), 0.5), 10**7)
    >>> models = jo.robust.confidence_set(counts, 0.9, mdp.reward, mdp.initial)
    >>> jo.robust.solve(models).policy.tolist()
    [1, 1, 1, 1, 1]
    """
    valid, layout, dtype = check_counts(counts), counts.layout, np.float64
    xp = namespace(counts, discount, reward, initial, confidence, reward_range, may_end)
    value_range, range_valid = read_value_range(value_range)
    valid &= range_valid
    may_end = checks.mask("may_end", may_end, ())
    ended = (layout.terminated & (counts.cells.count > 0)).any()
    valid &= checks.require(may_end | ~ended, "may_end is False, but the counts show a termination")
    risk = 1 - checks.scalar("confidence", confidence, 0, 1, "()")
    delta = risk / (layout.available.size * (1 + (reward is None)) + (initial is None))

    live = layout.available.any(axis=1)
    seen, censored = cast(counts.outcomes, dtype), cast(counts.censored.count, dtype)
    radius = l1_radius(seen + censored, xp.maximum(live.sum() + (may_end | ~live.all()), 1), delta)
    radius = xp.where(seen > 0, radius + 2 * divide(censored, seen + censored), 2)
    rewards, reward_valid = _rewards(counts, reward, reward_range, delta)
    initial, start_radius, start_valid = _start(counts, initial, delta)
    discount = checks.discount_factor(discount, valid & reward_valid & start_valid & (risk > 0))
    rows = divide(cast(counts.cells.count, dtype), layout.per_cell(seen))
    centre = MDP(layout, rows, (rewards[0] + rewards[1]) / 2, None, initial, discount)
    return L1Ball(centre, value_range, radius, may_end, rewards, start_radius)


def _rewards(
    counts: Counts, reward: ArrayLike, reward_range: ArrayLike, delta: Array
) -> tuple[tuple[Array, Array], Bool[Array, ""]]:
    """Return bounds on the mean rewards, and a flag."""
    if reward is not None:
        reward = cast(checks.numeric("reward", reward, counts.layout.available.shape), np.float64)
        return (reward, reward), checks.finite("reward", reward)
    if reward_range is None:
        raise ValueError("pass the mean rewards, or a reward_range within which to estimate them")
    (low, high), valid = checks.number_range("reward_range", reward_range)
    xp, tallies = namespace(counts, low, delta), (counts.cells, counts.stopped, counts.censored)
    least = xp.stack([tally.minimum.min() for tally in tallies]).min()
    most = xp.stack([tally.maximum.max() for tally in tallies]).max()
    message = "the counts show a reward of {value}, outside reward_range"
    valid &= checks.require(least >= cast(low, least.dtype), message, least)
    valid &= checks.require(most <= cast(high, most.dtype), message, most)
    total = counts.layout.per_pair(counts.cells.sum) + counts.stopped.sum + counts.censored.sum
    steps = cast(counts.visits, np.float64)
    mean = xp.where(steps > 0, divide(total, steps), low)
    # Hoeffding's lemma gives any bounded variable the bound of one that takes only its two
    # extremes.
    margin = (high - low) * l1_radius(steps, 2, delta) / 2
    return (xp.maximum(mean - margin, low), xp.minimum(mean + margin, high)), valid


def _start(
    counts: Counts, initial: ArrayLike, delta: Array
) -> tuple[Float[Array, " S"], Float[Array, ""], Bool[Array, ""]]:
    """Return a start distribution, its radius, and a flag."""
    dtype = np.dtype(np.float64)
    if initial is not None:
        initial, valid = checks.start_law(initial, counts.num_states, dtype)
        return initial, np.zeros(()), valid
    starts = cast(counts.starts, dtype)
    law = starts + (starts.sum() == 0)
    return law / law.sum(), l1_radius(starts.sum(), counts.num_states, delta), np.True_


def log_subsets(size: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return ln(2^size - 2), the log of the number of proper non-empty subsets; at least ln 2."""
    xp = namespace(size)
    size = xp.maximum(size, 2)
    return size * math.log(2) + xp.log1p(-xp.exp2(1 - xp.minimum(size, 100)))


@promoting
def l1_radius(num_samples: ArrayLike, num_outcomes: ArrayLike, delta: ArrayLike) -> Array:
    """Bound the L1 error of frequencies at all sample counts at once, with probability 1 - delta.

    For m samples of K outcomes it is sqrt(2 (m + 1) ln((2^(K-1) - 1) sqrt(m + 1) / delta)) / m,
    and at most 2. Unlike Lemma 3's threshold, it may be read at a count that depends on the
    samples. It comes from a normal mixture of Hoeffding's supermartingales.

    >>> print(f"{jo.bounds.l1_radius(100, 5, 0.05):.4f}")
    0.4023
    """
    count = number("num_samples", num_samples, 0, np.inf, "[)")
    size = number("num_outcomes", num_outcomes, 1, np.inf, "[)")
    delta = number("delta", delta, 0, 1, "()")
    xp = namespace(count, size, delta)
    level = log_subsets(size) + xp.log1p(count) / 2 - xp.log(2 * delta)
    radius = xp.sqrt(2 * (count + 1) * level) / xp.where(count == 0, 1, count)
    return xp.where(count == 0, 2 + 0 * radius, xp.minimum(radius, 2)) * (size > 1)
