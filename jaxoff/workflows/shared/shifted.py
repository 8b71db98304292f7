"""Policies that leave a share of their decisions to the logger, as `jo.logs.shift` describes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.blocks import grown
from jaxoff.data.counts import Counts, frequencies
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.intervals.problem import Target
from jaxoff.logs.entries import ROUNDING
from jaxoff.runtime import Array, divide
from jaxoff.verdicts.verdict import Tests


class _Parts(NamedTuple):
    probabilities: Float[Array, "S A"]
    logged: Bool[Array, " S"]
    chosen: Float[Array, "S A"]


class Shifted(_Parts, Target):  # type: ignore[misc]
    """A target whose logged part moves with the counts, so that intervals allow for it.

    Attributes:
        probabilities: The whole policy at the log's own frequencies.
        logged: The states in which every decision is the logger's.
        chosen: The part that does not depend on the log. What a row lacks goes to the logger.
    """

    def policy(self, counts: Counts) -> Float[Array, "S A"]:
        """Return its probabilities, with the logged frequencies filled in."""
        return self.chosen + (1 - self.chosen.sum(axis=1, keepdims=True)) * frequencies(counts)

    def own_share(self, counts: Counts) -> Float[Array, "S A"]:
        """Return the share of each pair's uses that the policy chooses, and not the logger."""
        return divide(self.chosen, self.policy(counts))


def is_shifted(table: Float[np.ndarray, "S A"]) -> bool:
    """Tell whether some row leaves a part of its decisions, but not all, to the logger."""
    total = table.sum(axis=1)
    return bool(((total > 0) & (total < 1 - 1e-6)).any())


def target_of(table: Float[np.ndarray, "_S A"], counts: Counts) -> Target:
    """Return the policy that acts as logged with whatever probability a row of `table` lacks."""
    if not is_shifted(table):
        return Target.following_log(table)
    table = grown(table, counts.num_states)
    parts = ~table.any(axis=1), table
    return Shifted(Shifted(table, *parts).policy(counts), *parts)


def check_logger(episodes: Episodes, tests: Tests) -> None:
    """Refuse a log whose frequencies in each state are shown not to stand for its logger."""
    if tests.drifts or (tests.refuted and _saw_more(episodes)):
        raise ValueError(
            "a shift takes the logger to act by its frequencies in each state, but the log shows "
            "that it went by more than the state. Add that to the state, as with "
            "jo.logs.step_number(), or evaluate the whole policy"
        )


def _saw_more(episodes: Episodes) -> bool:
    if (p := episodes.behavior_probability) is None:
        return False
    some, pair = np.zeros(episodes.available.size), pairs(episodes)
    some[pair] = p
    return bool((abs(p - some[pair]) > ROUNDING).any())
