"""The one path from data to an interval, for every workflow, kernel and study method."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxoff.data.blocks import Tallied, map_blocks, resized
from jaxoff.data.episodes import Episodes, cut_off
from jaxoff.intervals import corrections
from jaxoff.intervals.clusters import ClusterSums, cluster_sums
from jaxoff.intervals.corrections import OUTWARD, normal_quantile, student_quantile
from jaxoff.intervals.fit import (
    Fit,
    Unfinished,
    fit,
    for_each,
    misses,
    nothing_like,
    pair_variances,
    sample_sizes,
    stepwise_variance,
    unseen_reach,
)
from jaxoff.intervals.influence import Linear
from jaxoff.intervals.problem import Problem, Settings, Target, pose
from jaxoff.runtime import Array, ArrayLike, divide, lookup, namespace, pytree, scatter


@pytree
class Interval:
    """An estimate with its approximate confidence interval.

    Attributes:
        value: The estimate, with unseen pairs filled by the `unseen` rule.
        stderr: Its standard error. A pair without data counts like one with a single sample.
        lower: The lower end. It allows for the values that unseen pairs may have.
        upper: The upper end.
        unseen_probability: The chance that an episode meets an unseen pair, where the discount
            is a chance of stopping first. For a difference, the larger of the two.
        unseen_width: The part of the interval's width that is due to unseen pairs which chance
            does not explain, and which may therefore be worth anything.
    """

    value: Float[Array, ""]
    stderr: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    unseen_probability: Float[Array, ""]
    unseen_width: Float[Array, ""]


class Error(NamedTuple):
    """An estimate's variance, and how far its interval must reach down and up for that."""

    variance: Float[Array, ""]
    margin: Float[Array, " 2"]


@pytree
class Analysis:
    """M policies fitted to one dataset, from which any value or difference gets its interval.

    Attributes:
        problem: The counts and the settings.
        fits: Each policy's fit.
        clusters: Each cluster's part of their errors.
        returns: Each episode's return, as far as it goes.
        clustered: Whether the data names clusters. Otherwise each episode is its own.
        resamples: The estimates in each bootstrap resample, if these are to be used.
    """

    problem: Problem
    fits: tuple[Fit, ...]
    clusters: ClusterSums
    returns: Float[Array, " N"]
    clustered: bool = jax.tree.static()
    resamples: Float[Array, "M R"] | None = None

    @property
    def num_policies(self) -> int:
        return len(self.fits)

    @property
    def num_clusters(self) -> Int[Array, ""]:
        return self.clusters.num_clusters

    @property
    def stated(self) -> Float[Array, " 2"]:
        """The range of returns that the settings give, which may be infinite."""
        return self.problem.settings.return_range

    def plausible(self, index: int) -> Float[Array, " 2"]:
        """Return the range of returns that a policy may plausibly have."""
        return self.fits[index].plausible.returns

    def estimate(self, index: int) -> tuple[Array, Array, Array]:
        """Return a policy's value, its clusters' errors, and the number of starts."""
        return (
            self.fits[index].point.value,
            self.clusters.sums[index],
            self.problem.counts.starts.sum(),
        )

    def interval(self, index: int, baseline: int | None, confidence: float) -> Interval:
        """Return the value of one policy, or its paired gain over a `baseline` policy."""
        problem, xp, ours = self.problem, namespace(self), self.fits[index]
        theirs = nothing_like(ours) if baseline is None else self.fits[baseline]
        noise, visits = self._noise(index, baseline), problem.steps.visits

        def variance(first: Linear, second: Linear) -> Float[Array, ""]:
            estimate = first if baseline is None else first - second
            return stepwise_variance(problem, estimate, noise)

        value, by_step = ours.point.value - theirs.point.value, variance(ours.point, theirs.point)
        at_ends = xp.stack([by_step, by_step])
        if ours.low is not ours.point or (baseline is not None and theirs.low is not theirs.point):
            at_ends = xp.stack([variance(ours.low, theirs.high), variance(ours.high, theirs.low)])
        error, z = self.error(index, baseline, confidence), normal_quantile(confidence)
        own = z * xp.sqrt(at_ends)

        lacking = ((visits == 0) & problem.layout.available).any(axis=1)
        shown, effects = xp.maximum(error.margin, own), misses(problem, ours, theirs)
        missed = effects.margin(shown, visits, lacking, ours.num_returns, confidence)
        missed = corrections.unbounded(xp.maximum(missed, 0), ours.plausible.scaleless)

        # Multiplied by OUTWARD, the lower end is treated just like the upper one.
        worst, likely, high = (unseen_reach(problem, ours, theirs, x) for x in (None, 0, z))
        drift = xp.maximum(OUTWARD * (ours.rare.bias - theirs.rare.bias), 0)
        by_chance = z**2 * ((ours.rare.errors - theirs.rare.errors) ** 2).sum()
        room = OUTWARD * (self._limits(ours, None if baseline is None else theirs, by_step) - value)

        def margin(reach: Array, doubt: Array) -> Float[Array, " 2"]:
            share = xp.minimum(divide(reach, worst), 1)
            sampled = xp.maximum(share * own + (1 - share) * z * xp.sqrt(by_step), missed)
            split = reach + drift + xp.sqrt(sampled**2 + by_chance + doubt**2)
            outer = xp.minimum(split, worst + xp.maximum(own, missed))
            outer = xp.maximum(corrections.stepwise_floor(error.margin, outer), reach + missed)
            return xp.maximum(xp.minimum(outer, room), 0)

        full, known = margin(likely, xp.maximum(high - likely, 0)), margin(0 * worst, 0)
        lower, upper = value + OUTWARD * full + 0.0
        guessed = noise * (ours.point.occupancy - theirs.point.occupancy) * (visits == 0)
        stderr = xp.sqrt(corrections.stepwise_floor(error.variance, by_step) + (guessed**2).sum())
        chance = xp.minimum(xp.maximum(ours.unseen.sum(), theirs.unseen.sum()), 1)
        finite = xp.isfinite(known)
        anything = xp.maximum(xp.where(finite, full, 0) - xp.where(finite, known, 0), 0).sum()
        return Interval(value, stderr, lower, upper, chance, anything)

    def error(self, index: int, baseline: int | None, confidence: float) -> Error:
        """Return the sampling error that differences between the clusters show."""
        xp, count = namespace(self), self.clusters.num_clusters

        def difference(items: Sequence[Array]) -> Array:
            return items[index] if baseline is None else items[index] - items[baseline]

        sums, estimate = difference(self.clusters.sums), difference([x.point for x in self.fits])
        hidden = self._hidden_variance(estimate, self._noise(index, baseline))
        if self.resamples is not None:
            freedom = corrections.degrees_of_freedom(divide(sums, xp.sqrt((sums**2).sum())), count)
            errors = difference(self.resamples) - estimate.value
            return _percentiles(errors, freedom, hidden, confidence)
        return sampling_error(sums, count, confidence, hidden)

    def _noise(self, index: int, baseline: int | None) -> Float[Array, ""]:
        """Return a policy's noise, or the larger of two policies'."""
        ours = self.fits[index].noise
        return (
            ours if baseline is None else namespace(self).maximum(ours, self.fits[baseline].noise)
        )

    def _hidden_variance(self, estimate: Linear, noise: Array) -> Float[Array, ""]:
        """Return the variance of pairs that cannot differ between clusters, having too few."""
        size, alone = sample_sizes(self.problem), self.clusters.alone
        variances = pair_variances(self.problem, estimate, noise)
        single = corrections.single_step_variance(noise * estimate.occupancy, size)
        own = corrections.single_cluster_variance(variances, alone, size if self.clustered else 1)
        xp = namespace(own, single)
        shared = corrections.shared_cluster_variance(own, self.clusters.num_clusters)
        return xp.maximum(xp.maximum(own, single).sum(), shared * self.clustered)

    def _limits(self, ours: Fit, theirs: Fit | None, variance: Array) -> Float[Array, " 2"]:
        """Return the lowest and highest that the stated ranges allow a value or a gain to be."""
        stated, counts = self.problem.settings.return_range, self.problem.counts
        if theirs is None:
            return stated
        # A policy gains exactly nothing over itself, whatever its unseen pairs are worth.
        same = (ours.target.policy(counts) == theirs.target.policy(counts)).all() & (variance == 0)
        same &= ((ours.target.logged == theirs.target.logged) | ~ours.reached.any(axis=1)).all()
        return namespace(same, stated).where(same, 0, stated - stated[::-1])


def sampling_error(
    sums: Float[Array, " N"], num_clusters: Array, confidence: float, hidden: ArrayLike = 0
) -> Error:
    """Return the error of an estimate from its clusters' `sums` of influences.

    `hidden` is any variance that they cannot show.
    """
    xp, variance = namespace(sums, num_clusters, hidden), (sums**2).sum() + hidden
    parts = divide(sums, xp.sqrt(variance))
    quantile = student_quantile(confidence, corrections.degrees_of_freedom(parts, num_clusters))
    return Error(variance, xp.sqrt(variance) * (quantile + corrections.skewness(parts, confidence)))


def _percentiles(
    errors: Float[Array, " R"], freedom: Array, hidden: Array, confidence: float
) -> Error:
    """Turn resampled estimates, less the original, into a percentile interval."""
    xp, z = namespace(errors, freedom, hidden), normal_quantile(confidence)
    errors = errors * corrections.resampling_factor(freedom)
    # The k-th smallest of R draws has k / (R + 1) of their law below it.
    tail = max(((1 - confidence) / 2 * (len(errors) + 1) - 1) / (len(errors) - 1), 0)
    ends = xp.quantile(errors, np.array([tail, 1 - tail], errors.dtype))
    margin = xp.maximum(OUTWARD * ends, 0) * student_quantile(confidence, freedom) / z
    return Error(errors.var(ddof=1) + hidden, xp.sqrt(margin**2 + z**2 * hidden))


def analyse(data: Tallied, targets: Sequence[Target], settings: Settings) -> Analysis:
    """Estimate each policy's value, and the influence on it of each episode or cluster.

    It takes concrete or traced data. A policy whose model cannot be solved gets NaN. The counts
    may have spare states beyond those of the other arguments.
    """
    reward, initial = resized((settings.reward, settings.initial), data.counts.num_states)
    settings = dataclasses.replace(settings, reward=reward, initial=initial)
    problem, episodes = pose(data.counts, settings), data.episodes
    returns = episode_returns(episodes, problem)
    fits = for_each(
        fit,
        resized(targets, data.counts.num_states),
        problem,
        returns,
        _unfinished(episodes, problem),
    )
    sums = cluster_sums(data, problem, [each.point for each in fits])
    return Analysis(problem, tuple(fits), sums, returns, episodes.cluster is not None)


def _unfinished(episodes: Episodes, problem: Problem) -> Unfinished | None:
    if problem.settings.horizon is not None:  # Then a return may have any number of steps.
        return None
    xp = namespace(episodes, problem)
    episodes = jax.tree.map(xp.asarray, episodes)
    last = xp.maximum(episodes.boundaries[1:] - 1, 0)
    state, after = (lookup(x, last) for x in (episodes.state, episodes.next_state))
    weight = cut_off(episodes) * step_discount(problem) ** episodes.lengths.astype(problem.dtype)
    return Unfinished(xp.maximum(xp.where(after >= 0, after, state), 0), weight)


def step_discount(problem: Problem) -> Float[Array, ""]:
    """Return the discount left to apply to logged rewards: none, if it stopped the episodes."""
    return namespace(problem).where(problem.steps.stopped.any(), 1, problem.settings.discount)


def episode_returns(episodes: Episodes, problem: Problem) -> Float[Array, " N"]:
    """Return each episode's discounted sum of rewards, as far as it goes."""
    discount, horizon = step_discount(problem), problem.settings.horizon
    xp = namespace(episodes, discount)

    def returns(part: Episodes, _: object) -> Float[Array, " M"]:
        reward, episode = part.reward, part.episode
        step = xp.arange(len(reward), dtype=np.int32) - lookup(part.boundaries, episode)
        times = np.arange(step.max(initial=0) + 1 if xp is np else len(reward))
        weight = discount ** times.astype(reward.dtype) * (times < (horizon or len(times)))
        total = xp.zeros(part.num_episodes + 1, reward.dtype)
        return scatter(total, episode, lookup(weight, step) * reward)[:-1]

    if xp is not np:
        return returns(episodes, None)
    return np.concatenate(map_blocks(returns, episodes))
