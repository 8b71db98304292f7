"""The width that `jo.evaluate`'s interval will have once more episodes are in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.intervals.corrections import normal_quantile, student_quantile
from jaxoff.intervals.fit import Fit, misses, nothing_like, pair_variances, sample_sizes
from jaxoff.intervals.missing import Misses, num_returns
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import Array, ArrayLike, bisect, divide, namespace, pytree

MAX_EPISODES = 1e15
_HALVINGS, _FADING = 16, 20
_NEGLIGIBLE = 0.01  # A pair that expects fewer steps than this stays unseen.


@pytree
class Forecast:
    """The parts of the interval, as functions of each pair's number of steps m.

    Attributes:
        variance: m times each pair's part of the variance.
        shown: The share of it that the pair has shown, and that was not merely allowed for.
        start: The number of starts times their part.
        unseen: What each pair adds to the width for as long as it has no step.
        misses: How far a kind of step that the log lacks would move the estimate.
        untried: The actions that the logger has yet to take, in states that it has been in.
        length: The target's mean discounted number of steps.
        skew: The width that is due to skewness and few samples, per unit of variance.
        held: The steps in hand.
        starts: The starts in hand.
        clusters: The independent units in hand: clusters, or else episodes.
        cluster_size: The episodes in a unit.
        wanted: The width to reach.
        confidence: The interval's level.
    """

    variance: Float[Array, "S A"]
    shown: Float[Array, "S A"]
    start: Float[Array, ""]
    unseen: Float[Array, "S A"]
    misses: Misses
    untried: Bool[Array, "S A"]
    length: Float[Array, ""]
    skew: Float[Array, ""]
    held: Float[Array, "S A"]
    starts: Float[Array, ""]
    clusters: Float[Array, ""]
    cluster_size: Float[Array, ""]
    wanted: Float[Array, ""]
    confidence: float = jax.tree.static()

    def width(self, visits: Float[Array, "S A"], episodes: ArrayLike) -> Float[Array, ""]:
        """Return the width after so many more episodes, each with these mean `visits`."""
        xp, (steps, missed) = namespace(self, visits, episodes), self._steps(episodes * visits)
        variance = self._variance(steps, episodes)
        freedom = self.clusters + episodes / self.cluster_size - 1
        # Spread that the data may never show must not excuse the allowance for rare outcomes.
        both = xp.stack([variance, self._variance(steps, episodes, self.shown)])
        reach, sure = student_quantile(self.confidence, freedom) * xp.sqrt(both + 1e-300)
        least = self._allowance(steps, missed, episodes, xp.stack([sure, sure]))
        return xp.maximum(reach, least).sum() + self.skew * variance + (self.unseen * missed).sum()

    def shares(self) -> Float[np.ndarray, "S A"]:
        """Return each pair's share of what the pairs add to the present width."""
        steps, missed = self._steps(0 * self.held)
        sampled = divide(self.variance / steps, self._variance(steps, 0))
        blank = self.unseen * missed
        parts = blank + sampled * (self.width(self.held, 0) - blank.sum())
        return divide(parts, parts.sum())

    def fragility(self, visits: Float[np.ndarray, "S A"], episodes: int) -> float:
        """Return the most that one surprise in the pilot could add to the forecast variance."""
        steps, surprise = self._steps(episodes * visits)[0], self.misses.typical.max(axis=0)
        added = surprise**2 / (np.maximum(self.held, 3) + 1) / steps
        return float(divide(added.max(), self._variance(steps, episodes)))

    def thin_share(self, visits: Float[np.ndarray, "S A"], episodes: int, few: int) -> float:
        """Return the share of the forecast variance from pairs with under `few` steps in hand."""
        steps = self._steps(episodes * visits)[0]
        thin = (self.variance / steps)[self.held < few].sum()
        return float(divide(thin, self._variance(steps, episodes)))

    def matched(self, width: float) -> "Forecast":
        """Put down to skewness whatever the present interval has beyond the other parts."""
        variance = self._variance(self._steps(0 * self.held)[0], 0)
        excess = np.maximum(width - self.width(self.held, 0), 0) * (variance > 0)
        return dataclasses.replace(self, skew=divide(excess, variance))

    def log_cost(self, visits: Float[Array, "S A"]) -> Float[Array, ""]:
        """Return the logarithm of the episodes needed, with its implicit first derivative."""
        fixed = jax.lax.stop_gradient(visits)

        def gap(log_episodes: Array, visits: Array = fixed) -> Array:
            return jnp.log(self.width(visits, jnp.exp(log_episodes)) / self.wanted)

        ends = jnp.array([0, np.log(MAX_EPISODES)], visits.dtype)
        _, root = bisect(lambda x: ~(gap(x) > 0), ends[0], ends[1], _HALVINGS)
        _, slope = jax.jvp(gap, (root,), (jnp.ones_like(root),))
        # A last Newton step. If the width is out of reach, it still points to a narrower one.
        return root + gap(root, visits) / jnp.maximum(-slope, 1e-4)

    def _steps(self, new: Float[Array, "S A"]) -> tuple[Array, Array]:
        """Return each pair's steps, an unseen pair counting as one, and the chance of none."""
        missed = namespace(self, new).exp(-new) * (self.held == 0)
        return self.held + new + missed, missed

    def _allowance(self, steps: Array, missed: Array, episodes: ArrayLike, reach: Array) -> Array:
        """Return the least that the interval will reach down and up, for what it may yet lack."""
        xp, taken = namespace(self, steps, episodes), steps - missed
        returns = num_returns(taken.sum(), self.starts + episodes, self.length)
        visits = xp.where(taken > _NEGLIGIBLE, taken, 0)
        lacking = (self.untried * missed).max(axis=1)
        return self.misses.margin(reach, visits, lacking, returns, self.confidence)

    def _variance(
        self, steps: Float[Array, "S A"], episodes: ArrayLike, share: ArrayLike = 1
    ) -> Float[Array, ""]:
        starts = namespace(self, episodes).maximum(self.starts + episodes, 1)
        return (share * self.variance / steps).sum() + self.start / starts


def forecast(problem: Problem, fit: Fit, wanted: float, confidence: float) -> Forecast:
    """Read the parts off a fitted policy, with no data in hand.

    Each pair's variance gets one degree of freedom from the pooled spread of all pairs. It is at
    least what half a surprising step would add, which fades as the pair's steps pass 20. So a pair
    that was never seen, or never varied, is not taken to be certain.
    """
    point, counts, uses = fit.point, problem.counts, fit.point.occupancy
    freedom = np.maximum(sample_sizes(problem) - 1, 0)
    own = pair_variances(problem, point, fit.noise) * counts.visits
    start = (counts.starts * point.start**2).sum() * counts.starts.sum()
    # New episodes will show the pairs that are unseen now, and what lies beyond them.
    effects = misses(problem, dataclasses.replace(fit, low=point), nothing_like(fit))
    missed = effects.typical.max(axis=0) ** 2 / (2 * (freedom + 4) * (1 + freedom / _FADING))
    variance = np.maximum((freedom * own + (fit.noise * uses) ** 2) / (freedom + 1), missed)
    shown = np.where(freedom > 0, np.minimum(divide(own, variance), 1), 1)
    untried = (counts.visits == 0) & problem.layout.available & counts.visits.any(1, keepdims=True)
    zero, avoided = np.float64(0), fit.rare.avoided(fit.unseen.sum(), normal_quantile(confidence))
    return Forecast(
        variance, shown, start, avoided * uses * np.ptp(fit.plausible.returns), effects,
        untried=untried, length=uses.sum(), skew=zero,
        held=0 * uses, starts=zero, clusters=zero, cluster_size=zero + 1,
        wanted=np.float64(wanted), confidence=confidence,
    )  # fmt: skip
