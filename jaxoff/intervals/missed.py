"""The least that an interval reaches, to allow for outcomes and actions that its samples missed."""

import numpy as np
from jaxtyping import Float

from jaxoff.intervals.fits import Fit
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.ranges import returns_in, successor_range
from jaxoff.runtime import Array, divide, namespace

# How much of the data's own reach is taken off the allowance for each kind of missed outcome.
_FAMILIAR_FADE, _EXTREME_FADE = 0.5, 4
_HANDFUL = 5


def missable(samples: Float[Array, "..."], confidence: float) -> Float[Array, "..."]:
    """Return 1 - (alpha / 2) ** (1 / n), a chance that n samples miss with risk alpha / 2."""
    level = float(np.log((1 - confidence) / 2))
    return -namespace(samples).expm1(divide(level, samples)) * (samples > 0)


def allowance(
    familiar: Float[Array, " 2"],
    extreme: Float[Array, " 2"],
    reach: Float[Array, "..."],
    returns: Float[Array, ""],
) -> Float[Array, " 2"]:
    """Return the least reach, given how far each kind of miss could move the estimate.

    That counts in full where the data show no spread. It fades as their own `reach` grows,
    quickly for an extreme surprise, so that well-visited pairs get the nominal level.
    """
    xp = namespace(familiar, extreme, reach, returns)
    # A handful of episodes says nothing of what the others hold, whatever spread it shows.
    trust = xp.clip(returns / _HANDFUL - 1, 0, 1)
    return xp.maximum(familiar - _FAMILIAR_FADE * reach, extreme - _EXTREME_FADE * trust * reach)


def action_effects(fit: Fit, worth: Float[Array, " 2"]) -> Float[Array, "2 S"]:
    """Return how a missed action of each `worth` would move the estimate, per unit of its chance.

    It matters only where the policy follows the log.
    """
    uses = fit.reached.sum(axis=1) * fit.logged
    return uses[None] * (worth[:, None] - fit.solved.values[None])


def uncollapsed(
    problem: Problem, fit: Fit, other: Fit, reach: Float[Array, " 2"], confidence: float
) -> Float[Array, " 2"]:
    """Widen the reach of `fit` less `other` to its `allowance`, for the worst pair or state."""
    xp, chance = namespace(problem, fit, other, reach), missable(problem.counts.visits, confidence)
    ours, theirs = fit.solved, other.solved

    def moved(surprise: Array, shared: Array) -> Array:
        # For surprises y and y' of two policies, x y - x' y' = (x - x') y + x' (y - y').
        direct = (fit.reached - other.reached)[None] * surprise
        shared = other.reached[None] * shared
        down, up = direct.min(axis=0) + shared[0], direct.max(axis=0) + shared[1]
        return xp.stack([(-chance * down).max(), (chance * up).max()])

    apart = problem.model.discount * successor_range(problem, ours.later - theirs.later)
    shared = apart[:, None, None] - (ours.expected - theirs.expected)[None]
    familiar, extreme = moved(fit.ranges.familiar, 0 * shared), moved(fit.ranges.extreme, shared)
    extreme = xp.maximum(extreme, _missed_action(problem, fit, other, confidence))
    least = allowance(familiar, extreme, reach, returns_in(problem, ours))
    return xp.where(fit.ranges.blind, np.inf, xp.maximum(reach, least))


def _missed_action(problem: Problem, fit: Fit, other: Fit, confidence: float) -> Float[Array, " 2"]:
    """Return how far one state could move the estimate by an action that the log does not show."""
    xp, visits, worth = namespace(problem, fit, other), problem.counts.visits, fit.ranges.worth
    lacking = ((visits == 0) & problem.model.available).any(axis=1)
    chance = (missable(visits.sum(axis=1), confidence) * lacking)[None]
    effect = action_effects(fit, worth) - action_effects(other, worth)
    change = xp.where(chance > 0, chance * effect, 0)
    return xp.stack([-change.min(), change.max()])
