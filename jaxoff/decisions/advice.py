"""The advice of `improve`: a proposal, and a cross-validated test of its gain."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Tallied, resized
from jaxoff.data.tally import recount
from jaxoff.decisions.proposal import Search, cross_scores, fitted
from jaxoff.intervals.analysis import Analysis, Interval, analyse
from jaxoff.intervals.fit import for_each, stepwise_variance
from jaxoff.intervals.problem import Settings, Target
from jaxoff.runtime import Array, divide, fetched, namespace, rounding
from jaxoff.verdicts.opinion import Optimism
from jaxoff.verdicts.verdict import HISTORY, Question, Verdict, judge

PROPOSED, LOGGED = 0, 1  # The places of the two policies in the analysis.
_HELD_OUT = 5  # One episode or cluster in so many takes no part in the final fit.
# Each halving follows the parity of some bits of a place, so any two of them cross evenly.
_HALVINGS = 0b1, 0b11, 0b101, 0b1001


def held_out(place: Int[np.ndarray, " N"], one_in: int = _HELD_OUT) -> Bool[np.ndarray, " N"]:
    """Mark the episodes to hold out, given the places of their clusters in a shuffle."""
    if place.max() < 1:
        raise ValueError(
            "a policy must be fitted to some episodes or clusters and scored on others, and there "
            "is only one. If it is one long path, give its stretches their own episode ids and "
            "mark them as truncated"
        )
    return place <= place.max() // one_in


class Advice(NamedTuple):
    """A proposed policy, and its test.

    Attributes:
        verdict: The proposal and the logged behavior on the whole log, allowing for its optimism.
        gain: The proposal's gain there.
        recommended: Whether that is sure.
    """

    verdict: Verdict
    gain: Question
    recommended: Bool[Array, ""]

    @property
    def target(self) -> Target:
        """The proposal."""
        return self.verdict.analysis.fits[PROPOSED].target


def advise(
    data: Tallied,
    place: Int[np.ndarray, " N"],
    settings: Settings,
    confidence: float,
    search: Search,
    *,
    discount_stops: bool,
) -> Advice:
    """Propose a policy from the episodes that are not `held_out`, and test it by cross-validation.

    The counts may have spare states beyond those of the other arguments.
    """
    episodes, counts, cell = data
    sized = resized((settings.reward, settings.initial, search.allowed), counts.num_states)
    start = counts.starts / counts.starts.sum() if sized[1] is None else sized[1]
    known = Settings(settings.discount, sized[0], start, horizon=settings.horizon)
    search = dataclasses.replace(search, allowed=sized[2])
    halves = [np.bitwise_count(place & bits) % 2 == side for bits in _HALVINGS for side in (0, 1)]
    xp = namespace(data, settings, search)
    chosen = [xp.asarray(x) & counts.valid for x in (~held_out(place), *halves)]
    (policy, _), *folds = for_each(
        lambda x: fitted(recount(episodes, counts.layout, cell, x), known, search),
        chosen,
        parallel=True,
    )
    policy = fetched(policy)
    analysis = _solved(
        analyse(data, [Target.following_log(x) for x in (policy, 0 * policy)], settings)
    )
    verdict = judge(data, analysis, discount_stops=discount_stops)
    optimism = _optimism(analysis, confidence, *cross_scores(folds, settings.horizon))
    verdict = dataclasses.replace(verdict, optimism=optimism)
    gain = verdict.about(PROPOSED, LOGGED, confidence)
    # A hidden state looks like history, and the logger may have acted on it.
    sound = gain.basis() < HISTORY
    return Advice(
        verdict, gain, sound & shows_gain(gain.answer(), analysis.fits[PROPOSED].point.value)
    )


def _solved(analysis: Analysis) -> Analysis:
    """At discount 1 the whole log may trap the proposal, which then gives way to the behavior."""
    xp, proposed, logged = namespace(analysis), *analysis.fits
    solved, sums = xp.isfinite(proposed.point.value), analysis.clusters.sums
    proposed = jax.tree.map(lambda x, y: xp.where(solved, x, y), proposed, logged)
    clusters = dataclasses.replace(analysis.clusters, sums=xp.where(solved, sums, sums[LOGGED:]))
    return dataclasses.replace(analysis, fits=(proposed, logged), clusters=clusters)


def _optimism(
    analysis: Analysis, confidence: float, gains: Float[Array, " F"], variances: Float[Array, " F"]
) -> Optimism:
    """Set the proposal's gain on the whole log against those of the halves on each other.

    The mean gain over all halvings has at most half of one half's variance; see docs/improve.md.
    """
    xp, proposed, logged = namespace(analysis, gains), *analysis.fits
    gain, by_halving = proposed.point - logged.point, gains.reshape(-1, 2).mean(axis=1)
    own = stepwise_variance(analysis.problem, gain, xp.maximum(proposed.noise, logged.noise))
    error = analysis.error(PROPOSED, LOGGED, confidence)
    # Clusters are taken to inflate the halves' variance as they do the proposal's.
    extra = xp.maximum(variances.mean() / 2 - own, 0) * xp.maximum(divide(error.variance, own), 1)
    return Optimism(
        bias=xp.maximum(gain.value - gains.mean(), 0) * (own > 0),
        variance=(extra + by_halving.var(ddof=1) / len(by_halving)) * (own > 0),
        quantile=divide(error.margin[0], xp.sqrt(error.variance)),
    )


def shows_gain(gain: Interval, value: Float[Array, ""]) -> Bool[Array, ""]:
    """Tell whether the gain's whole interval lies above 0, by more than the rounding of `value`."""
    return gain.lower > rounding(value)
