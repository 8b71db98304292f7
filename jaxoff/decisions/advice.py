"""The advice of `improve`: a proposal from some episodes, tested on the others."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Tallied, resized
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import recount
from jaxoff.decisions.proposal import propose
from jaxoff.intervals.analysis import Analysis, Interval, analyse
from jaxoff.intervals.problem import Settings, Target
from jaxoff.runtime import Array, fetched, namespace, rounding

PROPOSED, LOGGED = 0, 1  # The places of the two policies in the analysis.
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


class Advice(NamedTuple):
    """A proposed policy, and its test.

    Attributes:
        analysis: The proposal and the logged behavior, on the held-out episodes.
        caution: The caution that the proposal chose.
        recommended: Whether the held-out episodes show a gain.
    """

    analysis: Analysis
    caution: Float[Array, ""]
    recommended: Bool[Array, ""]

    @property
    def target(self) -> Target:
        """The proposal."""
        return self.analysis.fits[PROPOSED].target


def advise(
    fitting: Tallied,
    role: Int[Array, " N"],
    held: Tallied,
    settings: Settings,
    confidence: float,
    allowed: Bool[Array, "S A"] | None = None,
) -> Advice:
    """Propose a policy from the `fitting` episodes of roles 0 and 1, and test it on those `held`.

    Either dataset may have spare states beyond those of the other arguments.
    """
    episodes, counts, cell = fitting
    folds = (recount(episodes, counts.layout, cell, role == fold) for fold in (0, 1))
    reward, initial, allowed = resized(
        (settings.reward, settings.initial, allowed), counts.num_states
    )
    proposal = propose(
        next(folds), next(folds), settings.discount, reward, initial, allowed=allowed
    )
    policy = fetched(proposal.policy)
    analysis = analyse(held, [Target.following_log(x) for x in (policy, 0 * policy)], settings)

    # At discount 1 the held-out model may trap the proposal, which then gives way to the behavior.
    xp, proposed, logged = namespace(analysis), *analysis.fits
    solved, sums = xp.isfinite(proposed.point.value), analysis.clusters.sums
    proposed = jax.tree.map(lambda x, y: xp.where(solved, x, y), proposed, logged)
    clusters = dataclasses.replace(analysis.clusters, sums=xp.where(solved, sums, sums[LOGGED:]))
    analysis = dataclasses.replace(analysis, fits=(proposed, logged), clusters=clusters)
    gain = analysis.interval(PROPOSED, LOGGED, confidence)
    return Advice(analysis, proposal.caution, shows_gain(gain, proposed.point.value))


def shows_gain(gain: Interval, value: Float[Array, ""]) -> Bool[Array, ""]:
    """Tell whether the gain's whole interval lies above 0, by more than the rounding of `value`."""
    return gain.lower > rounding(value)
