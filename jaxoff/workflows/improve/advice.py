"""Fits a policy to one half of a log and tests it on the other, in the log's indices."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.tally import recount
from jaxoff.decisions import holdout, propose
from jaxoff.logs.log import Log
from jaxoff.runtime import workflow_settings
from jaxoff.workflows.shared.assessment import LOGGED, Assessment, assess
from jaxoff.workflows.shared.blocks import grown, padded_counts, select

NAME = "policy"


class Advice(NamedTuple):
    """A proposal in a log's indices, the steps that it was fitted to, and its held-out test."""

    policy: Float[np.ndarray, "S A"]
    caution: float
    visits: Int[np.ndarray, "S A"]
    held: Log
    assessment: Assessment

    @property
    def recommended(self) -> bool:
        """Whether a gain is shown."""
        if not self.assessment.behavior_ends:
            return False
        value = self.assessment.fits[NAME].point.value
        return bool(holdout.shows_gain(self.assessment.interval(NAME, LOGGED), value))


def advise(
    log: Log,
    role: Int[np.ndarray, " N"],
    place: Int[np.ndarray, " N"],
    allowed: Bool[np.ndarray, "S A"],
    *,
    discount: float,
    initial: Float[np.ndarray, " S"] | None = None,
    **settings: Any,
) -> Advice:
    """Fit and test a proposal, given what `split` returns. `settings` are those of `assess`."""
    order = np.argsort(place, kind="stable")
    scored, fitted = np.split(order, [np.count_nonzero(role == holdout.HELD_OUT)])
    fitting, held, fold = _subset(log, fitted, place), _subset(log, scored, place), role[fitted]
    counts, cell = padded_counts(fitting.counts)
    data, size = (fitting.episodes, counts.layout, cell[fitting.cell]), counts.num_states
    first, second = (recount(*data, fold == i) for i in range(2))
    start = None if initial is None else grown(initial, size)
    with workflow_settings():
        proposal = propose(first, second, discount, None, start, allowed=grown(allowed, size))
    policy = np.asarray(proposal.policy)[: len(log.states)]

    settings |= {"follow_logged": True, "initial": initial}
    try:
        assessment = assess(held, {NAME: policy}, discount, **settings)
    except ValueError:
        # At discount 1 the held-out model may trap the proposal. Any other error comes again.
        policy = 0 * policy
        assessment = assess(held, {NAME: policy}, discount, **settings)
    return Advice(policy, float(proposal.caution), fitting.counts.visits, held, assessment)


def _subset(log: Log, order: Int[np.ndarray, " M"], place: Int[np.ndarray, " N"]) -> Log:
    """Return a log of these episodes, with its clusters numbered by their places."""
    episodes, _ = select(log.episodes, order)
    if episodes.cluster is not None:
        episodes = dataclasses.replace(episodes, cluster=place[order] - place[order[0]])
    return dataclasses.replace(log, episodes=episodes)
