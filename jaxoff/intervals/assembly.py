"""Puts an interval together from its three parts: sampling error, rare outcomes, unseen pairs."""

import jax
import numpy as np
from jaxtyping import Float

from jaxoff.intervals.clusters import Scores
from jaxoff.intervals.fits import Fit, Linear
from jaxoff.intervals.influence import (
    Influence,
    guessed_variances,
    markov_variance,
    pair_variances,
    sample_sizes,
)
from jaxoff.intervals.missed import uncollapsed
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.student import normal_quantile, student_quantile
from jaxoff.runtime import Array, divide, namespace, pytree


@pytree
class Interval:
    """An estimate with its approximate confidence interval.

    Attributes:
        value: The estimate, with unseen pairs filled by the pooled rule.
        stderr: Its standard error. A pair without data counts like one with a single sample.
        lower: The lower end. It allows for whatever unseen pairs may be worth.
        upper: The upper end.
        unseen_probability: The chance that an episode meets an unseen pair, where the discount
            is a chance of stopping first. For a difference, the larger of the two.
    """

    value: Float[Array, ""]
    stderr: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    unseen_probability: Float[Array, ""]


@pytree
class Spread:
    """The error that clusters show: a variance, and how far an interval reaches down and up."""

    variance: Float[Array, ""]
    reach: Float[Array, " 2"]


def sandwich(
    problem: Problem,
    terms: Influence,
    sums: Float[Array, " N"],
    scores: Scores,
    dependent: bool,
    confidence: float,
) -> Spread:
    """Turn an estimate's cluster `sums` into a Student interval, lengthened on its skewed side.

    The degrees of freedom are Satterthwaite's, so a few dominant clusters count as few. The
    skewness term is the first of the Edgeworth expansion of a studentised mean.
    """
    xp, shown = namespace(problem, terms, sums), (sums**2).sum()
    variance = shown + _hidden(problem, terms, scores, dependent)
    stderr = xp.sqrt(variance)
    unit = divide(sums, stderr)
    quantile = student_quantile(confidence, _freedom(unit, scores))
    skew = (unit**2 * unit).sum() * (2 * normal_quantile(confidence) ** 2 + 1) / 6
    return Spread(variance, stderr * (quantile + xp.maximum(xp.stack([-skew, skew]), 0)))


def percentiles(
    problem: Problem,
    terms: Influence,
    errors: Float[Array, " B"],
    sums: Float[Array, " N"],
    scores: Scores,
    dependent: bool,
    confidence: float,
) -> Spread:
    """Turn resampled estimates, less the original, into a percentile interval.

    Random weights on G clusters have (G - 1) / (G + 1) of the unbiased variance, and the
    quantiles of a normal law where Student's are due; both are put right.
    """
    xp, z = namespace(problem, terms, errors), normal_quantile(confidence)
    freedom = _freedom(divide(sums, xp.sqrt((sums**2).sum())), scores)
    errors = errors * xp.sqrt((freedom + 2) / freedom)
    # The k-th smallest of B draws has k / (B + 1) of their law below it.
    tail = max(((1 - confidence) / 2 * (len(errors) + 1) - 1) / (len(errors) - 1), 0)
    ends = xp.quantile(errors, np.array([tail, 1 - tail], errors.dtype))
    reach = xp.maximum(xp.stack([-ends[0], ends[1]]), 0) * student_quantile(confidence, freedom) / z
    hidden = _hidden(problem, terms, scores, dependent)
    return Spread(errors.var(ddof=1) + hidden, xp.sqrt(reach**2 + z**2 * hidden))


def _freedom(unit: Float[Array, " N"], scores: Scores) -> Float[Array, ""]:
    """Return degrees of freedom, given each cluster's sum as a share of the standard error."""
    xp, squares = namespace(unit, scores), unit**2
    clusters = xp.maximum(scores.num_clusters - 1, 1).astype(unit.dtype)
    inverse = xp.maximum((squares**2).sum() / 3, squares.sum() ** 2 / clusters)
    return 1 / xp.maximum(inverse, 1e-9)


def _hidden(problem: Problem, terms: Influence, scores: Scores, dependent: bool) -> Array:
    """Return the variance that differences between clusters cannot show.

    A pair seen in one cluster has its Markov variance, or that of a single sample if the user
    has said that a cluster's steps are `dependent`.
    """
    alone = pair_variances(problem, terms) * (sample_sizes(problem) if dependent else 1)
    lone, xp = scores.lone.reshape(alone.shape), namespace(alone, scores)
    return xp.where(lone, alone, guessed_variances(problem, terms)).sum()


def assemble(
    problem: Problem, fit: Fit, baseline: Fit | None, spread: Spread, confidence: float
) -> Interval:
    """Return the interval of a policy's value, or of its gain over a baseline."""
    xp, z = namespace(problem, fit, baseline, spread), normal_quantile(confidence)
    other = baseline or jax.tree.map(lambda x: xp.broadcast_to(x.dtype.type(0), x.shape), fit)

    def measured(ours: Linear, theirs: Linear) -> tuple[Array, Array]:
        terms = ours.terms if baseline is None else ours.terms - theirs.terms
        return ours.value - theirs.value, markov_variance(problem, terms)

    value, markov = measured(fit.point, other.point)
    # Each end is an estimate of its own, whose error clusters inflate as they do the point's.
    (least, below), (most, above) = measured(fit.low, other.high), measured(fit.high, other.low)
    own = xp.sqrt(xp.stack([below, above]))
    inflation = xp.where(markov > 0, divide(spread.reach, xp.sqrt(markov)), 0)
    reach = uncollapsed(problem, fit, other, xp.maximum(inflation, z) * own, confidence)

    sampling = xp.maximum(spread.reach, z * xp.sqrt(markov))
    least = xp.minimum(least - reach[0], value - sampling[0])
    most = xp.maximum(most + reach[1], value + sampling[1])

    low, high = problem.return_range
    if baseline is not None:
        # A policy gains exactly nothing over itself, whatever its unseen pairs are worth.
        same = (fit.policy == baseline.policy).all() & (markov == 0)
        same &= ((fit.logged == baseline.logged) | (fit.reached.sum(axis=1) == 0)).all()
        low, high = xp.where(same, 0, low - high), xp.where(same, 0, high - low)
    lower = xp.minimum(xp.maximum(least, low), value)
    upper = xp.maximum(xp.minimum(most, high), value)
    guess = (fit.point.terms.guess - other.point.terms.guess) * (problem.counts.visits == 0)
    stderr = xp.sqrt(xp.maximum(spread.variance, markov) + (guess**2).sum())
    chance = xp.minimum(xp.maximum(fit.unseen.sum(), other.unseen.sum()), 1)
    return Interval(value, stderr, lower, upper, chance)
