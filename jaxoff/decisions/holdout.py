"""Divides episodes between fitting and scoring, and tests a proposal on those held out."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import Episodes
from jaxoff.intervals.assembly import Interval, assemble, sandwich
from jaxoff.intervals.clusters import Weights, locate, scores
from jaxoff.intervals.fits import Fit, Linear, fit
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.ranges import episode_returns, step_discount
from jaxoff.runtime import Array, namespace

HELD_OUT = 2  # The role of an episode that scores. Roles 0 and 1 are the folds that fit.


def roles(num_units: int) -> Int[np.ndarray, " U"]:
    """Give each of some shuffled episodes or clusters its role. The first half is held out."""
    if num_units < 2:
        raise ValueError(
            "a policy must be fitted to some episodes or clusters and scored on others, and there "
            "is only one. If it is one long path, give its stretches their own episode ids and "
            "mark them as truncated"
        )
    held = (num_units + 1) // 2
    return np.append(np.full(held, HELD_OUT), np.arange(num_units - held) % 2).astype(np.int8)


def leading(episodes: Episodes, number: int) -> Episodes:
    """Return the first episodes. The steps of the others become padding."""
    kept = dataclasses.replace(
        episodes,
        boundaries=episodes.boundaries[: number + 1],
        initial_state=episodes.initial_state[:number],
    )
    return dataclasses.replace(kept, reward=kept.reward * kept.mask)


def score(
    episodes: Episodes,
    cell: Int[Array, " T"],
    problem: Problem,
    policy: Float[Array, "S A"],
    confidence: float,
) -> tuple[Bool[Array, ""], Interval]:
    """Tell whether a gain is shown, with the policy's interval if so and else the behavior's."""
    xp = namespace(episodes, problem, policy)
    returns = episode_returns(episodes, step_discount(problem.counts, problem.model.discount), None)
    seen = xp.stack([returns.min(), returns.max()])
    both = jax.lax.map(
        lambda x: fit(problem, x, ~x.any(axis=1), seen), xp.stack([policy, 0 * policy])
    )
    new, old = (jax.tree.map(lambda x, i=i: x[i], both) for i in range(2))
    summed = scores(
        locate(episodes, cell, problem), Weights.of(problem, [new.point.terms, old.point.terms])
    )

    def interval(one: Fit, other: Fit | None, point: Linear, sums: Array) -> Interval:
        spread = sandwich(problem, point.terms, sums, summed, False, confidence)
        return assemble(problem, one, other, spread, confidence)

    gain = interval(new, old, new.point - old.point, summed.sums[0] - summed.sums[1])
    shown = shows_gain(gain, new.point.value)
    advised, sums = jax.tree.map(lambda x: xp.where(shown, x[0], x[1]), (both, summed.sums))
    return shown, interval(advised, None, advised.point, sums)


def shows_gain(gain: Interval, value: Float[Array, ""]) -> Bool[Array, ""]:
    """Tell whether the gain's whole interval lies above 0, by more than the rounding of `value`."""
    return gain.lower > np.finfo(value.dtype).eps ** 0.75 * abs(value)
