"""Finds data that the stated ranges rule out. Passing these checks does not prove a range."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data import checks
from jaxoff.data.arrays import Array, cast, concrete, namespace
from jaxoff.data.counts import Counts, check_counts
from jaxoff.data.episodes import Episodes, check_episodes

Place = Callable[[int], str]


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
    # The first steps of a horizon have earned little, so there the range is widened to hold 0.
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
    """Return the least and the greatest reward that a step can pay, but for rounding."""
    xp, (low, high) = namespace(question, goes_on), question.limits
    onward = question.discount * goes_on * (question.horizon is None)
    low, high = low - onward * high, high - onward * low
    low, high = xp.maximum(low, question.rewards[0]), xp.minimum(high, question.rewards[1])
    room = 4 * np.finfo(question.limits.dtype).eps * xp.maximum(abs(low), abs(high))
    return low - room, high + room


class _Window(NamedTuple):
    """For the `length` steps from each step on: their return, and the most that they guarantee."""

    length: int
    total: Float[np.ndarray, " T"]
    guaranteed: Float[np.ndarray, " T"]


def _least_returns(
    episodes: Episodes, question: Question, reward: Float[np.ndarray, " T"], floor: float
) -> Float[np.ndarray, " T"]:
    """Return the most that the steps from each step on show some return from there to be."""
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
