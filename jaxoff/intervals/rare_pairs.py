"""Separates the unseen pairs that chance explains from those that the logger may avoid."""

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.estimators.moments import informative_steps
from jaxoff.intervals import corrections
from jaxoff.intervals.influence import Values
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import Array, divide, namespace, pytree


@pytree
class RarePairs:
    """What the pairs seen once or twice say about a policy's use of unseen pairs.

    Attributes:
        excess: The use that chance does not explain. It is negative if chance explains more.
        stderr: Its standard error.
        bias: How far the value moves if the explained use turns out as the rare pairs did.
        errors: Each pair's part of the error of that move. Two policies' parts can be subtracted.
    """

    excess: Float[Array, ""]
    stderr: Float[Array, ""]
    bias: Float[Array, ""]
    errors: Float[Array, "S A"]

    def avoided(self, chance: Float[Array, ""], z: float) -> Float[Array, ""]:
        """Return the share of the `chance` of meeting an unseen pair that the excess may be.

        The excess is taken `z` standard errors high. An expected number bounds a chance.
        """
        return namespace(self, chance).clip(divide(self.excess + z * self.stderr, chance), 0, 1)


def rare_pairs(
    problem: Problem, values: Values, occupancy: Float[Array, "S A"], unseen: Bool[Array, "S A"]
) -> RarePairs:
    """Split a policy's `occupancy` of the `unseen` pairs."""
    xp, settings = namespace(problem, values, occupancy, unseen), problem.settings
    steps = informative_steps(problem.counts, settings.discount) * ~unseen
    used = occupancy * unseen
    explained, stderr = corrections.explained_by_chance(occupancy, steps)
    # Only the pooled rule guesses a value that the rare pairs can correct.
    trusted = (explained > 0) & (settings.unseen == "pooled")
    share = xp.minimum(divide(explained, used.sum()), 1) * trusted

    weight = occupancy * ((steps == 1) | (steps == 2))
    weight = divide(weight, weight.sum())
    missed = _errors_of_guesses(values.actions if settings.reward is None else values.onward, steps)
    mean = (weight * missed).sum()
    spread = xp.sqrt((weight * (missed - mean) ** 2).sum())
    return RarePairs(
        excess=xp.where(trusted, used.sum() - explained, np.inf),
        stderr=xp.sqrt(stderr**2 + ((share * used) ** 2).sum()),
        bias=share * used.sum() * mean,
        errors=share * (used.sum() * weight * (missed - mean) + used * spread),
    )


def _errors_of_guesses(q: Float[Array, "S A"], steps: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """Return each pair's value, less what pooling would have guessed had it been unseen."""
    total, others = (x.sum(axis=1, keepdims=True) - x for x in (steps * q, steps))
    overall = divide((steps * q).sum(), steps.sum())
    return q - namespace(q, steps).where(others > 0, divide(total, others), overall)
