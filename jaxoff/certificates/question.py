"""Checks what is to be certified, and that the data agrees with the stated ranges."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.checks import as_probabilities, read_policy
from jaxoff.data.counts import Counts, check_counts
from jaxoff.data.episodes import Episodes, check_episodes
from jaxoff.runtime import Array, ArrayLike, as_array, cast, concrete, namespace, pytree
from jaxoff.solvers.horizon import range_of_returns

SIGNS = np.array([1, -1], np.int8)  # The upper end is the lower end of the negated rewards.
NO_RANGE = (
    "a certificate needs return_range, the (low, high) of the return from any step onward, or "
    "reward_range with a discount below 1 or a horizon"
)
Place = Callable[[int], str]


@pytree
class Question:
    """Everything about a certificate that is fixed before the data.

    Attributes:
        policy: The target. A row may sum to less than 1, and the missing probability may then have
            any return in the range.
        discount: From 0 to 1, or NaN if traced inputs were invalid.
        limits: The range of the return from any step onward.
        rewards: The stated range of one reward, or an infinite one.
        returns: The stated range of returns, or an infinite one.
        risk: The chance of failure that is allowed.
        initial: The start distribution, if it is known. It may lack probability in the same way.
        num_pairs: The number of pairs to which the policy, as supplied, gives mass.
        horizon: The number of steps that count, if limited.
    """

    policy: Float[Array, "S A"]
    discount: Float[Array, ""]
    limits: Float[Array, " 2"]
    rewards: Float[Array, " 2"]
    returns: Float[Array, " 2"]
    risk: Float[Array, ""]
    initial: Float[Array, " S"] | None
    num_pairs: Float[Array, ""]
    horizon: int | None = jax.tree.static()

    @property
    def span(self) -> Float[Array, ""]:
        """The width of the range of returns, which is the unit that the certificates work in."""
        span = self.limits[1] - self.limits[0]
        return namespace(span).where(span > 0, span, 1)

    @property
    def floors(self) -> Float[Array, " 2"]:
        """The least return, and the least negated return, in units of `span`."""
        return SIGNS * self.limits / self.span

    def interval(self, gaps: Float[Array, " 2"]) -> Float[Array, " 2"]:
        """Turn lower bounds on the value's distances from the two limits into an interval."""
        xp = namespace(self, gaps)
        inward = xp.clip(gaps - 8 * np.finfo(gaps.dtype).eps, 0, 1)
        # Narrowing the limits to this dtype may have moved them inwards.
        ends = self.limits * (1 + np.finfo(gaps.dtype).eps * (gaps.dtype != np.float64))
        ends = ends + SIGNS * inward * (self.limits[1] - self.limits[0])
        return xp.where(self.discount >= 0, ends, np.nan)


def ask(
    available: Bool[Array, "S A"],
    dtype: np.dtype,
    policy: ArrayLike,
    discount: ArrayLike,
    reward_range: ArrayLike,
    return_range: ArrayLike,
    confidence: ArrayLike,
    horizon: int | None,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
) -> Question:
    """Check the arguments that all certificates share."""
    horizon = checks.limit("horizon", horizon)
    policy, valid = _read_partial_policy(policy, available)
    confidence = checks.scalar("confidence", confidence, 0, 1, "()")
    valid &= confidence > 0
    used = (policy > 0).sum()
    num_pairs = used if num_pairs is None else checks.numeric("num_pairs", num_pairs, ())
    message = "num_pairs is {value}, fewer than the pairs to which the policy gives mass"
    valid &= checks.require(num_pairs >= used, message, num_pairs)
    if initial is not None:
        initial, start_valid = _read_partial_start(initial, len(available))
        valid &= start_valid
    discount = checks.discount_factor(discount, valid)
    limits, valid = return_limits(reward_range, return_range, discount, horizon)
    discount = namespace(valid, discount).where(valid, discount, np.nan)
    rewards, returns = (
        -SIGNS * np.inf if x is None else as_array(x) for x in (reward_range, return_range)
    )
    question = Question(
        policy=policy,
        discount=discount,
        limits=limits,
        rewards=rewards,
        returns=returns,
        risk=1 - confidence,
        initial=initial,
        num_pairs=num_pairs,
        horizon=horizon,
    )
    return jax.tree.map(lambda x: cast(x, dtype), question)


def return_limits(
    reward_range: ArrayLike, return_range: ArrayLike, discount: Array, horizon: int | None
) -> tuple[Float[Array, " 2"], Bool[Array, ""]]:
    """Return the narrowest range of returns that the stated ranges imply, widened to hold 0."""
    xp = namespace(reward_range, return_range, discount)
    extent, valid = xp.full(2, np.inf), np.True_
    if return_range is not None:
        stated, valid = checks.number_range("return_range", return_range)
        extent = xp.maximum(-SIGNS * stated, 0)
    if reward_range is not None:
        stated, reward_valid = checks.number_range("reward_range", reward_range)
        implied = -SIGNS * range_of_returns(stated, discount, horizon)
        extent, valid = xp.minimum(extent, xp.maximum(implied, 0)), valid & reward_valid
    return -SIGNS * extent, valid & checks.require(xp.isfinite(extent).all(), NO_RANGE)


def _read_partial_policy(
    policy: ArrayLike, available: Bool[Array, "S A"]
) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    policy = checks.numeric("policy", policy, available.shape, available.shape[:1])
    if policy.ndim == 1:
        actions, valid = read_policy(policy, available, np.dtype(np.float64))
        policy = as_probabilities(actions, available.shape[1], np.dtype(np.float64))
        return policy * available, valid
    policy = namespace(policy, available).where(available.any(axis=1)[:, None], policy, 0)
    policy, valid = _at_most_one("policy", policy)
    message = "policy uses action {1} in state {0}, where it is not available"
    return policy, valid & checks.require((policy == 0) | available, message)


def _read_partial_start(initial: ArrayLike, size: int) -> tuple[Float[Array, " S"], Array]:
    initial = checks.numeric("initial", initial, (size,), ())
    if initial.ndim:
        return _at_most_one("initial", initial)
    return checks.start_law(initial, size, np.dtype(np.float64))


def _at_most_one(name: str, x: Array) -> tuple[Float[Array, "... N"], Bool[Array, ""]]:
    """Check rows that sum to at most 1. Those within rounding error of 1 are rescaled to 1."""
    width, x = checks.float_dtype(x), cast(x, np.float64)
    valid, total = checks.non_negative(name, x), x.sum(axis=-1)
    whole = checks.near_one(total, width)
    message = checks.entry(name, total) + " sums to {value}, more than 1"
    valid &= checks.require(whole | (total < 1), message, total)
    return x / namespace(x).where(whole, total, 1)[..., None], valid


def counts_in_range(counts: Counts, question: Question) -> Bool[Array, ""]:
    """Check that the counts are valid, and that no single reward contradicts the ranges."""
    valid = check_counts(counts)
    layout, xp = counts.layout, namespace(counts, question)
    kinds = [(counts.cells, ~layout.terminated), (counts.censored, True), (counts.stopped, True)]
    for tally, goes_on in kinds:
        low, high = _reward_limits(question, goes_on)
        wrong = xp.where(tally.minimum < low, tally.minimum, tally.maximum)
        ok = (tally.count == 0) | ((tally.minimum >= low) & (tally.maximum <= high))
        if tally is counts.cells:
            wrong = layout.per_pair(xp.where(ok, -np.inf, wrong), "max")
            ok = layout.per_pair(cast(~ok, np.int32)) == 0
        message = "state {0}, action {1} paid {value}, which the stated range rules out"
        valid &= checks.require(ok, message, wrong)
    return valid


def episodes_in_range(
    episodes: Episodes, question: Question, place: Place | None = None
) -> Bool[Array, ""]:
    """Check each reward and, on concrete data, the return from each step onward."""
    valid = check_episodes(episodes)
    low, high = _reward_limits(question, ~episodes.terminated)
    ok = ~episodes.mask | ((episodes.reward >= low) & (episodes.reward <= high))
    if not concrete(episodes, question):
        return valid & ok.all()

    def name(index: int) -> str:
        return f"episode {episodes.episode[index]}, step {episodes.step[index]}"

    reward, place = np.asarray(episodes.reward), place or name
    for index in np.flatnonzero(~np.asarray(ok))[:1]:
        stated = question.rewards[0] <= reward[index] <= question.rewards[1]
        which = "return_range" if stated else "reward_range"
        raise ValueError(f"{place(int(index))} has the reward {reward[index]}, outside {which}")
    if not np.isfinite(question.returns).all():
        return valid
    # Under a horizon, a return over few steps may be near 0, so the range is widened to hold 0.
    ceilings = -SIGNS * (question.limits if question.horizon else question.returns)
    for sign, floor, ceiling in zip(SIGNS, SIGNS * question.limits, ceilings[::-1], strict=True):
        least = _least_returns(episodes, question, sign * reward.astype(np.float64), floor)
        room = 64 * np.finfo(reward.dtype).eps * question.span
        for index in np.flatnonzero(least > ceiling + room)[:1]:
            side = "least" if sign > 0 else "most"
            raise ValueError(
                f"the return from {place(int(index))} onward is at {side}"
                f" {sign * least[index]}, outside return_range, which must hold from every step"
            )
    return valid


def _reward_limits(question: Question, goes_on: Array) -> tuple[Array, Array]:
    """Return the least and greatest reward that the ranges allow, with room for rounding."""
    xp, (low, high) = namespace(question, goes_on), question.limits
    onward = question.discount * goes_on * (question.horizon is None)
    low, high = low - onward * high, high - onward * low
    low, high = xp.maximum(low, question.rewards[0]), xp.minimum(high, question.rewards[1])
    room = 4 * np.finfo(question.limits.dtype).eps * xp.maximum(abs(low), abs(high))
    return low - room, high + room


class _Window(NamedTuple):
    """The `length` steps from each step on: their return, and the best lower bound they imply."""

    length: int
    total: Float[np.ndarray, " T"]
    guaranteed: Float[np.ndarray, " T"]


def _least_returns(
    episodes: Episodes, question: Question, reward: Float[np.ndarray, " T"], floor: float
) -> Float[np.ndarray, " steps"]:
    """For each step, return the best lower bound that the log gives on a return from there."""
    boundaries, discount = np.asarray(episodes.boundaries), float(question.discount)
    lengths, steps = np.diff(boundaries), int(boundaries[-1])
    left = np.repeat(boundaries[1:], lengths) - np.arange(steps)
    goes_on = ~np.asarray(episodes.terminated)[:steps] & (question.horizon is None)

    def join(first: _Window, second: _Window) -> _Window:
        inside, decay = left > first.length, discount**first.length
        total, guaranteed = (first.total + decay * np.roll(x, -first.length) for x in second[1:])
        return _Window(
            first.length + second.length,
            np.where(inside, total, first.total),
            np.where(inside, np.maximum(first.guaranteed, guaranteed), first.guaranteed),
        )

    window = one = _Window(1, reward[:steps], reward[:steps] + discount * floor * goes_on)
    whole = 2 ** int(lengths.max(initial=1) - 1).bit_length()
    for bit in bin(min(question.horizon or whole, whole))[3:]:
        window = join(window, window)
        window = join(window, one) if bit == "1" else window
    return window.guaranteed
